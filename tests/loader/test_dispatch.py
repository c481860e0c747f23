"""The Ray executor's rules for trying again, against fake workers and a clock that never waits."""

import functools
import itertools
import pickle
import threading
import time
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest

from loader import Dataset, NameManager, WorkerError
from loader.cluster import channel
from loader.cluster.protocol import WorkerList
from loader.cluster.registration import Registration
from loader.cluster.spec import UNNAMED
from loader.dataset import tree_of
from loader.datasets.resolve import resolve
from loader.executors import calls, diagnosis, dispatch, handles, remote, routing
from loader.executors.base import StoppedError
from tests.kinds import write_kind
from workers.common import retry
from workers.common.errors import DataError, UnreadableError
from workers.common.limits import Limits
from workers.protocol import shared_memory
from workers.protocol.messages import Opened, Request, Result, UnknownTreeError
from workers.protocol.status import WorkerLocation
from workers.protocol.transfer import SentResult

TIMEOUT = 30.0
USUAL_SECONDS = 0.1


class Clock:
    """Time passes only when the dispatcher would have waited, or when a test says so."""

    perf_counter = staticmethod(time.perf_counter)

    def __init__(self):
        self.now, self._due = 1000.0, []

    def monotonic(self):
        return self.now

    def after(self, seconds, action):
        self._due.append((self.now + seconds, action))

    def advance(self, seconds):
        end = self.now + seconds
        while self._due and (first := min(self._due, key=lambda due: due[0]))[0] <= end:
            self._due.remove(first)
            self.now = first[0]
            first[1]()
        self.now = max(self.now, end)

    def install(self, monkeypatch):
        for module in (calls, channel, diagnosis, dispatch, handles, retry, routing):
            monkeypatch.setattr(module, "time", self)
        event = SimpleNamespace(set=lambda: None, clear=lambda: None, wait=self.advance)
        monkeypatch.setattr(dispatch, "threading", SimpleNamespace(Event=lambda: event))
        # These two took the real clock as a default when they were defined.
        attempt, handle = calls.Attempt, handles.WorkerHandle
        monkeypatch.setattr(dispatch, "Attempt", lambda *given: attempt(*given, started=self.now))
        monkeypatch.setattr(handles, "WorkerHandle", lambda *given: handle(*given, silent_since=self.now))


class Received(NamedTuple):
    worker: int
    at: float
    method: str
    arguments: tuple
    shared: tuple
    size: int
    reply: Future


class Read(NamedTuple):
    worker: int
    at: float
    reply: Future
    tree: int
    request: Request
    is_suspect: bool
    capacity: int
    buffer: Any


class Reaction(NamedTuple):
    """What a worker does with a read."""

    seconds: float = USUAL_SECONDS
    dies: bool = False
    error: DataError | None = None


ANSWER, DIE, HANG = Reaction(), Reaction(dies=True), Reaction(seconds=np.inf)
UNREADABLE = Reaction(error=UnreadableError("can't be read: Stale file handle.", path="part-0"))


class FakeActor:
    def __init__(self, cluster, number):
        self.cluster, self.number = cluster, number
        self.call = SimpleNamespace(remote=self._receive)
        self.trees = 0
        self.open_error = None

    def _receive(self, version, message, *shared):
        cluster, reply = self.cluster, Future()
        *_, method, arguments, _ = pickle.loads(message)
        now = cluster.clock.now
        cluster.received.append(Received(self.number, now, method, arguments, shared, len(message), reply))
        if method == "open":
            reply.set_result(self.open_error or self._open(*arguments))
        elif method == "user_call":
            reply.set_result(None)
        elif method == "read" and arguments[0] >= self.trees:
            reply.set_result(UnknownTreeError())
        elif method == "read":
            reaction = next(cluster.reactions)
            cluster.clock.after(
                reaction.seconds, functools.partial(self._react, reaction, arguments[1], reply)
            )
        return SimpleNamespace(future=lambda: reply)

    def _open(self, first, sizes, may_scan):
        if first > self.trees:
            return UnknownTreeError()
        self.trees = first + len(sizes)
        return Opened(WorkerLocation("node", "host", 100 + self.number), [], Limits())

    def _react(self, reaction, request, reply):
        if reaction.dies:
            self.trees = 0
            reply.set_exception(RuntimeError("The actor died of SIGSEGV."))
        else:
            rows = 0 if reaction.error else len(request.records)
            reply.set_result(SentResult.of(Result({}, rows, reaction.error, seconds=reaction.seconds), None))


