"""Asks the pool for a run's records and, where shards are held, says which the workers should keep."""

import math
import threading
from dataclasses import replace

import numpy as np

from loader.pacing import Pacing
from loader.plan import Planner, Position, Run
from loader.pool import Holding, Pending, Pool
from loader.source import Source
from workers.columns import Numbers
from workers.messages import Piece, Request
from workers.shards import Layout

# However small the window, shards are held for this far, so that calls can be of a useful size.
_LEAST_REACH_BYTES = 32 << 20


def reach_of(layout: Layout, window: int) -> int | None:
    """Over how many places of the order shards are held at a time. None if none are."""
    if not layout.is_held:
        return None
    return min(max(window, _LEAST_REACH_BYTES * layout.count // max(layout.nbytes, 1)), layout.count)


class Fetcher:
    """For one stream of runs, each following the last."""

    def __init__(
        self,
        source: Source,
        planner: Planner,
        pool: Pool,
        pacing: Pacing,
        skips_bad: bool,
        reach: int | None,
    ) -> None:
        self._source = source
        self._planner = planner
        self._pool = pool
        self._pacing = pacing
        self._skips_bad = skips_bad
        # The next window is fetched during the second half of this one. Data that fits in one just stays.
        self._margin = 0 if reach is None else reach if reach == source.count() else reach // 2 + 1
        self._filler: tuple[Numbers, Pending] | None = None

    def submit(self, position: Position, run: Run) -> Pending:
        if not self._margin:
            return self._submit(run.records, None)
        near = self._planner.near(position, run.steps[-1].after, self._margin)
        real = int(np.count_nonzero(run.mask))
        if self._filler and np.array_equal(self._filler[0], run.records[real:]):
            filler, self._filler = self._filler[1], None
            return _Chained(
                [(self._submit(run.records[:real], near), real)] * (real > 0)
                + [(filler, len(run.records) - real)]
            )
        pending = self._submit(run.records, near)
        if position.consumed == 0 and not run.steps[-1].after.ended:
            # Filler rows come from the start of the order, whose shards will be long gone by the last step.
            self.close()
            filler_records = self._planner.filler(position)
            self._filler = (
                (filler_records, self._submit(filler_records, near)) if len(filler_records) else None
            )
        return pending

    def close(self) -> None:
        if self._filler:
            self._filler[1].cancel()

    def _submit(self, records: Numbers, near: Numbers | None) -> Pending:
        parts = self._pacing.parts
        capacity = self._pacing.capacity(math.ceil(len(records) / parts))

        def send(request: Request, layout: Layout) -> Pending:
            holding = (
                Holding(layout, layout.overlapping(near)) if layout.is_held and near is not None else None
            )
            return self._pool.submit(replace(request, skips_bad=self._skips_bad), capacity, parts, holding)

        return self._source.submit(records, send)


class _Chained:
    """Requests, each with its number of rows, as one."""

    def __init__(self, links: list[tuple[Pending, int]]) -> None:
        self._links = links

    def result(self, stop: threading.Event) -> list[Piece]:
        pieces, start = [], 0
        for pending, rows in self._links:
            for piece in pending.result(stop):
                positions = np.arange(rows) if piece.positions is None else piece.positions
                pieces.append(replace(piece, positions=start + positions))
            start += rows
        return pieces

    def cancel(self) -> None:
        for pending, _ in self._links:
            pending.cancel()
