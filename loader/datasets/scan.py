"""Reads one whole number for every record, ahead of training: its length, or whether a filter keeps it."""

import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from loader.datasets.scan_cache import Entry
from loader.datasets.scan_keys import cache_keys
from loader.executors.base import Executor, Pending
from workers.columns.buffers import fresh
from workers.columns.column import Array, Numbers, compacted, ranges
from workers.ops.base import Op
from workers.ops.lineage import lineage_of, origins_of
from workers.orders.layout import Layout
from workers.protocol.messages import NO_SPANS, Request
from workers.protocol.results import join

BAD = -1

_SHARDS_PER_ENTRY = 64
_MOST_CACHED_BYTES = 1 << 30
_CALL_BYTES, _CALL_SECONDS, _CALL_ROWS, _FIRST_CALL_ROWS = 16 << 20, 0.25, 24_000, 16
_MOST_CALL_BYTES = 8 * _CALL_BYTES
_CHECKED = 16  # of the least values, the greatest and the first
_POLL_SECONDS = 0.05


def scan(op: Op, executor: Executor, skips_bad: bool, check: Callable[[], None] = lambda: None) -> Array:
    """The value of the op's only field, or BAD for a record that was skipped.

    It is cached some shards at a time. So processes that share a cache folder divide the work between them,
    and one that was stopped goes on from where it was. `check` is called once, unless all of it is cached.
    """
    layout, keys, check = op.layout, cache_keys(op), functools.cache(check)
    shards = np.arange(len(layout.sizes))
    due = deque(np.split(shards, shards[_SHARDS_PER_ENTRY::_SHARDS_PER_ENTRY]) if len(shards) else [])
    values, reader = np.zeros(layout.count, np.int8), _Reader(op, executor, skips_bad)
    former, by_shard = _CheckedEntries(reader), _ShardEntries(op, reader) if keys.current else None
    while due:
        group = due.popleft()
        records = layout.records_at(np.arange(layout.bounds[group[0]], layout.bounds[group[-1] + 1]))
        with Entry(keys.current, records) as entry:
            if (found := entry.load()) is None:
                check()
                found = former.load(Entry(keys.former, records), records)
            if found is None and not entry.claim():
                due.append(group)
                time.sleep(_POLL_SECONDS)
                continue
            if found is None and (found := entry.load()) is None:
                entry.store(found := (by_shard or reader).read(group, entry.show_progress))
            elif (retried := _with_bad_read_again(found, records, reader)) is not None:
                entry.store(found := retried)
        values = values.astype(np.promote_types(values.dtype, found.dtype), copy=False)
        values[records] = found
    return values


def values_by_epoch(op: Op, executor: Executor, records: Numbers, epochs: int) -> Array:
    """A row for each epoch, whose random draws differ."""
    reader = _Reader(op, executor, skips_bad=True)
    return np.stack([reader.read_some(records, epoch) for epoch in range(epochs)])


def _with_bad_read_again(found: Array, records: Numbers, reader: "_Reader") -> Array | None:
    """Whatever was wrong with them may have passed. None if that changes nothing."""
    bad = np.flatnonzero(found == BAD)
    if ((again := reader.read_some(records[bad])) == BAD).all():
        return None
    retried = found.astype(np.int64)
    retried[bad] = again
    return compacted(retried)


class _CheckedEntries:
    """Those under a weaker key, which another function may have filled. A sample of the first one tells."""

    def __init__(self, reader: "_Reader") -> None:
        self._reader = reader
        self._are_sound: bool | None = None

    def load(self, entry: Entry, records: Numbers) -> Array | None:
        found = None if self._are_sound is False else entry.load()
        if found is not None and self._are_sound is None:
            sound = np.flatnonzero(found != BAD)
            by_value = sound[np.argsort(found[sound], kind="stable")]
            rows = np.unique(np.r_[by_value[:_CHECKED], by_value[-_CHECKED:], sound[:_CHECKED]])
            self._are_sound = np.array_equal(self._reader.read_some(records[rows]), found[rows])
        return found if self._are_sound else None


class _ShardEntries:
    """Keeps each shard's values by their origins too, so that a change to one file costs only its shards."""

    def __init__(self, op: Op, reader: "_Reader") -> None:
        self._layout, self._op, self._reader = op.layout, op.for_workers(None), reader
        self._checked = _CheckedEntries(reader)

    def read(self, shards: Numbers, show_progress: Callable[[], None]) -> Array:
        layout, entries, found = self._layout, {}, {}
        for shard in shards.tolist():
            records = layout.records_at(np.arange(*layout.bounds[shard : shard + 2]))
            entries[shard] = Entry.of_origins(self._lineage, origins_of(self._op, records))
            if (values := self._checked.load(entries[shard], records)) is not None:
                found[shard] = values
        missed = shards[~np.isin(shards, list(found))]
        for run in np.split(missed, np.flatnonzero(np.diff(missed) > 1) + 1) if len(missed) else ():
            parts = np.split(
                self._reader.read(run, show_progress), layout.bounds[run[1:]] - layout.bounds[run[0]]
            )
            for shard, values in zip(run.tolist(), parts, strict=True):
                found[shard] = values
                # Draws depend on a record's number, and whatever was wrong with a bad record may pass.
                if not self._reader.has_drawn and (values != BAD).all():
                    entries[shard].store(values)
        return compacted(np.concatenate([found[shard] for shard in shards.tolist()]))

    @functools.cached_property
    def _lineage(self) -> str:
        return lineage_of(self._op)