class FakeCluster:
    """A `Cluster` on one node. Its workers meet the reads, in the order of sending, with `reactions`."""

    service, problem, is_connected = UNNAMED, None, True
    where = WorkerLocation("node", "host", 1)

    def __init__(self, clock, workers):
        self.clock = clock
        self.actors = [FakeActor(self, number) for number in range(workers)]
        self.worker_list = WorkerList("first", ["node"] * workers, [], "")
        self.received, self.stored, self.unregistered = [], [], []
        self.script()

    def script(self, *first, then=ANSWER):
        self.reactions = itertools.chain(first, itertools.repeat(then))

    def calls(self, method):
        return [each for each in self.received if each.method == method]

    def called(self, method):
        return [each.worker for each in self.calls(method)]

    @property
    def reads(self):
        return [Read(each.worker, each.at, each.reply, *each.arguments) for each in self.calls("read")]

    def check_connected(self):
        pass

    def actor(self, number):
        return self.actors[number]

    def put(self, array):
        self.stored.append(array)
        return len(self.stored)

    def compare(self, registration, settings):
        pass

    def unregister(self, registration):
        self.unregistered.append(registration)


def tree_for(data):
    return resolve(tree_of(data))


class Trainer:
    """A Ray executor on a fake cluster."""

    def __init__(self, cluster, monkeypatch):
        workers = len(cluster.actors)
        self.registration = Registration(
            "train", NameManager(), "files", UNNAMED, workers, TIMEOUT, None, None
        )
        self.channel = channel.Channel(cluster, self.registration)
        monkeypatch.setattr(remote, "CONNECTION", SimpleNamespace(channel=lambda _: self.channel))
        self.executor = remote.RayExecutor(self.registration, may_share=True)
        self.tree = tree_for(Dataset.from_arrays(np.arange(100)))

    def submit(self, tree=None):
        return self.executor.submit(tree or self.tree, Request(np.arange(8)), capacity=4096)

    def read(self, tree=None):
        return result_of(self.submit(tree))


def result_of(pending):
    (result,) = pending.result(threading.Event())
    return result


@pytest.fixture
def clock(monkeypatch):
    (clock := Clock()).install(monkeypatch)
    return clock


@pytest.fixture
def cluster(clock):
    return FakeCluster(clock, workers=3)


@pytest.fixture
def trainer(cluster, monkeypatch):
    trainer = Trainer(cluster, monkeypatch)
    trainer.executor.await_workers(trainer.tree)
    return trainer


def test_reads_are_spread_over_the_workers_and_none_is_sent_twice(cluster, trainer):
    pending = [trainer.submit() for _ in range(12)]
    assert sorted(cluster.called("read")) == [0, 0, 0, 1, 1, 1, 2, 2, 2]  # the rest wait their turn
    assert [result_of(each).rows for each in pending] == [8] * 12
    assert len(cluster.reads) == 12


def test_a_dead_workers_read_goes_to_another(cluster, trainer):
    cluster.script(DIE)
    result = trainer.read()
    assert (result.rows, result.worker, cluster.called("read")) == (8, "worker1", [0, 1])
    assert cluster.reads[1].request.records.tolist() == list(range(8))


def test_a_dead_worker_is_sent_its_tree_and_used_again_once_it_is_back(cluster, trainer, clock):
    cluster.script(DIE)
    trainer.read()
    clock.advance(1)
    assert [trainer.read().worker for _ in range(2)][-1] == "worker0"
    assert cluster.called("open") == [0, 1, 2, 0]


@pytest.mark.skipif(not shared_memory.SUPPORTED, reason="there are no shared buffers here")
def test_a_buffer_is_lent_again_unless_its_worker_died(cluster, trainer):
    cluster.script(ANSWER, DIE)
    trainer.read(), trainer.read()
    for pending in [trainer.submit() for _ in range(4)]:  # at once, so that every free buffer is taken
        result_of(pending)
    answered, lost, *later = [read.buffer for read in cluster.reads]
    assert lost == answered is not None
    assert lost not in later


