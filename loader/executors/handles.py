"""Which workers one loader uses, which of them are ready, and getting the others there."""

import logging
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from loader.cluster.heartbeat import ClusterClient
from loader.cluster.protocol import WorkerList
from loader.cluster.registration import Registration
from loader.cluster.spec import UNNAMED
from workers.common.errors import LoaderError
from workers.protocol.catalog import Catalog, FileSummary
from workers.protocol.messages import Greeting

_LEAST_LATE_SECONDS = 0.05
_LATE_FACTOR = 3.0
_LONGEST_REST_SECONDS = 30.0
_MOST_LOSSES = 10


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


Catalogs: TypeAlias = tuple[Catalog, ...]

_REGREET_SECONDS = 0.2
_REFUSED_SECONDS = 2.0

_log = logging.getLogger("shardloader")


@dataclass(eq=False)
class WorkerHandle:
    """One worker, as one executor knows it."""

    number: int
    name: str
    actor: Any | None = None
    greeting: Greeting | None = None  # None until it answers, and again after a failure
    catalogs: Catalogs = ()  # that it has open
    silent_since: float = field(default_factory=time.monotonic)
    asked: "tuple[Future[Any], Catalogs] | None" = None
    awaits_indexes: bool = False
    may_scan: bool = False
    problem: str = ""
    open_error: LoaderError | None = None  # why it can't take the catalog
    latency: Latency = field(default_factory=Latency)

    def forget(self, problem: str) -> None:
        """It may have restarted, with empty caches and on another node, or been hired anew."""
        self.actor = self.greeting = self.asked = None
        self.catalogs = ()
        self.silent_since = time.monotonic()
        self.may_scan = False
        self.problem = problem
        self.latency = Latency()

    def indexes_sent(self) -> None:
        # Any that did not get through, it can make itself.
        self.awaits_indexes, self.may_scan = False, True

    @property
    def is_resting(self) -> bool:
        pause = _REFUSED_SECONDS if self.open_error else _REGREET_SECONDS
        return bool(self.problem) and time.monotonic() < self.silent_since + pause

    def __str__(self) -> str:
        return self.name + (f" ({self.greeting.where})" if self.greeting else "")


class Handles:
    def __init__(
        self, cluster: ClusterClient, registration: Registration, wake: Callable[[Any], None]
    ) -> None:
        self.workers: list[WorkerHandle] = []
        self.catalogs: Catalogs = ()
        self.has_had_workers = False
        self._cluster = cluster
        self._registration = registration
        self._wake = wake
        self._worker_list: WorkerList | None = None
        self._has_warned = False
        self._follow_worker_list()

    def open(self, catalog: Catalog) -> None:
        if all(catalog.key != other.key for other in self.catalogs):
            self.catalogs += (catalog,)
            for worker in self.workers:
                worker.may_scan = False
                worker.silent_since = worker.silent_since if worker.problem else time.monotonic()

    def ready(self, needs_catalog: bool) -> list[WorkerHandle]:
        return [p for p in self.workers if p.greeting and (not needs_catalog or p.catalogs is self.catalogs)]

    def is_near(self, worker: WorkerHandle) -> bool:
        return worker.greeting is not None and worker.greeting.where.node_id == self._cluster.where.node_id

    def refresh(self, supply: Callable[[WorkerHandle, list[FileSummary]], None]) -> None:
        """`supply` is called for a worker that lacks some indexes, and leads to its `indexes_sent`."""
        self._follow_worker_list()
        for worker in self.workers:
            if worker.asked and worker.asked[0].done():
                (future, catalogs), worker.asked = worker.asked, None
                if unindexed := self._hear(worker, future, catalogs):
                    worker.awaits_indexes = True
                    supply(worker, unindexed)
            is_ready = worker.greeting is not None and worker.catalogs is self.catalogs
            if not (is_ready or worker.asked or worker.awaits_indexes or worker.is_resting):
                self._greet(worker)

    def _follow_worker_list(self) -> None:
        worker_list = self._cluster.worker_list
        if worker_list is None or worker_list is self._worker_list:
            return
        self._worker_list, known = worker_list, {worker.number: worker for worker in self.workers}
        numbers = list(range(len(worker_list.nodes)))
        if self._cluster.manager.service != UNNAMED:
            # A manager that has just restarted has heard from none, so those in use are kept.
            numbers = [number for number in numbers if worker_list.nodes[number] or number in known]
            # The nearest first. Each loader has its own order for the rest, which spreads the load.
            here, key = self._cluster.where.node_id, self._registration.key
            numbers.sort(
                key=lambda n: (not worker_list.nodes[n], worker_list.nodes[n] != here, hash(f"{key} {n}"))
            )
            if (
                self._registration.caches_shards
            ):  # but all who read the same shards must agree on their owners
                numbers.sort(
                    key=lambda n: (
                        not worker_list.nodes[n],
                        zlib.crc32(f"{n} {self._registration.files!a}".encode()),
                    )
                )
        self.workers = [
            known.get(number) or WorkerHandle(number, self._registration.worker_name(number))
            for number in sorted(numbers[: self._registration.workers])
        ]

    def _greet(self, worker: WorkerHandle) -> None:
        worker.actor = worker.actor or self._cluster.manager.worker(worker.number)
        if worker.actor is None:
            worker.forget("it has been removed")
            return
        future = self._cluster.call(worker.actor, self._registration, "greet", self.catalogs, worker.may_scan)
        worker.asked = (future, self.catalogs)
        future.add_done_callback(self._wake)

    def _hear(self, worker: WorkerHandle, future: "Future[Any]", catalogs: Catalogs) -> list[FileSummary]:
        answer = future.exception() or future.result()
        worker.open_error = answer if isinstance(answer, LoaderError) else None
        if not isinstance(answer, Greeting):
            worker.forget(str(answer))
            self._warn_of_open_error(worker)
            return []
        worker.greeting, worker.problem, self.has_had_workers = answer, "", True
        lacking = zip(catalogs, answer.unindexed, strict=True)
        if unindexed := [catalog.files[number] for catalog, numbers in lacking for number in numbers]:
            return unindexed
        worker.catalogs = catalogs
        return []

    def _warn_of_open_error(self, worker: WorkerHandle) -> None:
        if worker.open_error and not self._has_warned and self.ready(needs_catalog=True):
            self._has_warned = True
            _log.warning(
                "%s: %s is left out, and the others go on: %s",
                self._registration.name,
                worker,
                worker.open_error,
            )