class _Reader:
    def __init__(self, op: Op, executor: Executor, skips_bad: bool) -> None:
        self._op = op
        self._executor = executor
        self._skips_bad = skips_bad
        self._rows = _FIRST_CALL_ROWS
        self.has_drawn = False

    def read(self, shards: Numbers, show_progress: Callable[[], None]) -> Array:
        """For the records of consecutive shards, shard after shard, in the least type that holds them."""
        op, layout, executor = self._op, self._op.layout, self._executor
        executor.open(op)
        first = layout.bounds[shards[0]]
        values = np.empty(layout.bounds[shards[-1] + 1] - first, np.int64)
        in_flight: deque[tuple[Numbers, int, Request, Pending]] = deque()

        def receive() -> None:
            places, _, request, pending = in_flight[0]
            values[places - first] = self._values_from(request, pending)
            in_flight.popleft()
            show_progress()

        try:
            for places, near in self._calls(layout, shards):
                # Calls may overtake each other, so each keeps the shards of those before it.
                pinned = np.arange(in_flight[0][1] if in_flight else near[0], near[-1] + 1)
                upcoming = layout.spans_of(pinned) if layout.is_cached else None
                request = Request(layout.records_at(places), skips_bad=self._skips_bad, upcoming=upcoming)
                in_flight.append((places, near[0], request, self._submit(request)))
                while len(in_flight) > 2 * executor.workers.size:
                    receive()
            while in_flight:
                receive()
        finally:
            for *_, pending in in_flight:
                pending.cancel()
        if layout.is_cached:  # a request for nothing, which lets go of the shards
            executor.submit(op, Request(np.arange(0), upcoming=NO_SPANS), 1).result(threading.Event())
        return compacted(values)

    def read_some(self, records: Numbers, epoch: int = 0) -> Numbers:
        """For a few records from anywhere."""
        parts = np.split(records, range(_FIRST_CALL_ROWS, len(records), _FIRST_CALL_ROWS))
        requests = (
            Request(part, epoch, skips_bad=self._skips_bad, epoch=epoch) for part in parts if len(part)
        )
        values = (self._values_from(request, self._submit(request)) for request in requests)
        return np.concatenate([np.zeros(0, np.int64), *values])

    def _calls(self, layout: Layout, shards: Numbers) -> Iterator[tuple[Numbers, Numbers]]:
        """The places to read, and the shards from theirs to those that come next.

        Cached shards have one owner each, so several are read side by side to keep the workers busy.
        """
        width = len(shards)
        if layout.is_cached:
            fitting = _MOST_CACHED_BYTES // max(int(layout.sizes[shards].max()), 1)
            width = max(1, min(2 * self._executor.workers.size, fitting))
        for start in range(0, len(shards), width):
            group = shards[start : start + width]
            counts = layout.bounds[group + 1] - layout.bounds[group]
            places = ranges(layout.bounds[group], counts)
            if layout.is_cached:
                shares = ranges(0 * counts, counts) / np.repeat(counts, counts)
                places = places[np.argsort(shares, kind="stable")]
            while len(places):
                taken, places = places[: self._rows], places[self._rows :]
                yield taken, shards[start : start + 2 * width]

    def _submit(self, request: Request) -> Pending:
        rows = len(request.records)
        most = _MOST_CALL_BYTES if rows > 1 else math.inf
        return self._executor.submit(
            self._op, replace(request, most_bytes=most, asks_if_random=True), 32 * rows + (1 << 20)
        )

    def _values_from(self, request: Request, pending: Pending) -> Numbers:
        results = pending.result(threading.Event())
        if any(each.is_over_budget for each in results):
            halves = map(request.part, np.array_split(np.arange(len(request.records)), 2))
            return np.concatenate([self._values_from(half, self._submit(half)) for half in halves])
        self.has_drawn |= any(each.has_drawn for each in results)
        result = join(results, fresh)
        if result.error:
            raise result.error
        (column,) = result.columns.values()
        values = column.values.astype(np.int64)
        values[list(result.skipped)] = BAD
        by_time = _CALL_SECONDS * result.rows / max(*(each.seconds for each in results), 1e-9)
        spent = sum(each.spent for each in results) / result.rows
        by_size = _CALL_BYTES / max(self._op.children[0].schema.row_bytes, spent / 4, 1)
        self._rows = max(1, int(min(4 * self._rows, by_time, by_size, _CALL_ROWS)))
        return values
