import pytest

from loader.cluster.monitor import Vitals
from workers.protocol.status import Activity, Pulse, Whereabouts


def first_stall(pulse_at, timeout=300):
    """The second at which a worker that gives these pulses is judged stalled, and why."""
    vitals = Vitals(pulse_at(0))
    for second in range(1, 2000):
        vitals.wait(1)
        if pulse := pulse_at(second):
            vitals.hear(pulse)
        if reason := vitals.stall(timeout):
            return second, reason
    return None


def pulse(calls=0, method=None, cpu=0.0):
    return Pulse(Whereabouts("node", "host", 1), calls, 0, method and Activity(method, "/data/a", "", cpu))


@pytest.mark.parametrize(
    "pulse_at",
    [
        lambda second: pulse(),
        lambda second: pulse(second // 25, "read"),
        lambda second: pulse(0, "index", cpu=second // 25 / 1000),
        lambda second: None if second % 25 else pulse(),
    ],
    ids=["idle", "slow calls", "a long scan of slow storage", "slow to answer"],
)
def test_a_worker_that_gets_somewhere_is_left_alone(pulse_at):
    assert first_stall(pulse_at) is None


def test_a_stalled_worker_is_given_a_share_of_the_trainers_timeout():
    blocked = "made no progress for 31 s, in a call to index, on /data/a"
    assert first_stall(lambda second: pulse(0, "index")) == (31, blocked)
    assert first_stall(lambda second: pulse(0, "index"), timeout=1000)[0] == 101
    assert first_stall(lambda second: None if second else pulse())[0] == 31
    assert first_stall(lambda second: pulse(0, "read", cpu=second))[0] == 301
