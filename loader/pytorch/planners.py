"""The orders and planners that only `DataLoader` needs."""

from dataclasses import dataclass

import numpy as np

from loader.plans.planner import Chunk, LastBatch, PlainPlanner, Planner, Position, Step
from loader.pytorch.samplers import Sampling
from workers.columns.column import Numbers, offsets_of, ranges
from workers.columns.random import Rows
from workers.orders.shuffle import Ordering


@dataclass(frozen=True)
class OrderWithReplacement:
    """Each of `size` places has any one of `whole`'s records. It never changes between releases."""

    whole: Ordering
    size: int
    seed: int
    shuffle = True
    repeats = False

    def draws(self, epoch: int, positions: Numbers) -> tuple[Numbers, Numbers]:
        places = Rows(positions, np.full(len(positions), epoch), self.seed)
        records = (places.keys("with replacement") % np.uint64(self.whole.size)).astype(np.int64)
        return records, places.repeated(positions + 1, "with replacement").epochs

    def spans(self, epoch: int, start: int, stop: int) -> Numbers:
        return self.whole.spans(epoch, 0, self.whole.size)


def planner_for(
    sampling: Sampling, deals_blocks: bool, seed: int, order: Ordering, rows: int, last_batch: LastBatch
) -> Planner:
    if sampling.bounds is not None:
        return ListedPlanner(order, rows, last_batch, 0, 1, sampling.bounds)
    if sampling.count and sampling.weights is None:
        order = OrderWithReplacement(order, sampling.count, seed)
    return (BlockPlanner if deals_blocks else PlainPlanner)(order, rows, last_batch, 0, 1)


@dataclass(frozen=True, eq=False)
class ListedPlanner(Planner):
    """Deals out a batch sampler's batches in turn. Batch i has places bounds[i] to bounds[i + 1]."""

    has_distant_filler = False

    bounds: Numbers

    def size(self, epoch: int) -> int:
        return len(self.bounds) - 1

    @property
    def usual_reads(self) -> int:
        return max(self.order.size // max(self.size(0), 1), 1)

    def chunk(self, position: Position, steps: int) -> Chunk:
        count, done = self.size(position.epoch), self.steps_done(position)
        firsts = position.consumed + self.world_size * np.arange(steps + 1)
        is_real, batches = firsts[:-1] + self.rank < count, (firsts[:-1] + self.rank) % count
        sizes = self.bounds[batches + 1] - self.bounds[batches]
        edges, pads = offsets_of(sizes).tolist(), (sizes * ~is_real).tolist()
        totals = np.diff(self.bounds[np.minimum(firsts, count)]).tolist()
        planned = [
            Step(edges[i], edges[i + 1], done + i, pads[i], 0, totals[i], after)
            for i, after in enumerate(self._afters(position, steps))
        ]
        records, epochs = self.order.draws(position.epoch, ranges(self.bounds[batches], sizes))
        return Chunk(records, epochs, np.repeat(is_real, sizes), planned)

    def _places_around(self, position: Position) -> tuple[int, int]:
        place = position.epoch * self.order.size + int(self.bounds[min(position.consumed, self.size(0))])
        return place, place


class BlockPlanner(PlainPlanner):
    """Gives each rank consecutive records of a step, and every rank as many, with any filler last.

    That is what Accelerate needs in order to gather the ranks' results, and to drop the filler's.
    """

    has_distant_filler = False

    def chunk(self, position: Position, steps: int) -> Chunk:
        firsts = position.consumed + self._stride * np.arange(steps)
        totals = np.minimum(self.order.size - firsts, self._stride)
        sizes = -(-totals // self.world_size)
        places, edges = ranges(firsts + self.rank * sizes, sizes), offsets_of(sizes).tolist()
        pads, done = ((self.rank + 1) * sizes - totals).clip(0, sizes).tolist(), self.steps_done(position)
        planned = [
            Step(edges[i], edges[i + 1], done + i, pads[i], 0, int(totals[i]), after)
            for i, after in enumerate(self._afters(position, steps))
        ]
        return Chunk(*self._draws(position.epoch, places), places < self.order.size, planned)
