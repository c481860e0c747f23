"""Runs trees of ops, the same in a Ray actor as in the trainer's process. All that it keeps is a cache."""

import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, TTLCache

from workers.columns.buffers import Allocate, Block, Budget, Counted, OverBudget, Recycler
from workers.columns.random import Rows
from workers.common.errors import DataError
from workers.formats import CONTAINERS
from workers.functions.base import UserFunction
from workers.functions.code import Code
from workers.functions.seeded import SeededFunction
from workers.indexing.indexer import Indexer
from workers.ops.base import Context, Op, Read
from workers.ops.files import Files, files_in
from workers.ops.leaf import Leaf
from workers.protocol.catalog import Catalog, FileSummary
from workers.protocol.location import Location
from workers.protocol.messages import NO_SPANS, Request, Result
from workers.readers.base import Reader
from workers.readers.checked import CheckedReader
from workers.readers.shard_cache import CachedShard, Pin
from workers.runtime.skip import avoiding, read_skipping
from workers.runtime.substitute import substitute
from workers.schema.schema import Schema

# Opening files is slow, and a job may make a new loader for each epoch.
_IDLE_READER_SECONDS = 600.0
_RECENT_SHARD_BYTES = 256 << 20


class Worker:
    """What the trees that are open in one process share. For any number of threads."""

    def __init__(
        self, indexer: Indexer, make_function: Callable[[Code], UserFunction] = SeededFunction
    ) -> None:
        self.indexer = indexer
        self.make_function = make_function
        self.scratch = Recycler(Block, keep=32)
        self._shared: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._recent: TTLCache[Hashable, object] = TTLCache(math.inf, _IDLE_READER_SECONDS)
        self._recent_shards: LRUCache[CachedShard, int] = LRUCache(_RECENT_SHARD_BYTES, int)
        self._latest_pins: list[Pin] = []
        self._lock = threading.Lock()

    def shared(self, key: Hashable, make: Callable[[], Any], lingers: bool = False) -> Any:
        """The one object for a key. It lasts while it is referenced and, if it `lingers`, a while more."""
        if (value := self._shared.get(key)) is None and (value := make()) is None:
            return None
        with self._lock:
            value = self._shared.setdefault(key, value)
            if lingers:
                self._recent[key] = value
        return value

    def reader(self, catalog: Catalog) -> Reader:
        def make() -> Reader:
            return CheckedReader(CONTAINERS[catalog.container], catalog, self.indexer.find)

        reader: Reader = self.shared(catalog.key, make, lingers=True)
        return reader

    def describe(self, files: Files) -> Schema:
        """Ranks ask the same worker, so that one sample serves them all."""
        describe = functools.partial(self.reader(files.catalog).describe, files.selection)
        schema: Schema = self.shared((files.catalog.key, repr(files.selection)), describe, lingers=True)
        return schema

    def unindexed(self, catalog: Catalog) -> list[FileSummary]:
        """The files that this worker would have to scan before reading."""
        files = () if catalog.key in self._shared else catalog.files
        return [file for file in files if file.count and not self.indexer.has(file, catalog.limits)]

    def keep_recent(self, pins: list[Pin]) -> None:
        """For requests that pin nothing themselves, such as `data[i]`, whose next is likely to be near."""
        with self._lock:
            self._latest_pins = pins  # whatever their size
            needed = [shard for pin in pins for shard in pin.needed if shard.nbytes <= _RECENT_SHARD_BYTES]
            self._recent_shards.update((shard, shard.nbytes) for shard in needed)

    def drop_idle(self) -> None:
        with self._lock:
            self._recent.expire()


class Prepared(NamedTuple):
    context: Context
    pins: list[Pin]


