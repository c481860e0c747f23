"""The executor whose workers are Ray actors. It decides what to ask of which worker."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from loader.cluster.connect import CONNECTION
from loader.cluster.protocol import RankSettings
from loader.cluster.registration import Registration
from loader.executors.base import Executor, Outcomes, Parts, Pending, Workers
from loader.executors.calls import SLOWEST_READ, Call
from loader.executors.dispatch import Dispatcher
from loader.executors.indexing import exported_indexes, index_files, relay_indexes
from loader.executors.pins import Pins
from workers.common.errors import LoaderError
from workers.common.limits import Limits
from workers.ops.base import Op
from workers.ops.files import Files
from workers.protocol.catalog import FileSummary, Index, Opening
from workers.protocol.messages import Request, Result
from workers.schema.schema import Schema

_FETCH_SECONDS = 5.0  # that a store may take beyond what its bytes account for


@dataclass
class _SentTree:
    number: int
    pins: Pins
    crashers: dict[int, str] = field(default_factory=dict)

    def learn_crashers(self, answer: Result | LoaderError) -> None:
        """So that later epochs cost no more workers."""
        if isinstance(answer, Result):
            self.crashers.update(answer.crashers)


class RayExecutor(Executor):
    """`may_share`: results may come through shared memory, and not only through the object store."""

    def __init__(self, registration: Registration, may_share: bool) -> None:
        self._registration = registration
        self._may_share = may_share
        self._dispatcher: Dispatcher | None = None
        self._connecting = threading.Lock()
        self._trees: dict[Op, _SentTree] = {}

    def connect(self) -> Dispatcher:
        """Finds Ray, or starts it. Any thread may call this."""
        with self._connecting:
            if self._dispatcher is None:
                channel = CONNECTION.channel(self._registration)
                self._dispatcher = Dispatcher(channel, self._may_share, relay_indexes)
            return self._dispatcher

    @property
    def is_connected(self) -> bool:
        return self._dispatcher is not None

    @property
    def workers(self) -> Workers:
        if self._dispatcher is None:
            return Workers([], 0, 0)
        names = [worker.name for worker in self._dispatcher.handles.workers]
        # A service may have been scaled to none, and requests then wait for one.
        return Workers(names, max(len(names), 1), self._dispatcher.retries, own_shards=True)

    def index(self, paths: list[str], opening: Opening) -> Outcomes:
        return index_files(self.connect(), paths, opening)

    def indexes(self, files: list[FileSummary], limits: Limits) -> Iterator[Index]:
        return exported_indexes(self.connect(), files, limits)

    def describe(self, files: Files) -> Schema:
        dispatcher, call = self.connect(), Call("describe", (self.open(files).number,))
        # One worker takes the sample for all ranks.
        if files.catalog.is_cached and dispatcher.handles.workers:
            call.owner, call.allowance = dispatcher.handles.workers[0], _FETCH_SECONDS
        schema: Schema = dispatcher.wait(dispatcher.add(call))
        return schema

    def open(self, tree: Op) -> _SentTree:
        if tree not in self._trees:
            dispatcher = self.connect()
            number = dispatcher.handles.open(dispatcher.channel.share(tree.for_workers(None)))
            self._trees[tree] = _SentTree(number, Pins(dispatcher.channel, number, tree.layout))
        return self._trees[tree]

    def has_ready_worker(self, tree: Op) -> bool:
        self.open(tree)
        self.connect().advance()
        return bool(self.connect().handles.ready(needs_trees=True))

    def await_workers(self, tree: Op) -> None:
        self.open(tree)
        self.connect().await_all()

    def submit(self, tree: Op, request: Request, capacity: int, parts: int = 1) -> Pending:
        dispatcher, sent = self.connect(), self.open(tree)
        # Ray sends arguments under 100 KiB inline, which is much cheaper than storing them.
        records = request.records.astype(np.uint32 if request.records.max(initial=0) < 2**32 else np.int64)
        request, calls = replace(request, records=records, crashers=sent.crashers), []
        dispatcher.refresh()
        if request.upcoming is not None and dispatcher.handles.workers:
            near = (
                list(filter(dispatcher.handles.is_near, dispatcher.handles.workers))
                if request.is_local
                else []
            )
            for owner, part, rows, size in sent.pins.split(request, near or dispatcher.handles.workers):
                allowance = _FETCH_SECONDS + size / SLOWEST_READ
                call = Call("read", (sent.number, part), owner=owner, allowance=allowance, is_cached=True)
                calls.append((call, rows))
        else:
            for rows in np.array_split(np.arange(len(records)), parts):
                calls.append((Call("read", (sent.number, request.part(rows))), rows))
        for call, rows in calls:
            call.capacity, call.rows, call.then = capacity, len(rows), sent.learn_crashers
            if request.block:
                call.goes_by_rows, call.is_brief = False, request.block.reads_only
            dispatcher.add(call)
        dispatcher.advance()
        return Parts([(_PendingCall(dispatcher, call), rows) for call, rows in calls])

    def compare_ranks(self, settings: RankSettings, waits: bool) -> bool:
        self.connect().channel.cluster.compare(self._registration, settings)
        return True

    def close(self) -> None:
        if self._dispatcher:
            self._dispatcher.channel.close()


class _PendingCall(NamedTuple):
    dispatcher: Dispatcher
    call: Call

    def result(self, stop: threading.Event) -> list[Result]:
        result: Result = self.dispatcher.wait(self.call, stop)
        output, result.output = result.output, None
        if output and not result.is_over_budget:
            output.show()
        return [result]

    def cancel(self) -> None:
        self.dispatcher.cancel(self.call)
