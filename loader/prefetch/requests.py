"""Asks the executor for a chunk's records and says which cached shards the workers should keep."""

import math
from dataclasses import replace

import numpy as np

from loader.executors.base import Executor, Parts, Pending
from loader.plans.planner import Chunk, Planner, Position
from loader.prefetch.sizing import ChunkSizer
from loader.settings import Settings
from workers.columns.column import Numbers
from workers.ops.base import Op
from workers.ops.decode import Decode
from workers.orders.layout import Layout
from workers.protocol.messages import Request

# However small the window, this much is pinned, so that calls can be of a useful size.
_LEAST_PINNED_BYTES = 32 << 20


def pinned_places(layout: Layout, window: int) -> int:
    """Over how many places of the order shards are pinned at a time. 0 if none are cached."""
    least = _LEAST_PINNED_BYTES * layout.count // max(layout.nbytes, 1)
    return min(max(window, least), layout.count) if layout.is_cached else 0


class Requester:
    """For one stream of chunks, each following the last."""

    def __init__(
        self,
        tree: Op,
        planner: Planner,
        executor: Executor,
        sizer: ChunkSizer,
        settings: Settings,
        pinned: int,
    ) -> None:
        self._tree = tree
        self._planner = planner
        self._executor = executor
        self._sizer = sizer
        cache_bytes = int(settings.cache or 0) // max(sum(isinstance(op, Decode) for op in tree.walk()), 1)
        skips_bad = settings.on_error == "skip"
        self._blank = Request(np.arange(0), 0, settings.seed, skips_bad, cache_bytes=cache_bytes)
        # The next window is fetched during the second half of this one. Data that fits in one just stays.
        self._margin = pinned if pinned in (0, tree.count) else pinned // 2 + 1
        self._filler: tuple[int, Pending] | None = None  # with its epoch

    def submit(self, position: Position, chunk: Chunk) -> Pending:
        if not self._margin:
            return self._submit(chunk, slice(None), None)
        upcoming = self._planner.upcoming(position, chunk.steps[-1].after, self._margin)
        real = int(np.count_nonzero(chunk.mask))
        if self._filler and self._filler[0] == position.epoch and real < len(chunk.records):
            filler, self._filler = self._filler[1], None
            parts = [(self._submit(chunk, slice(real), upcoming), np.arange(real))] if real else []
            return Parts([*parts, (filler, np.arange(real, len(chunk.records)))])
        pending = self._submit(chunk, slice(None), upcoming)
        if position.consumed == 0 and not chunk.steps[-1].after.ended:
            # Filler rows come from the start of the order, whose shards will be long gone by the last step.
            self.close()
            last = self._planner.last_step(position)
            if pad := int(np.count_nonzero(~last.mask)):
                self._filler = (position.epoch, self._submit(last, slice(-pad, None), upcoming))
        return pending

    def close(self) -> None:
        if self._filler:
            self._filler[1].cancel()
        self._filler = None

    def _submit(self, chunk: Chunk, rows: slice, upcoming: Numbers | None) -> Pending:
        records, epochs = chunk.records[rows], chunk.epochs[rows]
        parts, is_one_epoch = min(self._sizer.parts, len(records)), (epochs == epochs[0]).all()
        epoch = int(epochs[0]) if is_one_epoch else epochs
        rows_each = math.ceil(len(records) / parts)
        # One step has to be read, however large it is.
        most = parts * self._sizer.most_bytes(rows_each) if len(chunk.steps) > 1 else math.inf
        request = replace(self._blank, records=records, epochs=epoch, most_bytes=most, upcoming=upcoming)
        return self._executor.submit(self._tree, request, self._sizer.capacity(rows_each), parts)
