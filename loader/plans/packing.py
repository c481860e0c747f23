"""Packed rows and budget batches, formed from an epoch's order with no regard to the number of trainers.

Only a count is kept for each window of the order, and its units are formed again when their turn comes. Saved
positions count these units, so how they are formed never changes.
"""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from loader.plans.lengths import Lengths
from workers.columns.column import Numbers, located, offsets_of, ranges
from workers.native import kernels
from workers.orders.shuffle import Ordering, dealt, evened, grouped

_EPOCHS_KEPT = 4

# Gives an epoch's running totals from an earlier run, or else calls the function for them.
Remember: TypeAlias = Callable[[int, Callable[[], Numbers]], Numbers]


class UnitList(NamedTuple):
    """Consecutive units.

    Each has `counts` of the segments, which are `sizes` items of a record from `starts`.
    """

    counts: Numbers
    records: Numbers
    epochs: Numbers
    starts: Numbers
    sizes: Numbers

    @property
    def items(self) -> Numbers:
        """In each unit."""
        return np.diff(offsets_of(self.sizes)[offsets_of(self.counts)])

    def taken(self, units: Numbers) -> "UnitList":
        segments = ranges(offsets_of(self.counts)[units], self.counts[units])
        return UnitList(self.counts[units], *(array[segments] for array in self[1:]))


def joined(parts: Sequence[UnitList]) -> UnitList:
    return parts[0] if len(parts) == 1 else UnitList(*map(np.concatenate, zip(*parts, strict=True)))