@pytest.mark.skipif(not shared_memory.SUPPORTED, reason="there are no shared buffers here")
def test_a_cancelled_reads_buffer_stays_lent_while_its_worker_may_write(cluster, trainer):
    cluster.script(HANG)
    trainer.submit().cancel()
    for _ in range(6):
        trainer.read()
    cancelled, *later = [read.buffer for read in cluster.reads]
    assert cancelled not in later and len(later) == 6


def test_after_two_deaths_a_read_is_sent_as_suspect(cluster, trainer):
    cluster.script(DIE, DIE)
    assert (trainer.read().rows, trainer.read().rows) == (8, 8)
    assert [read.is_suspect for read in cluster.reads] == [False, False, True, False]


def test_a_suspect_read_is_given_longer_before_it_is_repeated(cluster, trainer):
    cluster.script(DIE, DIE, Reaction(seconds=15))
    assert trainer.read().worker == "worker2"
    assert len(cluster.reads) == 3


def test_too_many_deaths_give_a_diagnosis_and_the_next_read_works(cluster, trainer):
    cluster.script(then=DIE)
    with pytest.raises(
        WorkerError, match=r"(?s)train: Workers failed 11 times.*workers=0.*failed: .*SIGSEGV"
    ):
        trainer.read()
    assert len(cluster.reads) == 11
    cluster.script()
    assert trainer.read().rows == 8


def test_an_unreadable_file_is_tried_on_other_workers_after_a_pause(cluster, trainer):
    cluster.script(UNREADABLE, UNREADABLE, UNREADABLE)
    assert trainer.read().error is None
    assert cluster.called("read")[:3] == [0, 1, 2]
    *_, third, fourth = cluster.reads
    assert fourth.at - third.at >= USUAL_SECONDS + 0.1  # the third pause is 0.1 to 0.2 s


def test_an_unreadable_file_is_given_up_after_a_thirtieth_of_the_timeout(cluster, trainer, clock):
    cluster.script(then=UNREADABLE)
    started = clock.now
    assert trainer.read().error is UNREADABLE.error
    assert TIMEOUT / 30 <= clock.now - started < TIMEOUT / 20


def test_a_bad_record_is_not_tried_again(cluster, trainer):
    cluster.script(Reaction(error=(error := DataError("is damaged.", path="part-0", record=3))))
    assert trainer.read().error is error
    assert len(cluster.reads) == 1


def warm_up(cluster, trainer):
    """So that every worker's usual wait is known."""
    for pending in [trainer.submit() for _ in cluster.actors]:
        result_of(pending)
    cluster.received.clear()


@pytest.mark.parametrize(("first", "second", "winner"), [(5, 0.1, "worker1"), (0.45, 5, "worker0")])
def test_a_late_read_is_repeated_and_the_first_answer_wins(cluster, trainer, clock, first, second, winner):
    warm_up(cluster, trainer)
    cluster.script(Reaction(first), Reaction(second))
    pending = trainer.submit()
    assert result_of(pending).worker == winner
    original, repeat = cluster.reads
    assert repeat.at - original.at == pytest.approx(3 * USUAL_SECONDS, abs=0.03)
    assert original.reply.done() != repeat.reply.done()
    clock.advance(10)
    trainer.read()
    assert result_of(pending).worker == winner


def test_a_late_read_is_not_repeated_on_a_busy_worker(cluster, trainer):
    warm_up(cluster, trainer)
    cluster.script(HANG, Reaction(1.5), Reaction(1.0))
    late, *_ = [trainer.submit() for _ in range(3)]
    assert result_of(late).worker == "worker2"
    first, _, _, repeat, *_ = cluster.reads
    assert repeat.at - first.at >= 1.0


def test_a_worker_that_was_overtaken_gets_no_reads_until_it_answers(cluster, trainer):
    warm_up(cluster, trainer)
    cluster.script(HANG)
    trainer.read()
    for pending in [trainer.submit() for _ in range(9)]:
        result_of(pending)
    assert cluster.called("read").count(0) == 1


def test_a_worker_that_keeps_answering_second_rests_for_a_while(cluster, trainer, clock):
    warm_up(cluster, trainer)
    for _ in range(2):
        cluster.script(Reaction(2))
        assert trainer.read().worker == "worker1"
        clock.advance(2)
    assert trainer.read().worker == "worker1"
    clock.advance(30)
    assert trainer.read().worker == "worker0"


