"""The planner of `Buckets`: the plain one, with windows of its sequence sorted by length.

The records of some steps are sorted, cut into steps, and those steps are shuffled. That depends on the size
of a step, so the position says how the window under way was cut. At another size what is left of it is
sorted again. Carried records and an epoch's remainder stay as they are, so what is left out is a fair sample.
With lanes, each is sorted on its own and keeps its places.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from loader.plans.lengths import Lengths
from loader.plans.planner import Chunk, PlainPlanner, Position, Sorting
from workers.columns.column import Array, Numbers
from workers.orders.shuffle import dealt, evened

# So that a state stays small. After that many resizes within one window, it ends as it was last cut.
MOST_CUTS = 8


@dataclass(frozen=True, eq=False)
class BucketPlanner(PlainPlanner):
    has_sortings = True

    lengths: Lengths
    window_steps: int
    _latest: dict[Sorting, Numbers] = dataclasses.field(default_factory=dict)

    def chunk(self, position: Position, steps: int) -> Chunk:
        places, sortings = self._places(position, steps)
        records, epochs = self._draws(position.epoch, places)
        lengths, mask = self.lengths.of(records), places < self.order.size
        widths = self.lengths.rule.widths(lengths.reshape(steps, -1).max(axis=1)).tolist()
        tokens = (lengths * mask).reshape(steps, -1).sum(axis=1).tolist()
        own = slice(self.rank, None, self.world_size)
        planned = []
        for i, step in enumerate(self._steps(position, steps, places[own])):
            after = step.after._replace(sorting=sortings[i])
            planned.append(step._replace(after=after, global_tokens=tokens[i], width=widths[i]))
        return Chunk(records[own].copy(), epochs[own], mask[own].copy(), planned, lengths[own])

    def holds(self, position: Position) -> bool:
        size = self.order.size
        opening = position.epoch * size - position.carry
        begun = [(position.sorting, opening + position.consumed), (position.carried_sorting, opening)]
        for sorting, place in begun:
            if sorting:
                to_epoch_end = size - sorting.start % max(size, 1)
                if (
                    not 0 < place - sorting.start < sorting.size <= to_epoch_end
                    or len(sorting.cuts) > MOST_CUTS
                ):
                    return False
        return super().holds(position)

    def _places(self, position: Position, steps: int) -> tuple[Numbers, list[Sorting | None]]:
        """For all ranks; and the sorting that is under way after each step."""
        stride, origin, sorting = self._stride, position.epoch * self.order.size, position.sorting
        first = position.consumed - position.carry
        places, sortings = first + np.arange(steps * stride, dtype=np.int64), list[Sorting | None]()
        while (done := len(sortings) * stride) < len(places):
            place = first + done
            sorting = self._continued(sorting, origin + place) if sorting else self._begun(origin, place)
            if sorting is None:
                sortings.append(None)
                continue
            left = self._arranged(sorting)[origin + place - sorting.start :]
            taken = left[: len(places) - done]
            places[done : done + len(taken)] = sorting.start - origin + taken
            step_ends = range(stride, len(taken) + stride, stride)
            sortings += [sorting if end < len(left) else None for end in step_ends]
            sorting = None
        return places, sortings

    def _begun(self, origin: int, place: int) -> Sorting | None:
        steps = (self.order.size - place) // self._stride
        if place < 0 or steps == 0:
            return None
        return Sorting(origin + place, evened(steps, self.window_steps) * self._stride, ((0, self._stride),))

    def _continued(self, sorting: Sorting, place: int) -> Sorting:
        if sorting.cuts[-1][1] == self._stride or len(sorting.cuts) == MOST_CUTS:
            return sorting
        return sorting._replace(cuts=(*sorting.cuts, (place - sorting.start, self._stride)))

    def _arranged(self, sorting: Sorting) -> Numbers:
        """Its places, from 0, in the order of delivery."""
        if (found := self._latest.get(sorting)) is None:
            (epoch, first), found = divmod(sorting.start, self.order.size), np.arange(sorting.size)
            widths = self.lengths.widths[self._draws(epoch, first + found)[0]]
            for offset, stride in sorting.cuts:
                found[offset:].sort()
                key, count = f"buckets {sorting.start} {offset}", (sorting.size - offset) // stride * stride
                if self.lanes > 1:
                    self._arrange_lanes(
                        found, offset, widths, dealt(self.order, np.arange(count // stride), key), stride
                    )
                    continue
                whole = found[offset:][:count]
                steps = whole[np.argsort(widths[whole], kind="stable")].reshape(-1, stride)
                whole[:] = steps[dealt(self.order, steps.min(axis=1), key)].reshape(-1)
            self._latest.clear()
            self._latest[sorting] = found
        return found

    def _arrange_lanes(self, found: Numbers, offset: int, widths: Array, turns: Numbers, stride: int) -> None:
        """In place, from `offset`. Step i gets each lane's share of the `turns[i]`-th shortest records."""
        left, lanes = found[offset:], np.arange(offset, len(found)) % self.lanes
        left[np.argsort(lanes, kind="stable")] = left[np.argsort(left % self.lanes, kind="stable")]
        whole, lanes = left[: len(turns) * stride], lanes[: len(turns) * stride]
        whole[np.lexsort((np.repeat(turns, stride), lanes))] = whole[np.lexsort((widths[whole], lanes))]

    def _units_around(self, position: Position) -> tuple[int, int]:
        start, stop = self._places_around(position)
        return start - position.epoch * self.order.size, stop - position.epoch * self.order.size

    def _places_around(self, position: Position) -> tuple[int, int]:
        sorting = position.sorting
        return (sorting.start, sorting.start + sorting.size) if sorting else super()._places_around(position)
