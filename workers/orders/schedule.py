"""Which source each row of a named mix comes from, and how many rows that source has given before it.

Row p is turn p // L of lane p % L. It has a point on a circle, which the weights divide among the sources.
The points of one turn are evenly spaced, and each turn is rotated by about the golden ratio. So any run of
rows is within a few rows of the weights, and each lane's counts have a closed form.

None of this changes between releases.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from workers.columns.column import Numbers
from workers.columns.random import hashed
from workers.orders.shuffle import grouped

_CIRCLE, _GOLDEN = 1 << 64, 0x9E3779B97F4A7C15
_WIDEST_GAP = 4096  # in turns, that it is quicker to count through than to work out


class Phase(NamedTuple):
    """The weights by source from the global row `first` on."""

    first: int
    weights: Mapping[str, float]

    @property
    def shares(self) -> dict[str, Fraction]:
        """Those above 0, by name. The weights are taken as written, so that 0.7 and 0.3 equal 7 and 3."""
        exact = {name: Fraction(repr(float(each))) for name, each in sorted(self.weights.items()) if each}
        return {name: each / sum(exact.values()) for name, each in exact.items()}


def phase_at(phases: Sequence[Phase], row: int) -> Phase:
    return next(phase for phase in reversed(phases) if phase.first <= row)


class _Arcs(NamedTuple):
    sources: list[int]
    edges: list[int]


class Schedule:
    """Sources go by their places in `names`. One that the phases have and that lacks is -1."""

    def __init__(self, phases: Sequence[Phase], names: Sequence[str], lanes: int, seed: int) -> None:
        self.lanes = lanes
        self._firsts = [phase.first for phase in phases]
        self._numbers = range(len(names))
        self._arcs = [
            _Arcs(
                [names.index(name) if name in names else -1 for name in phase.shares],
                [0, *(int(edge * _CIRCLE) for edge in itertools.accumulate(phase.shares.values()))],
            )
            for phase in phases
        ]
        whole = lanes * _GOLDEN // _CIRCLE
        self._rotation = (whole * _CIRCLE + _GOLDEN) // lanes
        self._spacing = next(each for each in itertools.count(whole) if math.gcd(each, lanes) == 1)
        self._origin = int(hashed(f"schedule {seed}")[0])
        self._latest: dict[int, tuple[int, list[int]]] = {}  # by lane: a turn, and the counts before it

    def turns_before(self, row: int, lane: int) -> int:
        return -((lane - row) // self.lanes)

    def counts(self, lane: int, turn: int) -> list[int]:
        """Each source's rows in the lane before that turn."""
        counts = [0] * (len(self._numbers) + 1)
        for arcs, start, stop in self._phases_in(lane, 0, turn):
            below = [self._below(edge, lane, start, stop) for edge in arcs.edges]
            for source, (fewer, more) in zip(arcs.sources, itertools.pairwise(below), strict=True):
                counts[source] += more - fewer
        return counts[:-1]

    def dealt(self, rows: Numbers) -> Iterator[tuple[int, int, Numbers, Numbers]]:
        """For each source and lane: which of the rows are its, and their numbers among all of its own."""
        for lane, own in grouped(rows % self.lanes):
            turns = rows[own] // self.lanes
            order = np.argsort(turns, kind="stable")
            for run in np.split(order, np.flatnonzero(np.diff(turns[order]) > _WIDEST_GAP) + 1):
                sources, numbers = self._run(lane, turns[run])
                for source, some in grouped(sources):
                    yield source, lane, own[run[some]], numbers[some]

    def _run(self, lane: int, turns: Numbers) -> tuple[Numbers, Numbers]:
        start, counts = self._latest.get(lane, (-math.inf, []))
        if not 0 <= turns[0] - start <= _WIDEST_GAP:
            start, counts = int(turns[0]), self.counts(lane, int(turns[0]))
        start, stop = int(start), int(turns[-1]) + 1
        sources = np.concatenate([self._sources(lane, *each) for each in self._phases_in(lane, start, stop)])
        numbers, counts = np.zeros_like(sources), list(counts)
        for source, own in grouped(sources):
            if source >= 0:
                numbers[own] = counts[source] + np.arange(len(own))
                counts[source] += len(own)
        self._latest[lane] = stop, counts
        return sources[turns - start], numbers[turns - start]

    def _phases_in(self, lane: int, start: int, stop: int) -> Iterator[tuple[_Arcs, int, int]]:
        edges = [min(max(self.turns_before(first, lane), start), stop) for first in self._firsts]
        for arcs, (first, end) in zip(self._arcs, itertools.pairwise([*edges, stop]), strict=True):
            if first < end:
                yield arcs, first, end

    def _point(self, lane: int, turn: int) -> int:
        within = lane * self._spacing % self.lanes * _CIRCLE // self.lanes
        return (self._origin + within + turn * self._rotation) % _CIRCLE

    def _sources(self, lane: int, arcs: _Arcs, start: int, stop: int) -> Numbers:
        points = np.arange(stop - start, dtype=np.uint64) * np.uint64(self._rotation)
        points += np.uint64(self._point(lane, start))
        places = np.searchsorted(np.array(arcs.edges[1:-1], np.uint64), points, side="right")
        return np.array(arcs.sources, np.int64)[places]

    def _below(self, edge: int, lane: int, start: int, stop: int) -> int:
        """How many of these turns have their points below the edge."""
        count, point = stop - start, self._point(lane, start)
        if edge in (0, _CIRCLE):
            return count * (edge > 0)
        laps, shifted = (_floor_sum(count, self._rotation, at) for at in (point, point + _CIRCLE - edge))
        return count + laps - shifted


def _floor_sum(count: int, step: int, start: int) -> int:
    """Of (start + i * step) // _CIRCLE for i below `count`, by Euclid's algorithm."""
    total, divisor = 0, _CIRCLE
    while count:
        total += count * (count - 1) // 2 * (step // divisor) + count * (start // divisor)
        step, start = step % divisor, start % divisor
        count, start = divmod(step * count + start, divisor)
        divisor, step = step, divisor
    return total
