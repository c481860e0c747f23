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
from workers.orders.lanes import are_local
from workers.orders.layout import Layout
from workers.protocol.messages import Request

# However small the window, this much is pinned, so that calls can be of a useful size.
_LEAST_PINNED_BYTES = 32 << 20


def pinned_places(layout: Layout, window: int, lanes: int = 1) -> int:
    """Over how many places of each lane shards are pinned at a time. 0 if none are cached."""
    least = _LEAST_PINNED_BYTES * layout.count // max(layout.nbytes, 1) if lanes == 1 else 0
    return min(max(window, least), layout.count) if layout.is_cached else 0


class Requester:
    """For a run of chunks, each following the last. After `close`, another run may begin."""

    def __init__(
        self,
        tree: Op,
        planner: Planner,
        executor: Executor,
        sizer: ChunkSizer,
        settings: Settings,
        pinned: int,
        window: int,
    ) -> None:
        self._tree = tree
        self._planner = planner
        self._executor = executor
        self._sizer = sizer
        cache_bytes = int(settings.cache or 0) // max(sum(isinstance(op, Decode) for op in tree.walk()), 1)
        self._settings = settings
        # A collate function has to be given something, even if all of a step's records are bad.
        replaces_bad = settings.remedy == "substitute" or bool(settings.collate)
        blank = Request(np.arange(0), 0, settings.seed, settings.skips_bad)
        is_local = are_local(planner.lanes, planner.world_size)
        self.blank = replace(blank, cache_bytes=cache_bytes, replaces_bad=replaces_bad, is_local=is_local)
        # The next window is fetched during the second half of this one. Data that fits in one just stays.
        self._margin = pinned if pinned in (0, tree.count) else pinned // 2 + 1
        self._window = window if planner.order.shuffle else 0
        self._filler: tuple[int, Pending] | None = None  # with its epoch

    def open(self) -> None:
        self._executor.open(self._tree)

    def submit(self, position: Position, chunk: Chunk) -> Pending:
        if not self._margin:
            margin = min(self._window // 2, self._tree.count - self._window) + 1
            ahead = self._planner.upcoming(position, chunk.steps[-1].after, margin) if self._window else None
            return self._submit(chunk, slice(None), None, ahead)
        upcoming = self._planner.upcoming(position, chunk.steps[-1].after, self._margin)
        real = int(np.count_nonzero(chunk.mask))
        if self._filler and self._filler[0] == position.epoch and real < len(chunk.records):
            filler, self._filler = self._filler[1], None
            parts = [(self._submit(chunk, slice(real), upcoming), np.arange(real))] if real else []
            return Parts([*parts, (filler, np.arange(real, len(chunk.records)))])
        pending = self._submit(chunk, slice(None), upcoming)
        if position.consumed == 0 and not chunk.steps[-1].after.ended and self._planner.has_distant_filler:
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

    def _submit(
        self, chunk: Chunk, rows: slice, upcoming: Numbers | None, ahead: Numbers | None = None
    ) -> Pending:
        parts = min(self._sizer.parts, count := len(chunk.records[rows]))
        request = replace(self._request(chunk, rows, parts), upcoming=upcoming, ahead=ahead)
        return self._executor.submit(
            self._tree, request, self._sizer.capacity(math.ceil(count / parts)), parts
        )

    def _request(self, chunk: Chunk, rows: slice | Numbers, parts: int) -> Request:
        records, epochs = chunk.records[rows], chunk.epochs[rows]
        most = parts * self._sizer.most_bytes(math.ceil(len(records) / parts))
        return replace(
            self.blank,
            records=records,
            epochs=int(epochs[0]) if (epochs == epochs[0]).all() else epochs,
            most_bytes=most if len(chunk.steps) > 1 else math.inf,  # one step has to be read, however large
            epoch=chunk.steps[0].after.epoch,
        )
