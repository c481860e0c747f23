"""Reads one whole number for every record, ahead of training: its length, or whether a filter keeps it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from loader.datasets.scan_cache import Entry
from loader.executors.base import Executor, Pending
from workers.columns.buffers import fresh
from workers.columns.column import Array, Numbers, compacted, ranges
from workers.ops.base import Op, digest_of
from workers.ops.map import Map
from workers.orders.layout import Layout
from workers.protocol.messages import NO_SPANS, Request
from workers.protocol.results import join
from workers.schema.schema import FieldSpec

BAD = -1

_SHARDS_PER_ENTRY = 64
_MOST_CACHED_BYTES = 1 << 30
_CALL_BYTES, _CALL_SECONDS, _CALL_ROWS, _FIRST_CALL_ROWS = 16 << 20, 0.25, 24_000, 16
_POLL_SECONDS = 0.05


def scan(op: Op, executor: Executor, skips_bad: bool) -> Array:
    """The value of the op's only field, or BAD for a record that was skipped.

    It is cached some shards at a time. So processes that share a cache folder divide the work between them,
    and one that was stopped goes on from where it was.
    """
    layout, key = op.layout, cache_key(op)
    shards = np.arange(len(layout.sizes))
    due = deque(np.split(shards, shards[_SHARDS_PER_ENTRY::_SHARDS_PER_ENTRY]) if len(shards) else [])
    values, reader = np.zeros(layout.count, np.int8), _Reader(op, executor, skips_bad)
    while due:
        group = due.popleft()
        records = layout.records_at(np.arange(layout.bounds[group[0]], layout.bounds[group[-1] + 1]))
        with Entry(key, records) as entry:
            found = entry.load()
            if found is None and not entry.claim():
                due.append(group)
                time.sleep(_POLL_SECONDS)
                continue
            found = entry.load() if found is None else found
            if found is None or (not skips_bad and found.min() == BAD):
                found = reader.read(group, entry.show_progress)
                entry.store(found)
        values = values.astype(np.promote_types(values.dtype, found.dtype), copy=False)
        values[records] = found
    return values


def cache_key(op: Op) -> str | None:
    """Names how its values come about. None if that takes a function with no version."""

    def field_terms(spec: FieldSpec) -> object:
        field, limits = spec.field, [rule.limit for rule in spec.axis_rules]
        return spec.name, spec.source, str(spec.dtype), spec.shape, field.default, field.truncate, limits

    def terms(op: Op) -> object:
        return op.cache_terms(), list(map(field_terms, op.schema.fields)), list(map(terms, op.children))

    read = op.for_workers(None)
    return None if has_unversioned_map(read) else digest_of(ascii(terms(read)))


def has_unversioned_map(op: Op) -> bool:
    return any(isinstance(each, Map) and each.version is None for each in op.walk())


class _Reader:
    def __init__(self, op: Op, executor: Executor, skips_bad: bool) -> None:
        self._op = op
        self._executor = executor
        self._skips_bad = skips_bad
        self._rows = _FIRST_CALL_ROWS

    def read(self, shards: Numbers, show_progress: Callable[[], None]) -> Array:
        """For the records of consecutive shards, shard after shard, in the least type that holds them."""
        op, layout, executor = self._op, self._op.layout, self._executor
        executor.open(op)
        first = layout.bounds[shards[0]]
        values = np.empty(layout.bounds[shards[-1] + 1] - first, np.int64)
        in_flight: deque[tuple[Numbers, int, Pending]] = deque()

        def receive() -> None:
            places, _, pending = in_flight[0]
            values[places - first] = self._values_from(pending)
            in_flight.popleft()
            show_progress()

        try:
            for places, near in self._calls(layout, shards):
                # Calls may overtake each other, so each keeps the shards of those before it.
                pinned = np.arange(in_flight[0][1] if in_flight else near[0], near[-1] + 1)
                upcoming = layout.spans_of(pinned) if layout.is_cached else None
                request = Request(layout.records_at(places), skips_bad=self._skips_bad, upcoming=upcoming)
                capacity = 32 * len(places) + (1 << 20)
                in_flight.append((places, near[0], executor.submit(op, request, capacity)))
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

    def _values_from(self, pending: Pending) -> Numbers:
        results = pending.result(threading.Event())
        result = join(results, fresh)
        if result.error:
            raise result.error
        (column,) = result.columns.values()
        values = column.values.astype(np.int64)
        values[list(result.skipped)] = BAD
        by_time = _CALL_SECONDS * result.rows / max(*(each.seconds for each in results), 1e-9)
        by_size = _CALL_BYTES / max(self._op.children[0].schema.row_bytes, 1)
        self._rows = max(1, int(min(4 * self._rows, by_time, by_size, _CALL_ROWS)))
        return values
