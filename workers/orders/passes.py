"""The endless order of a counted source in a named mix or a stream. It never changes between releases.

Each lane goes through its part of one epoch's order after another. Each such epoch is a pass.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workers.columns.column import Flags, Numbers
from workers.common.errors import ConfigError
from workers.orders.lanes import Lanes
from workers.orders.shuffle import Ordering, grouped

MOST_EMPTY_PASSES = 16

_LEAST_SCANNED, _MOST_SCANNED = 1024, 1 << 20


class Omission(NamedTuple):
    """From the row `first` of a lane and source on, the records that `is_omitted` are passed over."""

    first: int
    is_omitted: Callable[[Numbers], Flags]


class Passes:
    """`omissions` gives a lane's, in order."""

    def __init__(self, order: Ordering, lanes: int, omissions: Callable[[int], Sequence[Omission]]) -> None:
        self._order, self._lanes, self._omissions = order, Lanes(lanes, order.size), omissions
        self._gaps: dict[int, list[_Gaps]] = {}

    def size(self, lane: int) -> int:
        """Its records in a pass. With more lanes than records, each takes one."""
        return max(self._range(lane)[1], 1)

    def draws(self, lane: int, rows: Numbers) -> tuple[Numbers, Numbers]:
        """Each row's record, and the epoch that its random draws are keyed by."""
        return self._draws(lane, self._with_omitted(lane, rows))

    def done(self, lane: int, rows: int) -> float:
        """The passes that so many rows make."""
        return (int(self._with_omitted(lane, np.array([rows - 1]))[0]) + 1) / self.size(lane) if rows else 0.0

    def spans(self, lane: int, start: int, stop: int) -> Iterator[Numbers]:
        """As `Ordering.spans`, for up to a pass of its rows."""
        first, size = self._range(lane)
        if size == 0:
            yield self._order.spans(0, 0, self._order.size)
            return
        start, stop = self._with_omitted(lane, np.array([start, stop])).tolist()
        for number in range(start // size, -(-min(stop, start + size) // size)):
            own = max(start - number * size, 0), min(stop - number * size, size)
            yield self._order.spans(number, first + own[0], first + own[1])

    def _range(self, lane: int) -> tuple[int, int]:
        first, end = self._lanes.starts(np.array([lane, lane + 1])).tolist()
        return (first, end - first) if self._order.size >= self._lanes.number else (0, 0)

    def _draws(self, lane: int, rows: Numbers) -> tuple[Numbers, Numbers]:
        first, size = self._range(lane)
        passes, within = (
            np.divmod(rows, size) if size else np.divmod(rows * self._lanes.number + lane, self._order.size)
        )
        records, epochs = np.empty((2, len(rows)), np.int64)
        for number, own in grouped(passes):
            records[own], epochs[own] = self._order.draws(number, first + within[own])
        return records, epochs

    def _with_omitted(self, lane: int, rows: Numbers, depth: int | None = None) -> Numbers:
        """The numbers that the rows would have without the first `depth` omissions."""
        if lane not in self._gaps:
            self._gaps[lane] = list(map(_Gaps, self._omissions(lane)))
        for number, gaps in reversed(list(enumerate(self._gaps[lane][:depth]))):
            while gaps.kept <= rows.max(initial=0):
                count = min(max(gaps.scanned - gaps.omission.first, _LEAST_SCANNED), _MOST_SCANNED)
                earlier = self._with_omitted(lane, gaps.scanned + np.arange(count), number)
                if gaps.add(self._draws(lane, earlier)[0]) > MOST_EMPTY_PASSES * self.size(lane):
                    raise ConfigError(
                        f"Lane {lane} has no records left of a source whose files are excluded. Exclude "
                        "fewer, or drop the source."
                    )
            rows = rows + np.searchsorted(gaps.before, rows, side="right")
        return rows


class _Gaps:
    """`before` has, for each row that is omitted so far, the number of the kept row that follows it."""

    def __init__(self, omission: Omission) -> None:
        self.omission = omission
        self.scanned = omission.first
        self.before = np.zeros(0, np.int64)

    @property
    def kept(self) -> int:
        return self.scanned - len(self.before)

    def add(self, records: Numbers) -> int:
        """Of the next rows. Gives how many have been omitted since the last that was kept."""
        omitted = np.flatnonzero(self.omission.is_omitted(records))
        self.before = np.append(self.before, self.kept + omitted - np.arange(len(omitted)))
        self.scanned += len(records)
        return len(self.before) - int(np.searchsorted(self.before, self.kept))
