"""The planner of `TokenBudget` and `Packed`, which deals out batches and rows that are already formed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from loader.plans.packing import UnitList, Units, joined
from loader.plans.planner import Chunk, Planner, Position, Step
from workers.columns.column import Flags, Numbers, offsets_of
from workers.orders.shuffle import grouped
from workers.schema.packed import Segments

_WIDEST_GAP = 64  # between units that are taken together, as those of ranks that share a lane are


@dataclass(frozen=True, eq=False)
class UnitPlanner(Planner):
    """Where its units are whole batches, its `batch_size` is 1."""

    units: Units

    def size(self, epoch: int) -> int:
        return self.units.count(epoch)

    @property
    def seconds(self) -> float:
        return self.units.seconds

    @property
    def usual_reads(self) -> int:
        return max(math.ceil(self.batch_size * self.units.usual_records), 1)

    def chunk(self, position: Position, steps: int) -> Chunk:
        first, count = position.consumed - position.carry, steps * self._stride
        places, own = first + np.arange(count), np.arange(self.rank, count, self.world_size)
        if self.lanes > 1:
            formed, rows, tokens = self._formed_in_lanes(position.epoch, places, own)
        else:
            formed = joined(
                [self.units.take(*each) for each in self._unit_ranges(position.epoch, first, count)]
            )
            formed, rows, tokens = formed.taken(own), self.units.rows_in(formed), formed.items
        is_real = places < self.size(position.epoch)
        bounds, mask = offsets_of(formed.counts), np.repeat(is_real[own], formed.counts)
        is_read = self._is_read(formed, mask)
        reads, edges = np.cumsum(is_read) - 1, bounds[:: self.batch_size]
        sums = [(rows * ~is_real)[own], (rows * (places < 0))[own], rows * is_real, tokens * is_real]
        pads, carried, counts, totals = (each.reshape(steps, -1).sum(axis=1).tolist() for each in sums)
        starts, stops = reads[edges[:-1]].tolist(), (reads[edges[1:] - 1] + 1).tolist()
        done = self.steps_done(position)
        planned = [
            Step(starts[i], stops[i], done + i, pads[i], carried[i], counts[i], after, totals[i])
            for i, after in enumerate(self._afters(position, steps))
        ]
        records = formed.records[is_read]
        lengths = self.units.lengths.of(records)
        segments = Segments(bounds, reads, formed.starts, formed.sizes)
        return Chunk(records, formed.epochs[is_read], mask[is_read], planned, lengths, segments)

    def _formed_in_lanes(
        self, epoch: int, places: Numbers, own: Numbers
    ) -> tuple[UnitList, Numbers, Numbers]:
        """The units at this rank's places, and the rows and items at all of them."""
        self.units.keep_for(self.lanes, len(self._lanes(epoch).read_by(0, self.world_size)))
        epochs, within = np.full(len(places), epoch), places.copy()
        while len(carried := np.flatnonzero(within < 0)):
            epochs[carried] -= 1
            within[carried] += self.size(int(epochs[carried[0]]))
        is_own, sums = np.zeros(len(places), bool), np.empty((2, len(places)), np.int64)
        is_own[own], parts, numbers, taken = True, list[UnitList](), np.empty(len(places), np.int64), 0
        for each, rows in grouped(epochs):
            units = self._lanes(each).in_sequence(within[rows])
            sums[:, rows] = self.units.sums(each, units)
            distinct, which = np.unique(units[is_own[rows]], return_inverse=True)
            numbers[rows[is_own[rows]]], taken = taken + which, taken + len(distinct)
            runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > _WIDEST_GAP) + 1)
            parts += [
                self.units.take(each, int(run[0]), int(run[-1]) + 1).taken(run - run[0])
                for run in runs
                if len(run)
            ]
        return joined(parts).taken(numbers[own]), sums[0], sums[1]

    def _places_of(self, epoch: int, start: int, stop: int) -> tuple[int, int]:
        return self.units.places_of(epoch, start, stop)

    def _is_read(self, formed: UnitList, mask: Flags) -> Flags:
        """False for a segment that goes on with the record before it, which is read once for both."""
        goes_on = formed.starts > 0
        for array in (formed.records, formed.epochs, mask):
            goes_on[1:] &= array[1:] == array[:-1]
        goes_on[0] = False
        return ~goes_on

    @property
    def _is_even(self) -> bool:
        return self.order.repeats

    def _unit_ranges(self, epoch: int, first: int, count: int) -> Iterator[tuple[int, int, int]]:
        """Each with its epoch. `first` is below 0 among carried units, and filler cycles from the start."""
        own, first = self._locate(epoch, first)
        while count:
            taken = min(count, self.size(own) - first)
            yield own, first, first + taken
            own, first, count = min(own + 1, epoch), 0, count - taken

    def _locate(self, epoch: int, unit: int) -> tuple[int, int]:
        """The epoch that a unit belongs to, and its number there."""
        while unit < 0:
            epoch, unit = epoch - 1, unit + self.size(epoch - 1)
        return epoch, unit

    def _places_around(self, position: Position) -> tuple[int, int]:
        epoch, unit = self._locate(position.epoch, position.consumed - position.carry)
        start, stop = self.units.places_around(epoch, min(unit, self.size(epoch) - 1))
        return epoch * self.order.size + start, epoch * self.order.size + stop
