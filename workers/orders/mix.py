"""The order of a mix: which source fills each position of an epoch, and with which record.

Each source has a quota of the positions. The sources are split in two, recursively. At each split the
positions are cut into as many equal intervals as the smaller side has records, and that side gets one random
position in each. A fixed pattern would balance the steps as well, but could give a rank the same source every
time. With quotas of 6 and 3:

    sources    A B A | A A B | B A A

A source repeats one permutation of its records, and each epoch takes the next quota from it. One pass through
the permutation is a round. The repeated sequence is cut wherever a round or an epoch begins, and each part is
shuffled again. So no record repeats until all are used, counting from the start of any epoch.

None of this changes between releases.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from workers.columns.column import Numbers, offsets_of
from workers.columns.random import hashed, mixed
from workers.common.errors import ConfigError
from workers.native import kernels
from workers.orders.layout import Layout
from workers.orders.shuffle import Order, Ordering
from workers.orders.subset_layout import subset_layout
from workers.protocol.messages import NO_SPANS

Until: TypeAlias = Literal["first_exhausted", "all_exhausted"]

_SLACK = 8  # how many records a source may be ahead of its share, or behind


class Source(NamedTuple):
    """A member that is no mix itself. `size` is its records in an epoch, before they are rounded."""

    layout: Layout
    first_stored: int
    size: Fraction
    reshuffles_shards: bool = False


@dataclass(frozen=True)
class Mixture:
    """Its records are numbered through its members. `first_stored` has where their stored records start."""

    members: tuple["Layout | Mixture", ...]
    first_stored: tuple[int, ...]
    weights: tuple[Fraction, ...]
    until: Until
    epoch_size: int | None = None
    reshuffles_shards: bool = False

    @property
    def count(self) -> int:
        return sum(member.count for member in self.members)

    @functools.cached_property
    def sources(self) -> list[Source]:
        """In order. A member that is a mix shares out its weight, and is exhausted by one of its epochs."""
        groups = [
            m.sources if isinstance(m, Mixture) else [Source(m, 0, Fraction(m.count))] for m in self.members
        ]
        sizes = [sum(source.size for source in group) for group in groups]
        ends = [size / weight for size, weight in zip(sizes, self.weights, strict=True) if size and weight]
        end = (min if self.until == "first_exhausted" else max)(ends, default=Fraction(0))
        if self.epoch_size and ends:
            end = Fraction(self.epoch_size) / sum(
                w for size, w in zip(sizes, self.weights, strict=True) if size
            )
        return [
            Source(
                source.layout,
                first + source.first_stored,
                source.size * end * weight / (size or 1),
                source.reshuffles_shards or self.reshuffles_shards,
            )
            for group, size, weight, first in zip(groups, sizes, self.weights, self.first_stored, strict=True)
            for source in group
        ]

    @functools.cached_property
    def quotas(self) -> list[int]:
        """Each source's records in an epoch."""
        quotas = [max(round(source.size), 1) if source.size else 0 for source in self.sources]
        if self.epoch_size and any(quotas):
            quotas = _adding_up_to(self.epoch_size, quotas, [source.size for source in self.sources])
        if sum(quotas) >= 2**56:
            raise ConfigError("weights are so uneven that an epoch would never end. Raise the smallest.")
        if not any(quotas):
            raise ConfigError("Only sources with weight 0 have records left in the mix. Give one a weight.")
        return quotas

    @property
    def terms(self) -> str:
        """What its order depends on besides its records. Fingerprints hold it, so it never changes."""
        reshuffled = [number for number, source in enumerate(self.sources) if source.reshuffles_shards]
        return f"{self.quotas} {reshuffled}" if reshuffled else str(self.quotas)

    def subset(self, records: Numbers) -> "Mixture":
        """With the same weights. `records` are in ascending order."""
        firsts = offsets_of(np.array([member.count for member in self.members]))
        parts = np.split(records, np.searchsorted(records, firsts[1:-1]))
        members = (
            member.subset(own - first) if isinstance(member, Mixture) else subset_layout(member, own - first)
            for member, own, first in zip(self.members, parts, firsts, strict=False)
        )
        return replace(self, members=tuple(members))

    def order(self, shuffle: bool, seed: int, window: int) -> Ordering:
        """The window is shared out as the places are, so that all the sources' windows turn over together."""
        first, total, is_windowed, orders = 0, sum(self.quotas), window < self.count, []
        for number, (source, quota) in enumerate(zip(self.sources, self.quotas, strict=True)):
            if quota:
                share = -(-window * quota // total) if is_windowed else None
                order = Order(source.layout.count, shuffle, f"{seed} source {number}", share, source.layout)
                orders.append(
                    MixSourceOrder(order, quota, first, source.first_stored, source.reshuffles_shards)
                )
            first += source.layout.count
        return MixOrder(orders, shuffle, seed)


class MixSourceOrder(NamedTuple):
    """A source with a quota above 0. Its records are numbered from `first`, its spans from `first_stored`."""

    order: Order
    quota: int
    first: int
    first_stored: int
    reshuffles_shards: bool = False


class MixOrder:
    def __init__(self, orders: Sequence[MixSourceOrder], shuffle: bool, seed: int) -> None:
        self._orders = orders
        self.shuffle = shuffle
        self.seed = seed if shuffle else 0
        self.repeats = False
        table = [(each.quota, each.first, each.order.size, each.order.window_size) for each in orders]
        self._quotas, self._firsts, self._counts, self._windows = np.array(table).T
        self._totals = offsets_of(self._quotas)
        self.size = int(self._totals[-1])

    def draws(self, epoch: int, positions: Numbers) -> tuple[Numbers, Numbers]:
        """Each row's random draws follow its source's round, so a record that repeats gets new ones."""
        sources, earlier = self._sources_and_counts(epoch, positions)
        begun = np.array([divmod(epoch * each.quota, each.order.size) for each in self._orders])
        counts, starts = self._counts[sources], begun[sources, 1]
        rounds, offsets = np.divmod(starts + earlier, counts)
        rounds += begun[sources, 0]
        if self.shuffle:
            windows = self._windows[sources]
            behind = np.minimum.reduce([offsets % windows, earlier % counts])
            to_edges = counts - offsets, windows - offsets % windows, counts - earlier % counts
            ahead = np.minimum.reduce([*to_edges, self._quotas[sources] - earlier])
            keys = self._keys(f"arcs {epoch}", sources, earlier - behind)
            offsets -= behind
            kernels.permute_each(behind, behind + ahead, keys)
            offsets = self._records_at(sources, rounds, offsets + behind)
        return self._firsts[sources] + offsets, rounds

    def spans(self, epoch: int, start: int, stop: int) -> Numbers:
        return np.concatenate([NO_SPANS, *self._spans(epoch, start, stop)])

    def _sources_and_counts(self, epoch: int, positions: Numbers) -> tuple[Numbers, Numbers]:
        """Each position's source, and how many earlier positions of the epoch that source has."""
        lows, highs = np.zeros_like(positions), np.full_like(positions, len(self._quotas))
        earlier = positions.copy()
        while len(rows := np.flatnonzero(highs - lows > 1)):
            low, high, position = lows[rows], highs[rows], earlier[rows]
            middle = (low + high) // 2
            total, left = (self._totals[end] - self._totals[low] for end in (high, middle))
            fewer = np.minimum(left, total - left)
            interval = _scaled(position, fewer, total)
            start, stop = (-_scaled(-edge, total, fewer) for edge in (interval, interval + 1))
            keys = self._keys(f"places {epoch}", middle, interval)
            chosen = start + (keys % (stop - start).astype(np.uint64)).astype(np.int64)
            earlier[rows] = np.where(position == chosen, interval, position - interval - (position > chosen))
            goes_left = (position == chosen) == (left == fewer)
            lows[rows], highs[rows] = np.where(goes_left, low, middle), np.where(goes_left, middle, high)
        return lows, earlier

    def _records_at(self, sources: Numbers, rounds: Numbers, offsets: Numbers) -> Numbers:
        records = offsets.copy()
        kernels.permute_each(records, self._counts[sources], self._keys("circle", sources, 0 * offsets))
        for source in np.flatnonzero(self._windows < self._counts).tolist():
            source_order, is_own = self._orders[source], sources == source
            for number in np.unique(rounds[is_own]).tolist():
                rows = is_own & (rounds == number)
                records[rows] = source_order.order.records(_source_epoch(source_order, number), offsets[rows])
        return records

    def _spans(self, epoch: int, start: int, stop: int) -> Iterator[Numbers]:
        for each in self._orders:
            count, begun = each.order.size, epoch * each.quota
            first = begun + max(start * each.quota // self.size - _SLACK, 0)
            end = min(begun + min(stop * each.quota // self.size + _SLACK, each.quota), first + count)
            for number in range(first // count, -(-end // count)):
                span = max(first - number * count, 0), min(end - number * count, count)
                yield each.first_stored + each.order.spans(_source_epoch(each, number), *span)

    def _keys(self, purpose: str, sources: Numbers, numbers: Numbers) -> Any:
        """`purpose` is hashed, so rewording one would change every order."""
        by_source = mixed(hashed(f"mix {self.seed} {purpose}") + sources.astype(np.uint64))
        return mixed(by_source + numbers.astype(np.uint64))


def _source_epoch(source_order: MixSourceOrder, round_number: int) -> int:
    """The epoch to ask the source's order for. By default it changes only if no round spans two epochs."""
    spans_epochs = source_order.quota % source_order.order.size
    return 0 if spans_epochs and not source_order.reshuffles_shards else round_number


def _adding_up_to(total: int, quotas: list[int], shares: list[Fraction]) -> list[int]:
    """The quotas that were rounded furthest give or take one record each."""
    if (sources := np.count_nonzero(quotas)) > total:
        raise ConfigError(
            f"epoch_size is {total:,}, but the mix has {sources:,} sources. Give at least that."
        )
    quotas = list(quotas)
    while excess := sum(quotas) - total:
        sign = 1 if excess > 0 else -1
        movable = [number for number, quota in enumerate(quotas) if quota > (excess > 0)]
        for number in sorted(movable, key=lambda n: sign * (shares[n] - quotas[n]))[: abs(excess)]:
            quotas[number] -= sign
    return quotas


def _scaled(numbers: Numbers, times: Numbers, over: Numbers) -> Numbers:
    """Rounded down, and exact even where the product passes 64 bits."""
    is_large = int(abs(numbers).max()) * int(times.max()) >= 2**63
    scaled: Numbers = ((numbers.astype(object) if is_large else numbers) * times // over).astype(np.int64)
    return scaled
