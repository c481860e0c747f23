"""Lanes: an epoch's sequence is cut into equal parts, and its places take from each in turn.

Rank r of W takes every W-th place, so it reads only the lanes that equal r modulo gcd(lanes, W). With 10 in
the sequence and 3 lanes:

    lanes    0 1 2 3 | 4 5 6 | 7 8 9
    places   0 4 7 1 5 8 2 6 9 3

None of this changes between releases.
"""

import math
from typing import NamedTuple

import numpy as np

from workers.columns.column import Numbers

MOST_LANES = 1 << 20


class Lanes(NamedTuple):
    """Of a sequence of `size` records, packed rows or batches."""

    number: int
    size: int

    @property
    def longest(self) -> int:
        return -(-self.size // self.number)

    def starts(self, lanes: Numbers) -> Numbers:
        shortest, longer = divmod(self.size, self.number)
        return lanes * shortest + np.minimum(lanes, longer)

    def lanes_of(self, positions: Numbers) -> Numbers:
        """For positions in the sequence."""
        shortest, longer = divmod(self.size, self.number)
        return np.maximum(
            positions // (shortest + 1), (positions - longer) // max(shortest, 1) * (shortest > 0)
        )

    def in_sequence(self, places: Numbers) -> Numbers:
        """Places past the end are filler. With one lane that cycles from the start. With more, each lane goes
        back from its own end, whose shards are at hand."""
        if self.number == 1 or self.size < self.number:
            return places % self.size
        turns, lanes = np.divmod(places, self.number)
        starts, stops = self.starts(lanes), self.starts(lanes + 1)
        counts = stops - starts
        return np.where(turns < counts, starts + turns, stops - 1 - turns % counts)

    def ranges(self, start: int, stop: int, own: range) -> list[tuple[int, int]]:
        """The parts of the sequence that these lanes have at the places from `start` to `stop`."""
        lanes = np.array(own, np.int64)
        firsts, ends = (
            self.starts(lanes) - (lanes - min(each, self.size)) // self.number for each in (start, stop)
        )
        return [
            (first, end) for first, end in zip(firsts.tolist(), ends.tolist(), strict=True) if first < end
        ]

    def read_by(self, place: int, world_size: int) -> range:
        """The lanes of the rank that has this place."""
        step = math.gcd(self.number, world_size)
        return range(place % step, self.number, step)


def are_local(lanes: int, world_size: int) -> bool:
    """Whether each rank has lanes of its own, or a share of one lane."""
    return lanes > 1 and math.gcd(lanes, world_size) in (lanes, world_size)
