"""Reads one whole number for every record, ahead of training: its length, or whether a filter keeps it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from loader.datasets.base import GetExecutor, Source
from loader.datasets.lineage import lineage
from loader.datasets.scan_cache import Entry
from loader.executors.base import Executor, Holding, Pending
from loader.executors.inline import InlineExecutor
from workers.columns.buffers import fresh
from workers.columns.column import Array, Numbers, compacted, ranges
from workers.orders.layout import Layout
from workers.protocol.messages import NO_SPANS
from workers.protocol.results import join

BAD = -1

_SHARDS_PER_ENTRY = 64
_MOST_CACHED_BYTES = 1 << 30
_CALL_BYTES, _CALL_SECONDS, _CALL_ROWS, _FIRST_CALL_ROWS = 16 << 20, 0.25, 24_000, 16
_POLL_SECONDS = 0.05


def count_up(source: Source, get_executor: GetExecutor, skips_bad: bool) -> Array:
    """The value of the source's only field, or BAD for a record that was skipped.

    It is cached some shards at a time. So processes that share a cache folder divide the work between them,
    and one that was stopped goes on from where it was.
    """
    source.schema(get_executor)
    layout, key = source.layout(), lineage(source)
    shards = np.arange(len(layout.sizes))
    due = deque(np.split(shards, shards[_SHARDS_PER_ENTRY::_SHARDS_PER_ENTRY]) if len(shards) else [])
    values, reader = np.zeros(layout.count, np.int8), _Reader(source, get_executor, skips_bad)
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


class _Reader:
    def __init__(self, source: Source, get_executor: GetExecutor, skips_bad: bool) -> None:
        self._source = source
        self._get_executor = get_executor
        self._skips_bad = skips_bad
        self._rows = _FIRST_CALL_ROWS

    def read(self, shards: Numbers, show_progress: Callable[[], None]) -> Array:
        """For the records of consecutive shards, shard after shard, in the least type that holds them."""
        source, layout = self._source, self._source.layout()
        executor = self._get_executor() if self._get_executor else InlineExecutor()
        source.open_on(executor)
        first = layout.bounds[shards[0]]
        values = np.empty(layout.bounds[shards[-1] + 1] - first, np.int64)
        in_flight: deque[tuple[Numbers, int, Pending]] = deque()

        def receive() -> None:
            places, _, pending = in_flight[0]
            values[places - first] = self._values_from(pending)
            in_flight.popleft()
            show_progress()

        try:
            for places, near in self._calls(layout, shards, executor):
                # Calls may overtake each other, so each keeps the shards of those before it.
                held = np.arange(in_flight[0][1] if in_flight else near[0], near[-1] + 1)
                holding = Holding(layout, layout.spans_of(held)) if layout.is_cached else None
                request = replace(source.request(layout.records_at(places)), skips_bad=self._skips_bad)
                in_flight.append(
                    (places, near[0], executor.submit(request, 32 * len(places) + (1 << 20), 1, holding))
                )
                while len(in_flight) > 2 * executor.size:
                    receive()
            while in_flight:
                receive()
        finally:
            for *_, pending in in_flight:
                pending.cancel()
        if layout.is_cached:  # a request for nothing, which lets go of the shards
            nothing = source.request(np.arange(0))
            executor.submit(nothing, 1, 1, Holding(layout, NO_SPANS)).result(threading.Event())
        return compacted(values)

    def _calls(
        self, layout: Layout, shards: Numbers, executor: Executor
    ) -> Iterator[tuple[Numbers, Numbers]]:
        """The places to read, and the shards from theirs to those that come next.

        Held shards have one owner each, so several are read side by side to keep the workers busy.
        """
        width = len(shards)
        if layout.is_cached:
            width = max(
                1, min(2 * executor.size, _MOST_CACHED_BYTES // max(int(layout.sizes[shards].max()), 1))
            )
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
        by_size = _CALL_BYTES / max(self._source.inners[0].schema().row_bytes, 1)
        self._rows = max(1, int(min(4 * self._rows, by_time, by_size, _CALL_ROWS)))
        return values
