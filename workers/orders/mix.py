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

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workers.columns.column import Numbers, offsets_of
from workers.columns.random import mixed
from workers.native import kernels
from workers.orders.shuffle import Order
from workers.protocol.messages import NO_SPANS

_SLACK = 8  # how many records a source may be ahead of its share, or behind


@dataclass(frozen=True)
class MixSourceOrder:
    """A source with a quota above 0. Its records are numbered from `first`, its spans from `first_stored`."""

    order: Order
    quota: int
    first: int
    first_stored: int


class MixOrder:
    def __init__(self, orders: Sequence[MixSourceOrder], shuffle: bool, seed: int) -> None:
        self._orders = orders
        self.shuffle = shuffle
        self.seed = seed if shuffle else 0
        self.repeats = False
        self._quotas, self._firsts, self._counts, self._windows = np.array(
            [(each.quota, each.first, each.order.size, each.order.window_size) for each in orders]
        ).T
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
            ahead = np.minimum.reduce(
                [
                    counts - offsets,
                    windows - offsets % windows,
                    counts - earlier % counts,
                    self._quotas[sources] - earlier,
                ]
            )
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
        digest = hashlib.blake2b(f"mix {self.seed} {purpose}".encode(), digest_size=8).digest()
        return mixed(
            mixed(np.frombuffer(digest, "<u8") + sources.astype(np.uint64)) + numbers.astype(np.uint64)
        )


def _source_epoch(source_order: MixSourceOrder, round_number: int) -> int:
    """The epoch to ask the source's order for. Shards are reshuffled only if no round spans two epochs."""
    return 0 if source_order.quota % source_order.order.size else round_number


def _scaled(numbers: Numbers, times: Numbers, over: Numbers) -> Numbers:
    """Rounded down, and exact even where the product passes 64 bits."""
    is_large = int(abs(numbers).max()) * int(times.max()) >= 2**63
    scaled: Numbers = ((numbers.astype(object) if is_large else numbers) * times // over).astype(np.int64)
    return scaled
