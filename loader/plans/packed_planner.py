"""The planners of `TokenBudget` and `Packed`, which deal out batches and rows that are already formed."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from loader.plans.packing import UnitList, Units, joined
from loader.plans.planner import Chunk, Planner, Position, Segments, Step
from workers.columns.column import Flags, Numbers, offsets_of


@dataclass(frozen=True, eq=False)
class UnitPlanner(Planner):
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
        formed = joined([self.units.take(*each) for each in self._stretches(position.epoch, first, count)])
        places, own = first + np.arange(count), np.arange(self.rank, count, self.world_size)
        is_real, rows = places < self.size(position.epoch), self._rows_in(formed)
        tokens = np.diff(offsets_of(formed.sizes)[offsets_of(formed.counts)])

        formed = formed.taken(own)
        bounds, mask = offsets_of(formed.counts), np.repeat(is_real[own], formed.counts)
        is_read = self._is_read(formed, mask)
        reads, edges = np.cumsum(is_read) - 1, bounds[:: self.batch_size]
        sums = [(rows * ~is_real)[own], (rows * (places < 0))[own], rows * is_real, tokens * is_real]
        pads, carried, counts, totals = (each.reshape(steps, -1).sum(axis=1).tolist() for each in sums)
        starts, stops, done = (
            reads[edges[:-1]].tolist(),
            (reads[edges[1:] - 1] + 1).tolist(),
            self.steps_done(position),
        )
        records = formed.records[is_read]
        return Chunk(
            records,
            formed.epochs[is_read],
            mask[is_read],
            [
                Step(starts[i], stops[i], done + i, pads[i], carried[i], counts[i], after, totals[i])
                for i, after in enumerate(self._afters(position, steps))
            ],
            self.units.lengths.of(records),
            Segments(bounds, reads, formed.starts, formed.sizes),
        )

    @abstractmethod
    def _rows_in(self, formed: UnitList) -> Numbers:
        """How many of a batch's rows each unit makes."""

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

    def _stretches(self, epoch: int, first: int, count: int) -> Iterator[tuple[int, int, int]]:
        """Each with its epoch. `first` is below 0 among carried units, and filler cycles from the start."""
        own, first = self._home(epoch, first)
        while count:
            taken = min(count, self.size(own) - first)
            yield own, first, first + taken
            own, first, count = min(own + 1, epoch), 0, count - taken

    def _home(self, epoch: int, unit: int) -> tuple[int, int]:
        while unit < 0:
            epoch, unit = epoch - 1, unit + self.size(epoch - 1)
        return epoch, unit

    def _places_around(self, position: Position) -> tuple[int, int]:
        epoch, unit = self._home(position.epoch, position.consumed - position.carry)
        start, stop = self.units.places_around(epoch, min(unit, self.size(epoch) - 1))
        return epoch * self.order.size + start, epoch * self.order.size + stop


class BudgetPlanner(UnitPlanner):
    """Its units are batches, so its `batch_size` is 1."""

    def _rows_in(self, formed: UnitList) -> Numbers:
        return formed.counts


class PackingPlanner(UnitPlanner):
    def _rows_in(self, formed: UnitList) -> Numbers:
        return np.ones_like(formed.counts)
