"""The order of a counted mix whose sources have names: one endless sequence, cut into epochs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workers.columns.column import Numbers
from workers.common.errors import StateError
from workers.orders.lanes import Lanes
from workers.orders.passes import Passes
from workers.orders.schedule import Schedule
from workers.protocol.messages import NO_SPANS

DROPPED = "Those rows came from a source that the mix no longer has. Load a state from before it was dropped."


class Member(NamedTuple):
    """Its records are numbered from `first`, and its spans from `first_stored`."""

    passes: Passes
    first: int
    first_stored: int


class NamedMixOrder:
    repeats = False

    def __init__(
        self, schedule: Schedule, members: Sequence[Member], size: int, shuffle: bool, seed: int
    ) -> None:
        self.schedule, self.members = schedule, members
        self.size, self.shuffle, self.seed = size, shuffle, seed if shuffle else 0
        self._lanes = Lanes(schedule.lanes, size)

    def draws(self, epoch: int, positions: Numbers) -> tuple[Numbers, Numbers]:
        records, epochs = np.empty((2, len(positions)), np.int64)
        for source, lane, own, numbers in self.schedule.dealt(self._rows(epoch, positions)):
            if source < 0:
                raise StateError(DROPPED)
            records[own], epochs[own] = self.members[source].passes.draws(lane, numbers)
            records[own] += self.members[source].first
        return records, epochs

    def spans(self, epoch: int, start: int, stop: int) -> Numbers:
        return np.concatenate([NO_SPANS, *self._spans(epoch, start, stop)])

    def _rows(self, epoch: int, positions: Numbers) -> Numbers:
        """The global rows, from positions in the sequence that the planner cuts into lanes."""
        lanes = self._lanes.lanes_of(positions)
        places: Numbers = (positions - self._lanes.starts(lanes)) * self._lanes.number + lanes
        return epoch * self.size + places

    def _spans(self, epoch: int, start: int, stop: int) -> Iterator[Numbers]:
        while start < stop:
            end = min(stop, int(self._lanes.starts(self._lanes.lanes_of(np.array([start])) + 1)[0]))
            turn, lane = divmod(int(self._rows(epoch, np.array([start]))[0]), self._lanes.number)
            firsts, ends = (self.schedule.counts(lane, each) for each in (turn, turn + end - start))
            for member, first, last in zip(self.members, firsts, ends, strict=True):
                if first < last:
                    yield from (member.first_stored + each for each in member.passes.spans(lane, first, last))
            start = end
