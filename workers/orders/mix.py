"""The order of a mixture: which source fills each place of an epoch, and with which record.

Each source has a quota of the places. The sources are halved, and halved again, and at each halving the
smaller side gets one random place in each of as many equal stretches as it has records. A fixed pattern would
do as well for the steps, but could give a rank the same source every time. With quotas of 6 and 3:

    places    A B A | A A B | B A A

A source goes round and round one permutation of its records, an epoch's quota at a time. That circle is cut
where a round or an epoch begins, and each arc is shuffled anew. So no record repeats until all are used,
whether one counts from the first epoch or from the start of any other.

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

_SLACK = 8  # by which a source may be ahead of its share of the places, or behind


@dataclass(frozen=True)
class MixSourceOrder:
    """A source with a quota above 0. `first` numbers its first record, and `first_stored` its spans."""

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

    def draws(self, epoch: int, places: Numbers) -> tuple[Numbers, Numbers]:
        """Each row's random draws follow its source's round, so a record that repeats gets new ones."""
        sources, earlier = self._sources_and_counts(epoch, places)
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
            offsets = self._in_cycles(sources, rounds, offsets + behind)
        return self._firsts[sources] + offsets, rounds

    def spans(self, epoch: int, start: int, stop: int) -> Numbers:
        return np.concatenate([NO_SPANS, *self._spans(epoch, start, stop)])

    def _sources_and_counts(self, epoch: int, places: Numbers) -> tuple[Numbers, Numbers]:
        """Each place's source, and how many places that has had before in the epoch."""
        lows, highs, earlier = np.zeros_like(places), np.full_like(places, len(self._quotas)), places.copy()
        while len(rows := np.flatnonzero(highs - lows > 1)):
            low, high, place = lows[rows], highs[rows], earlier[rows]
            middle = (low + high) // 2
            total, left = (self._totals[end] - self._totals[low] for end in (high, middle))
            fewer = np.minimum(left, total - left)
            stretch = _scaled(place, fewer, total)
            start, stop = (-_scaled(-edge, total, fewer) for edge in (stretch, stretch + 1))
            keys = self._keys(f"places {epoch}", middle, stretch)
            chosen = start + (keys % (stop - start).astype(np.uint64)).astype(np.int64)
            earlier[rows] = np.where(place == chosen, stretch, place - stretch - (place > chosen))
            goes_left = (place == chosen) == (left == fewer)
            lows[rows], highs[rows] = np.where(goes_left, low, middle), np.where(goes_left, middle, high)
        return lows, earlier

    def _in_cycles(self, sources: Numbers, rounds: Numbers, offsets: Numbers) -> Numbers:
        records = offsets.copy()
        kernels.permute_each(records, self._counts[sources], self._keys("circle", sources, 0 * offsets))
        for source in np.flatnonzero(self._windows < self._counts).tolist():
            source_order, is_own = self._orders[source], sources == source
            for number in np.unique(rounds[is_own]).tolist():
                rows = is_own & (rounds == number)
                records[rows] = source_order.order.records(_cycle_of(source_order, number), offsets[rows])
        return records

    def _spans(self, epoch: int, start: int, stop: int) -> Iterator[Numbers]:
        for each in self._orders:
            count, begun = each.order.size, epoch * each.quota
            first = begun + max(start * each.quota // self.size - _SLACK, 0)
            end = min(begun + min(stop * each.quota // self.size + _SLACK, each.quota), first + count)
            for number in range(first // count, -(-end // count)):
                span = max(first - number * count, 0), min(end - number * count, count)
                yield each.first_stored + each.order.spans(_cycle_of(each, number), *span)

    def _keys(self, purpose: str, sources: Numbers, numbers: Numbers) -> Any:
        digest = hashlib.blake2b(f"mix {self.seed} {purpose}".encode(), digest_size=8).digest()
        return mixed(
            mixed(np.frombuffer(digest, "<u8") + sources.astype(np.uint64)) + numbers.astype(np.uint64)
        )


def _cycle_of(source_order: MixSourceOrder, round_number: int) -> int:
    """Where no round spans two epochs, each can have its shards in a new order."""
    return 0 if source_order.quota % source_order.order.size else round_number


def _scaled(numbers: Numbers, times: Numbers, over: Numbers) -> Numbers:
    """Rounded down, and exact even where the product passes 64 bits."""
    is_large = int(abs(numbers).max()) * int(times.max()) >= 2**63
    scaled: Numbers = ((numbers.astype(object) if is_large else numbers) * times // over).astype(np.int64)
    return scaled
