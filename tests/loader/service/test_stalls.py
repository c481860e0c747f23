import pytest

from loader.cluster.monitor import StallDetector
from workers.protocol.status import Activity, Status, UserCall, WorkerLocation


def first_stall(pulse_at, timeout=300):
    """The second at which a worker that gives these pulses is judged stalled, and why."""
    detector = StallDetector(pulse_at(0))
    for second in range(1, 2000):
        detector.wait(1)
        if status := pulse_at(second):
            detector.hear(status)
        if reason := detector.stall(timeout):
            return second, reason
    return None


def status(calls=0, method=None, cpu=0.0):
    return Status(
        WorkerLocation("node", "host", 1), calls, 0, method and Activity(method, "/data/a", "", cpu)
    )


@pytest.mark.parametrize(
    "pulse_at",
    [
        lambda second: status(),
        lambda second: status(second // 25, "read"),
        lambda second: status(0, "index", cpu=second // 25 / 1000),
        lambda second: None if second % 25 else status(),
        lambda second: status(0, "read" if second == 1000 else "index", cpu=second),
    ],
    ids=["idle", "slow calls", "a long scan of slow storage", "slow to answer", "a read beside a scan"],
)
def test_a_worker_that_gets_somewhere_is_left_alone(pulse_at):
    assert first_stall(pulse_at) is None


def test_a_stalled_worker_is_given_a_share_of_the_trainers_timeout():
    blocked = "made no progress for 31 s, in a call to index, on /data/a"
    assert first_stall(lambda second: status(0, "index")) == (31, blocked)
    assert first_stall(lambda second: status(0, "index"), timeout=1000)[0] == 101
    assert first_stall(lambda second: None if second else status())[0] == 31
    assert first_stall(lambda second: status(0, "read", cpu=second))[0] == 301


def test_each_call_to_a_users_function_is_given_all_of_the_timeout():
    def waiting(seconds):
        activity = Activity("read", None, "", 0.0, UserCall("fetch is still working on a, record 7", seconds))
        return Status(WorkerLocation("node", "host", 1), 0, 0, activity)

    assert first_stall(lambda second: waiting(second % 290)) is None
    assert first_stall(waiting) == (
        301,
        "passed timeout=300: fetch is still working on a, record 7 after 301 s",
    )