class OpenTree:
    """One loader's tree in a worker. It keeps the readers, functions, caches and shards that it uses."""

    def __init__(self, worker: Worker, op: Op) -> None:
        self.op = op
        self.has_user_code = op.has_user_code
        self._worker = worker
        self._kept: dict[Hashable, Any] = {}
        self._pinned: dict[int, tuple[int, list[Pin]]] = {}  # by owner, with the request's serial
        self._pinning = threading.Lock()
        self._has_cached_shards = any(each.has_cached_shards for each in op.walk() if isinstance(each, Leaf))
        for files in files_in(op):
            self._reader(files.catalog)

    def prepare(self, request: Request) -> Prepared:
        """Fetch any shards that a request needs. They stay for as long as the result is referenced."""
        context, started = self._context(request), time.perf_counter()
        if request.ahead is not None:
            self.op.pin(np.arange(0), request.ahead, context)
        if request.given or not self._has_cached_shards:
            return Prepared(context, [])
        upcoming = NO_SPANS if request.upcoming is None else request.upcoming
        pins = self.op.pin(request.records.astype(np.int64, copy=False), upcoming, context)
        if request.upcoming is not None and not self._replace_pins(request, pins):
            pins = [replace(pin, upcoming=[]) for pin in pins]  # its loader has moved on from those
        are_ready, usage = [shard.outcome.done() for pin in pins for shard in pin.needed], context.usage
        usage.shard_hits, usage.shard_misses = are_ready.count(True), are_ready.count(False)
        for pin in pins:
            pin.load()
        if request.upcoming is None:
            self._worker.keep_recent(pins)
        usage.charge("read" if usage.shard_misses else "decode", time.perf_counter() - started)
        return Prepared(context, pins)

    def read(self, request: Request, allocate: Allocate, prepared: Prepared | None = None) -> Result:
        started, prepared = time.perf_counter(), prepared or self.prepare(request)
        records = request.records.astype(np.int64, copy=False)
        rows = Rows(records, np.broadcast_to(request.epochs, len(records)), request.seed)
        context, budget = prepared.context, prepared.context.scratch.budget
        read = functools.partial(_within, budget, avoiding(request.crashers, self.op, context))
        if request.skips_bad:
            find = functools.partial(self._substitute, read) if request.replaces_bad else None
            read = functools.partial(read_skipping, read, self.op.schema, find)
        try:
            result = self.op.answer(read, rows, allocate, context)
        except OverBudget:
            result = Result({}, 0, is_over_budget=True)
        result.has_drawn = request.asks_if_random and any(op.has_drawn(context) for op in self.op.walk())
        result.seconds, result.usage, result.spent = time.perf_counter() - started, context.usage, budget.peak
        return result

    def error_at(self, record: int, problem: str) -> DataError:
        return self.op.error_at(record, problem, self._context(Request(np.arange(0))))

    def locate(self, record: int) -> list[Location]:
        return self.op.locate(record, self._context(Request(np.arange(0))))

    def _substitute(self, read: Read, row: Rows, error: DataError) -> tuple[int, Result | None]:
        return substitute(read, self.op.layout, lambda rows: self.prepare(Request(rows.records)), row, error)

    def _replace_pins(self, request: Request, pins: list[Pin]) -> bool:
        """False if a later request has overtaken this one."""
        with self._pinning:
            is_latest = request.serial >= self._pinned.get(request.owner, (0,))[0]
            if is_latest:
                self._pinned[request.owner] = (request.serial, pins)
            return is_latest

    def _context(self, request: Request) -> Context:
        scratch = Counted(self._worker.scratch.allocate, Budget(request.most_bytes))
        return Context(request, self._reader, self._function, self._keep, scratch, self._worker.indexer)

    def _keep(self, key: Hashable, make: Callable[[], Any]) -> Any:
        self._kept[key] = value = self._kept.get(key) or self._worker.shared(key, make)
        return value

    def _reader(self, catalog: Catalog) -> Reader:
        self._kept[catalog.key] = reader = self._worker.reader(catalog)
        return reader

    def _function(self, code: Code) -> UserFunction:
        function: UserFunction = self._keep(code.key, functools.partial(self._worker.make_function, code))
        return function


def _within(budget: Budget, read: Read, rows: Rows, allocate: Allocate) -> Result:
    """Only the result stays spent, since skipping a bad record reads the rows after it again."""
    before = budget.spent
    result = read(rows, Counted(allocate, budget))
    budget.spent = before + result.nbytes
    return result