class Units(ABC):
    """Each holds at most `capacity` items. For any number of threads."""

    def __init__(self, order: Ordering, lengths: Lengths, window: int, capacity: int) -> None:
        self.order = order
        self.lengths = lengths
        self.seconds = 0.0  # spent counting
        self.remember: Remember = lambda epoch, count_up: count_up()
        self._capacity = capacity
        self._windows = -(-order.size // window)
        self._span = evened(order.size, window)  # since a short window fits badly
        self._counts: dict[int, int] = {}
        self._running = functools.lru_cache(_EPOCHS_KEPT)(
            lambda epoch: self.remember(epoch, functools.partial(self._count_up, epoch))
        )

    def count(self, epoch: int) -> int:
        epoch = self._first_like(epoch)
        if epoch not in self._counts:
            self._counts[epoch] = self._units_from(int(self._running(epoch)[-1]))
        return self._counts[epoch]

    def places_around(self, epoch: int, unit: int) -> tuple[int, int]:
        """The part of the order that a unit's window covers."""
        window = min(self._windows_of(epoch, unit, unit + 1).start, self._windows - 1)
        return self._bounds(window)

    def rows_in(self, formed: UnitList) -> Numbers:
        """How many of a batch's rows each unit makes."""
        return np.ones_like(formed.counts)

    @abstractmethod
    def keep_for(self, lanes: int, own: int) -> None:
        """Remember enough windows to sum so many lanes side by side, and to take from `own` of them."""

    def places_of(self, epoch: int, start: int, stop: int) -> tuple[int, int]:
        """The part of the order that some units' windows cover."""
        return self.places_around(epoch, start)[0], self.places_around(epoch, stop - 1)[1]

    @abstractmethod
    def take(self, epoch: int, start: int, stop: int) -> UnitList: ...

    @abstractmethod
    def sums(self, epoch: int, units: Numbers) -> tuple[Numbers, Numbers]:
        """Each one's rows and items, which cost less to keep than its records."""

    @property
    @abstractmethod
    def usual_records(self) -> float:
        """In a unit."""

    @abstractmethod
    def _amount(self, records: Numbers) -> int:
        """What a window's records add to the running total."""

    @abstractmethod
    def _windows_of(self, epoch: int, start: int, stop: int) -> range: ...

    def _units_from(self, total: int) -> int:
        return total

    def _first_like(self, epoch: int) -> int:
        """Epochs with the same order are counted once."""
        return 0 if self.order.repeats else epoch

    def _totals(self, epoch: int) -> Numbers:
        return self._running(self._first_like(epoch))

    def _count_up(self, epoch: int) -> Numbers:
        started = time.perf_counter()
        amounts = [self._amount(self._draws(epoch, window)[0]) for window in range(self._windows)]
        self.seconds += time.perf_counter() - started
        return offsets_of(np.array(amounts, np.int64))

    def _draws(self, epoch: int, window: int) -> tuple[Numbers, Numbers]:
        return self.order.draws(epoch, np.arange(*self._bounds(window)))

    def _bounds(self, window: int) -> tuple[int, int]:
        return window * self._span, min((window + 1) * self._span, self.order.size)


class Grouped(Units):
    """Each window's records are put whole into groups, and those are dealt in a random order."""

    def __init__(self, order: Ordering, lengths: Lengths, window: int, capacity: int) -> None:
        super().__init__(order, lengths, window, capacity)
        self._formed = functools.lru_cache(2)(self._form)
        self._summed = functools.lru_cache(2)(self._sum)

    def keep_for(self, lanes: int, own: int) -> None:
        if self._formed.cache_parameters()["maxsize"] != 2 * own + 2:
            self._formed = functools.lru_cache(2 * own + 2)(self._form)
            self._summed = functools.lru_cache(2 * lanes + 2)(self._sum)

    def sums(self, epoch: int, units: Numbers) -> tuple[Numbers, Numbers]:
        totals, found = self._totals(epoch), np.empty((2, len(units)), np.int64)
        for window, own in grouped(located(totals[:-1], units)):
            found[:, own] = self._summed(epoch, window)[:, units[own] - totals[window]]
        return found[0], found[1]

    def _sum(self, epoch: int, window: int) -> Numbers:
        formed = self._form(epoch, window)
        return np.stack([self.rows_in(formed), formed.items])

    def take(self, epoch: int, start: int, stop: int) -> UnitList:
        totals, parts = self._totals(epoch), []
        for window in self._windows_of(epoch, start, stop):
            first, end = totals[window : window + 2]
            wanted = np.arange(max(start, first), min(stop, end)) - first
            parts.append(self._formed(epoch, window).taken(wanted))
        return joined(parts)

    @abstractmethod
    def _groups(self, longest_first: Numbers) -> Numbers:
        """A group for each of these widths, numbered from 0 with none left out."""

    def _amount(self, records: Numbers) -> int:
        widths = np.sort(self.lengths.widths[records], kind="stable")
        return int(self._groups(widths[::-1].astype(np.int64)).max()) + 1

    def _windows_of(self, epoch: int, start: int, stop: int) -> range:
        totals = self._totals(epoch)
        first = np.searchsorted(totals, start, side="right") - 1
        return range(int(first), int(np.searchsorted(totals, stop)))

    def _groups_of(self, records: Numbers) -> Numbers:
        widths, groups = self.lengths.widths[records], np.empty_like(records)
        by_width = np.argsort(-widths, kind="stable")
        groups[by_width] = self._groups(widths[by_width].astype(np.int64))
        return groups

    def _form(self, epoch: int, window: int) -> UnitList:
        records, epochs = self._draws(epoch, window)
        counts = np.bincount(groups := self._groups_of(records))
        places = np.argsort(groups.astype(np.min_scalar_type(len(counts))), kind="stable")
        records = records[places]
        formed = UnitList(counts, records, epochs[places], np.zeros_like(places), self.lengths.of(records))
        return formed.taken(dealt(self.order, places[offsets_of(counts)[:-1]], f"units {epoch} {window}"))


class BudgetBatches(Grouped):
    def __init__(self, order: Ordering, lengths: Lengths, window: int, budget: int, most_rows: int) -> None:
        super().__init__(order, lengths, window, budget)
        self._most_rows = most_rows

    def rows_in(self, formed: UnitList) -> Numbers:
        return formed.counts

    @property
    def usual_records(self) -> float:
        return min(self._capacity / self.lengths.mean_width, self._most_rows, self._span)

    def _groups(self, longest_first: Numbers) -> Numbers:
        opens, start = np.zeros_like(longest_first), 0
        while start < len(opens):
            opens[start], width = 1, int(longest_first[start])
            start += min(self._capacity // width, self._most_rows) if width else self._most_rows
        groups: Numbers = np.cumsum(opens) - 1
        return groups


class SharedBudgetBatches(BudgetBatches):
    """For several fields, each of which is padded to its own longest."""

    def _amount(self, records: Numbers) -> int:
        return int(self._groups_of(records).max()) + 1

    def _groups_of(self, records: Numbers) -> Numbers:
        by_field = np.array([part.widths[records] for part in self.lengths.parts], np.int64)
        # Rows fit together if each of their fields is alike. So they go by which is longest, then by its
        # width to four binary digits, and then by the rest.
        shares, exponents = np.frexp(by_field.max(axis=0))
        order = np.lexsort(
            (-by_field.sum(axis=0), -(16 * shares).astype(int), -exponents, by_field.argmax(axis=0))
        )
        by_field, opens, start = by_field[:, order], np.zeros_like(records), 0
        while start < len(opens):
            most = min(self._capacity // max(int(by_field[:, start].sum()), 1), self._most_rows)
            widths = np.maximum.accumulate(by_field[:, start : start + most], axis=1).sum(axis=0)
            opens[start] = 1
            start += int(np.count_nonzero(widths * np.arange(1, len(widths) + 1) <= self._capacity))
        groups = np.empty_like(records)
        groups[order] = np.cumsum(opens) - 1
        return groups


class FittedRows(Grouped):
    """Best fit decreasing."""

    @property
    def usual_records(self) -> float:
        return min(self._capacity / self.lengths.mean_width, self._span)

    def _groups(self, longest_first: Numbers) -> Numbers:
        groups, filled = np.empty_like(longest_first), int(np.count_nonzero(longest_first))
        rows = kernels.best_fit(longest_first[:filled], self._capacity, groups[:filled])
        # In turn, or one row would get every empty record.
        groups[filled:] = np.arange(len(groups) - filled) % max(rows, 1)
        return groups


class CutRows(Units):
    """Row i is items i*L to i*L + L - 1 of the whole order's. The running totals count items."""

    def __init__(self, order: Ordering, lengths: Lengths, window: int, capacity: int) -> None:
        super().__init__(order, lengths, window, capacity)
        self._drawn = functools.lru_cache(2)(self._draws)

    def keep_for(self, lanes: int, own: int) -> None:
        if self._drawn.cache_parameters()["maxsize"] != 2 * own + 2:
            self._drawn = functools.lru_cache(2 * own + 2)(self._draws)

    def sums(self, epoch: int, units: Numbers) -> tuple[Numbers, Numbers]:
        return np.ones_like(units), np.minimum(
            self._totals(epoch)[-1] - units * self._capacity, self._capacity
        )

    @property
    def usual_records(self) -> float:
        return min(self._capacity / self.lengths.mean_width + 1, self.order.size)

    def take(self, epoch: int, start: int, stop: int) -> UnitList:
        windows, length = self._windows_of(epoch, start, stop), self._capacity
        drawn = [self._drawn(epoch, window) for window in windows]
        records, epochs = map(np.concatenate, zip(*drawn, strict=True))
        ends = self._totals(epoch)[windows.start] + offsets_of(self.lengths.of(records))
        first_rows = np.minimum(ends[:-1] // length, self.count(epoch) - 1)
        end_rows = np.maximum(-(-ends[1:] // length), first_rows + 1).clip(start, stop)
        first_rows = first_rows.clip(start, stop)
        rows = ranges(first_rows, end_rows - first_rows)
        places = np.repeat(np.arange(len(records)), end_rows - first_rows)
        begins = np.maximum(ends[places], rows * length)
        sizes = np.minimum(ends[places + 1], (rows + 1) * length) - begins
        counts = np.bincount(rows - start)
        return UnitList(counts, records[places], epochs[places], begins - ends[places], sizes)

    def _amount(self, records: Numbers) -> int:
        return int(self.lengths.of(records).sum())

    def _units_from(self, total: int) -> int:
        return max(-(-total // self._capacity), min(self.order.size, 1))

    def _windows_of(self, epoch: int, start: int, stop: int) -> range:
        """With those that only touch its ends, which may have empty records there."""
        totals = self._totals(epoch)
        first = np.searchsorted(totals[1:], start * self._capacity)
        return range(int(first), int(np.searchsorted(totals[:-1], stop * self._capacity, side="right")))
