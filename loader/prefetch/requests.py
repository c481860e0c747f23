"""Asks the executor for a chunk's records and says which cached shards the workers should keep."""

import math
import threading
from dataclasses import replace

import numpy as np

from loader.datasets.base import Source
from loader.executors.base import Executor, Holding, Pending
from loader.plans.planner import Chunk, Planner, Position
from loader.prefetch.sizing import ChunkSizer
from loader.settings import Settings
from workers.columns.column import Numbers
from workers.ops.recipes import picture_stages
from workers.orders.layout import Layout
from workers.protocol.messages import Result

# However small the window, shards are cached for this far, so that calls can be of a useful size.
_LEAST_REACH_BYTES = 32 << 20


def reach_of(layout: Layout, window: int) -> int | None:
    """Over how many places of the order shards are cached at a time. None if none are."""
    if not layout.is_cached:
        return None
    return min(max(window, _LEAST_REACH_BYTES * layout.count // max(layout.nbytes, 1)), layout.count)


class Requester:
    """For one stream of chunks, each following the last."""

    def __init__(
        self,
        source: Source,
        planner: Planner,
        executor: Executor,
        sizer: ChunkSizer,
        settings: Settings,
        reach: int | None,
    ) -> None:
        self._source = source
        self._planner = planner
        self._executor = executor
        self._sizer = sizer
        self._settings = settings
        self._cache_bytes = int(settings.cache or 0) // max(picture_stages(source.origin()), 1)
        # The next window is fetched during the second half of this one. Data that fits in one just stays.
        self._margin = 0 if reach is None else reach if reach == source.count() else reach // 2 + 1
        self._filler: tuple[int, Pending] | None = None  # with its epoch

    def submit(self, position: Position, chunk: Chunk) -> Pending:
        if not self._margin:
            return self._submit(chunk, slice(None), None)
        near = self._planner.near(position, chunk.steps[-1].after, self._margin)
        real = int(np.count_nonzero(chunk.mask))
        if self._filler and self._filler[0] == position.epoch and real < len(chunk.records):
            filler, self._filler = self._filler[1], None
            links = [(self._submit(chunk, slice(real), near), real)] if real else []
            return _Chained([*links, (filler, len(chunk.records) - real)])
        pending = self._submit(chunk, slice(None), near)
        if position.consumed == 0 and not chunk.steps[-1].after.ended:
            # Filler rows come from the start of the order, whose shards will be long gone by the last step.
            self.close()
            last = self._planner.last_step(position)
            if pad := int(np.count_nonzero(~last.mask)):
                self._filler = (position.epoch, self._submit(last, slice(-pad, None), near))
        return pending

    def close(self) -> None:
        if self._filler:
            self._filler[1].cancel()
        self._filler = None

    def _submit(self, chunk: Chunk, rows: slice, near: Numbers | None) -> Pending:
        records, epochs = chunk.records[rows], chunk.epochs[rows]
        parts = min(self._sizer.parts, len(records))
        request = replace(
            self._source.request(records),
            skips_bad=self._settings.on_error == "skip",
            epochs=int(epochs[0]) if (epochs == epochs[0]).all() else epochs,
            seed=self._settings.seed,
            cache_bytes=self._cache_bytes,
        )
        capacity = self._sizer.capacity(math.ceil(len(records) / parts))
        return self._executor.submit(
            request, capacity, parts, None if near is None else Holding(self._source.layout(), near)
        )


class _Chained:
    """Requests, each with its number of rows, as one."""

    def __init__(self, links: list[tuple[Pending, int]]) -> None:
        self._links = links

    def result(self, stop: threading.Event) -> list[Result]:
        results, start = [], 0
        for pending, rows in self._links:
            for result in pending.result(stop):
                positions = np.arange(rows) if result.positions is None else result.positions
                results.append(replace(result, positions=start + positions))
            start += rows
        return results

    def cancel(self) -> None:
        for pending, _ in self._links:
            pending.cancel()
