"""Which workers one loader uses, which of them are ready, and getting the others there."""

import logging
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from loader.cluster.channel import Channel
from loader.cluster.protocol import REMOVED, WorkerList
from loader.cluster.spec import UNNAMED
from workers.common.errors import LoaderError
from workers.protocol.messages import Opened
from workers.protocol.status import WorkerLocation

_LEAST_LATE_SECONDS = 0.05
_LATE_FACTOR = 3.0
_LONGEST_REST_SECONDS = 30.0
_MOST_LOSSES = 10
_REOPEN_SECONDS = 0.2
_OPEN_ERROR_SECONDS = 2.0

_log = logging.getLogger("shardloader")


@dataclass
class Latency:
    """`seconds` is how long its reads of about `rows` rows take to come back, queues included."""

    seconds: float | None = None
    rows: float = 1.0
    losses: int = 0  # in a row
    rests_until: float = 0.0

    def outpaces(self, waited: float, rows: int) -> bool:
        """Whether this worker would have answered long ago a read that another has had for `waited`."""
        if self.seconds is None:
            return False
        return waited > max(_LEAST_LATE_SECONDS, _LATE_FACTOR * self.seconds * max(1.0, rows / self.rows))

    def won(self, seconds: float, rows: int) -> None:
        if self.seconds is None:
            self.seconds, self.rows = seconds, max(rows, 1)
        self.seconds += (seconds - self.seconds) / 4
        self.rows += (max(rows, 1) - self.rows) / 4
        self.losses = 0

    def lost(self, seconds: float, now: float) -> None:
        """A worker that began later answered first. Once may be chance; after that it rests ever longer."""
        self.losses = min(self.losses + 1, _MOST_LOSSES)
        self.rests_until = now + min(seconds * (2**self.losses - 2), _LONGEST_REST_SECONDS)


@dataclass(eq=False)
class WorkerHandle:
    """One worker, as one executor knows it."""

    number: int
    name: str
    node: str | None = None  # as the manager last said
    actor: Any | None = None
    where: WorkerLocation | None = None  # None until it answers, and again after a failure
    trees_open: int = 0
    silent_since: float = field(default_factory=time.monotonic)
    opening: "tuple[Future[Any], int] | None" = None  # with the trees that it will then have open
    awaits_indexes: bool = False
    may_scan: bool = False
    problem: str = ""
    open_error: LoaderError | None = None
    latency: Latency = field(default_factory=Latency)

    def forget(self, problem: str) -> None:
        """It may have restarted, with empty caches and on another node."""
        self.actor = self.where = self.opening = None
        self.trees_open, self.may_scan = 0, False
        self.silent_since, self.problem, self.latency = time.monotonic(), problem, Latency()

    def indexes_sent(self) -> None:
        # Any that did not get through, it can make itself.
        self.awaits_indexes, self.may_scan = False, True

    @property
    def is_resting(self) -> bool:
        pause = _OPEN_ERROR_SECONDS if self.open_error else _REOPEN_SECONDS
        return bool(self.problem) and time.monotonic() < self.silent_since + pause

    def __str__(self) -> str:
        return self.name + (f" ({self.where})" if self.where else "")


class Handles:
    def __init__(self, channel: Channel, wake: Callable[[Any], None]) -> None:
        self.workers: list[WorkerHandle] = []
        self.has_had_workers = False
        self._trees: list[list[Any]] = []  # each as `Channel.share` gave it
        self._channel = channel
        self._wake = wake
        self._worker_list: WorkerList | None = None
        self._has_warned = False
        self._follow_worker_list()

    def open(self, tree: list[Any]) -> int:
        """Returns the number that the workers will know it by."""
        self._trees.append(tree)
        for worker in self.workers:
            worker.may_scan = False
            worker.silent_since = worker.silent_since if worker.problem else time.monotonic()
        return len(self._trees) - 1

    def ready(self, needs_trees: bool) -> list[WorkerHandle]:
        needed = len(self._trees) if needs_trees else 0
        return [each for each in self.workers if each.where and each.trees_open >= needed]

    def is_near(self, worker: WorkerHandle) -> bool:
        return (worker.where.node_id if worker.where else worker.node) == self._channel.cluster.where.node_id

    def refresh(self, supply: Callable[[WorkerHandle, Opened], None]) -> None:
        """`supply` is called for a worker that lacks some indexes, and leads to its `indexes_sent`."""
        self._follow_worker_list()
        for worker in self.workers:
            if worker.opening and worker.opening[0].done():
                (reply, trees), worker.opening = worker.opening, None
                self._take_answer(worker, reply.exception() or reply.result(), trees, supply)
            is_ready = worker.where is not None and worker.trees_open == len(self._trees)
            if not (is_ready or worker.opening or worker.awaits_indexes or worker.is_resting):
                self._send_trees(worker)

    def _follow_worker_list(self) -> None:
        cluster, loader = self._channel.cluster, self._channel.registration
        if (latest := cluster.worker_list) is None or latest is self._worker_list:
            return
        self._worker_list, nodes, known = latest, latest.nodes, {each.number: each for each in self.workers}
        numbers = list(range(len(nodes)))
        if cluster.service != UNNAMED:
            # A manager that has just restarted has heard from none, so those in use are kept.
            numbers = [n for n in numbers if nodes[n] or (n in known and nodes[n] != REMOVED)]
            if loader.stays_near:
                numbers = [n for n in numbers if nodes[n] == cluster.where.node_id] or numbers
            if loader.caches_shards:  # all who read the same shards must agree on their owners
                numbers.sort(key=lambda n: (not nodes[n], zlib.crc32(f"{n} {loader.files!a}".encode())))
            else:  # the nearest first; each loader has its own order for the rest, which spreads the load
                here = cluster.where.node_id
                numbers.sort(key=lambda n: (not nodes[n], nodes[n] != here, hash(f"{loader.key} {n}")))
        chosen = sorted(numbers[: loader.workers])
        self.workers = [known.get(n) or WorkerHandle(n, loader.worker_name(n)) for n in chosen]
        for worker in self.workers:
            worker.node = nodes[worker.number]

    def _send_trees(self, worker: WorkerHandle) -> None:
        worker.actor = worker.actor or self._channel.cluster.actor(worker.number)
        if worker.actor is None:
            worker.forget("it has been removed")
            return
        trees = self._trees[worker.trees_open :]
        arguments, shared = (worker.trees_open, list(map(len, trees)), worker.may_scan), tuple(chain(*trees))
        reply = self._channel.call(worker.actor, "open", *arguments, shared=shared)
        worker.opening = reply, len(self._trees)
        reply.add_done_callback(self._wake)

    def _take_answer(
        self, worker: WorkerHandle, answer: object, trees: int, supply: Callable[[WorkerHandle, Opened], None]
    ) -> None:
        worker.open_error = answer if isinstance(answer, LoaderError) else None
        if isinstance(answer, Opened):
            worker.where, worker.problem, self.has_had_workers = answer.where, "", True
            worker.awaits_indexes = bool(answer.unindexed)
            if answer.unindexed:
                supply(worker, answer)
            else:
                worker.trees_open = trees
            return
        worker.forget(str(answer))
        if worker.open_error and not self._has_warned and self.ready(needs_trees=True):
            self._has_warned, name = True, self._channel.registration.name
            _log.warning("%s: %s is left out, and the others go on: %s", name, worker, worker.open_error)
