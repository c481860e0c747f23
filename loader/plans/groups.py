"""The planner of `GroupBy`, whose steps each have the records of one group.

The order is gone through, and a group makes a step whenever it has enough records for one. What is left of
each group makes a step with filler, or is discarded. With steps of two:

    order   a0 b1 b2 a3 b4 c5 a6 a7
    steps   b1 b2 | a0 a3 | b4 - | c5 - | a6 a7

That depends on the size of a step, so the position lists each size that the epoch has had. At a new size,
the records that are left are gone through in the same way. `consumed` counts no filler.
"""

import dataclasses
import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from loader.plans.planner import Chunk, Planner, Position, Sorting, Step
from workers.columns.column import Array, Numbers, offsets_of, ranges
from workers.orders.shuffle import Order

_SCHEDULES_KEPT = 4


class _Schedule(NamedTuple):
    """Step i has `counts[i]` of the `places` from `starts[i]`. `consumed` is before each, then after all."""

    places: Numbers
    starts: Numbers
    counts: Numbers
    consumed: Numbers

    def done(self, consumed: int) -> int:
        return int(np.searchsorted(self.consumed, consumed))


@dataclass(frozen=True, eq=False)
class GroupPlanner(Planner):
    has_sortings = True

    groups: Array  # by record
    _schedules: "LRUCache[tuple[int, Sorting], _Schedule]" = dataclasses.field(
        default_factory=lambda: LRUCache(_SCHEDULES_KEPT)
    )
    _lock: "threading.RLock" = dataclasses.field(default_factory=threading.RLock)

    @property
    def has_distant_filler(self) -> bool:
        return False

    def chunk(self, position: Position, steps: int) -> Chunk:
        sorting, rows, first = self._sorting(position), self.batch_size, self.steps_done(position)
        schedule = self._schedule(position.epoch, sorting)
        numbers = schedule.done(position.consumed) + np.arange(steps)
        counts, own = schedule.counts[numbers, None], np.arange(self.rank, self._stride, self.world_size)
        places, mask = schedule.places[schedule.starts[numbers, None] + own % counts], own < counts
        planned = []
        for i, number in enumerate(numbers.tolist()):
            consumed, is_last = int(schedule.consumed[number + 1]), number + 1 == len(schedule.counts)
            after, pad = Position(position.epoch, 0, consumed, is_last, sorting), rows - int(mask[i].sum())
            planned.append(Step(i * rows, (i + 1) * rows, first + i, pad, 0, int(counts[i, 0]), after))
        return Chunk(*self.order.draws(position.epoch, places.reshape(-1)), mask.reshape(-1), planned)

    def steps_done(self, position: Position) -> int:
        sorting = self._sorting(position)
        before = -(-sorting.cuts[-1][0] // self._stride)
        return before + self._schedule(position.epoch, sorting).done(position.consumed)

    def steps_left(self, position: Position) -> int:
        if position.ended:
            return 0
        schedule = self._schedule(position.epoch, self._sorting(position))
        return len(schedule.counts) - schedule.done(position.consumed)

    def total_steps(self, epochs: int) -> int:
        if isinstance(self.order, Order):  # whose epochs all have the same records
            return epochs * self.steps_left(Position(0))
        return sum(self.steps_left(Position(epoch)) for epoch in range(epochs))

    def holds(self, position: Position) -> bool:
        sorting = position.sorting
        if sorting is None or position.carry or sorting[:2] != self._sorting(Position(position.epoch))[:2]:
            return False
        offsets = [offset for offset, _ in sorting.cuts]
        is_in_order = offsets[0] == 0 and offsets == sorted(set(offsets))
        return is_in_order and position.consumed in self._schedule(position.epoch, sorting).consumed

    def _sorting(self, position: Position) -> Sorting:
        """With a cut at the position, if the size of a step changes there."""
        sorting = position.sorting or Sorting(position.epoch * self.order.size, self.order.size, ())
        if sorting.cuts and sorting.cuts[-1][1] == self._stride:
            return sorting
        return sorting._replace(cuts=(*sorting.cuts, (position.consumed, self._stride)))

    def _schedule(self, epoch: int, sorting: Sorting) -> _Schedule:
        with self._lock:
            if (epoch, sorting) not in self._schedules:
                self._schedules[epoch, sorting] = self._scheduled(epoch, sorting)
            return self._schedules[epoch, sorting]

    def _scheduled(self, epoch: int, sorting: Sorting) -> _Schedule:
        (*earlier, (offset, stride)), places = sorting.cuts, np.arange(self.order.size)
        if earlier:
            before = self._schedule(epoch, sorting._replace(cuts=tuple(earlier)))
            done = before.done(offset)
            places = np.sort(np.delete(before.places, ranges(before.starts[:done], before.counts[:done])))
        groups = self.groups[self.order.draws(epoch, places)[0]] if len(places) else places
        places, sizes = places[np.argsort(groups, kind="stable")], np.bincount(groups)
        firsts, steps = offsets_of(sizes), (sizes + (stride - 1) * (self.last_batch == "pad")) // stride
        starts = np.repeat(firsts[:-1], steps) + stride * ranges(0 * steps, steps)
        counts = np.minimum(np.repeat(firsts[1:], steps) - starts, stride)
        order = np.argsort(places[starts + counts - 1])
        return _Schedule(places, starts[order], counts[order], offset + offsets_of(counts[order]))