def test_a_worker_that_has_lost_its_trees_is_sent_them_all_again(cluster, trainer):
    other = tree_for(Dataset.from_arrays(np.arange(9)))
    trainer.executor.await_workers(other)
    sent = tuple(part for call in cluster.calls("open") if call.worker == 0 for part in call.shared)
    cluster.received.clear()
    for actor in cluster.actors:
        actor.trees = 0
    assert trainer.read(other).rows == 8
    assert (cluster.calls("open")[0].shared, len(cluster.stored)) == (sent, 2)
    assert not any(read.is_suspect for read in cluster.reads)


def test_a_worker_that_has_lost_its_trees_recovers_when_it_is_sent_a_further_one(cluster, trainer):
    for actor in cluster.actors:
        actor.trees = 0
    assert trainer.read(tree_for(Dataset.from_arrays(np.arange(9)))).rows == 8


def test_a_tree_is_stored_once_and_sent_to_each_worker_once(cluster, trainer):
    for pending in [trainer.submit() for _ in range(20)]:
        result_of(pending)
    assert [(call.worker, call.shared) for call in cluster.calls("open")] == [(0, (1,)), (1, (1,)), (2, (1,))]
    assert len(cluster.stored) == 1
    assert not any(call.shared for call in cluster.calls("read"))


def test_a_reads_message_is_no_larger_for_a_mix_of_200_than_of_2(cluster, trainer, tmp_path):
    files = sorted(write_kind(tmp_path, "tfrecord", counts=[4] * 200).iterdir())
    for count in (2, 200):
        trainer.read(tree_for(Dataset.mix([Dataset(file) for file in files[:count]])))
    small, large = cluster.calls("read")
    assert small.size == large.size
    assert cluster.stored[2].nbytes > 20 * cluster.stored[1].nbytes


def test_only_workers_that_have_not_been_called_lately_are_renewed(cluster, trainer, clock):
    clock.advance(10)
    trainer.channel.renew()
    assert cluster.called("renew") == []
    assert trainer.read().worker == "worker0"
    clock.advance(10)
    trainer.channel.renew()
    trainer.channel.renew()
    assert cluster.called("renew") == [1, 2]


@pytest.mark.parametrize(("is_connected", "told"), [(True, [0, 1, 2]), (False, [])])
def test_closing_tells_every_worker_and_ends_the_renewals(cluster, trainer, clock, is_connected, told):
    trainer.read()
    cluster.is_connected = is_connected
    trainer.executor.close()
    clock.advance(60)
    trainer.channel.renew()
    assert (cluster.called("close"), cluster.called("renew")) == (told, [])
    assert cluster.unregistered == [trainer.registration]


def test_the_timeout_names_the_silent_worker_and_the_same_read_can_be_awaited_again(clock, monkeypatch):
    cluster = FakeCluster(clock, workers=2)
    cluster.actors[0].open_error = DataError("is missing.", path="part-0")
    cluster.script(Reaction(TIMEOUT + 10))
    pending = Trainer(cluster, monkeypatch).submit()
    with pytest.raises(WorkerError) as error:
        result_of(pending)
    assert str(error.value).splitlines() == [
        "train: No worker answered in 30 s. If reading takes that long, raise timeout=.",
        f"  worker0 failed: {cluster.actors[0].open_error}",
        "  worker1 (pid 101 on host) has not answered a read in 30 s",
    ]
    assert result_of(pending).worker == "worker1"


def test_time_that_the_trainer_spends_suspended_does_not_count_toward_the_timeout(cluster, trainer, clock):
    cluster.script(Reaction(10 * TIMEOUT + 5), then=HANG)
    clock.after(0.5, lambda: clock.advance(10 * TIMEOUT))
    assert trainer.read().worker == "worker0"


def test_if_no_worker_can_open_the_tree_their_error_is_raised_without_waiting(cluster, clock, monkeypatch):
    for actor in cluster.actors:
        actor.open_error = DataError("has changed.", path="part-0")
    started = clock.now
    with pytest.raises(DataError, match="has changed"):
        Trainer(cluster, monkeypatch).read()
    assert clock.now - started < 1


def test_a_wait_ends_when_it_is_told_to_stop(cluster, trainer, clock):
    cluster.script(then=HANG)
    clock.after(1, (stop := threading.Event()).set)
    with pytest.raises(StoppedError):
        trainer.submit().result(stop)
