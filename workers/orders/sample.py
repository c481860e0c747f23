"""The order of a weighted sample: each epoch draws a fixed number of records, by systematic resampling.

The records' shares are laid end to end in a random order, and a draw falls at every whole number plus one
random offset. So a record is drawn as often as its share says, rounded down or up. The draws are then
numbered in the order in which the records are stored, and shuffled as records are. With shares of 0.5, 2.25
and 1.25, and an offset of 0.6:

    ends     0.5   2.75        4
    draws        0.6 1.6 2.6   3.6      so the records are 1 1 1 2

None of this changes between releases.
"""

import functools

import numpy as np

from workers.columns.column import Array, Numbers, located, offsets_of
from workers.columns.random import Draws, Rows, hashed
from workers.orders.layout import Layout
from workers.orders.shuffle import Order, permuted
from workers.orders.subset_layout import SubsetLayout

_EPOCHS_KEPT = 3  # the last, whose records may be carried over, this one, and the next


class SampleOrder:
    shuffle = True
    repeats = False

    def __init__(self, weights: Array, size: int, layout: Layout, seed: int, window: int) -> None:
        self.size = size
        self.seed = seed
        self._weights = weights
        self._layout = layout
        self._window = -(-window * size // layout.count) if window < layout.count else None
        self._drawn = functools.lru_cache(_EPOCHS_KEPT)(self._draw)

    def draws(self, epoch: int, positions: Numbers) -> tuple[Numbers, Numbers]:
        """Each repeat of a record has random draws of its own."""
        firsts, order = self._drawn(epoch)
        places = located(firsts, numbers := order.records(epoch, positions))
        rows = Rows(self._layout.records_at(places), np.full(len(positions), epoch), self.seed)
        return rows.records, rows.repeated(numbers - firsts[places], "sample").epochs

    def spans(self, epoch: int, start: int, stop: int) -> Numbers:
        return self._drawn(epoch)[1].spans(epoch, start, stop)

    def _draw(self, epoch: int) -> tuple[Numbers, Order]:
        """The number of each record's first draw, shard after shard, and the order of the draws."""
        layout, key = self._layout, f"sample {self.seed} {epoch}"
        places = np.arange(layout.count)
        shuffled, times = permuted(places, layout.count, key), np.empty_like(places)
        ends = np.cumsum(self._weights[shuffled])
        ends = np.floor(ends / ends[-1] * self.size + Draws(hashed(key)).uniform(1).item())
        times[shuffled] = np.diff(np.minimum(ends, self.size).astype(np.int64), prepend=0)
        firsts = offsets_of(times[layout.records_at(places)])
        counts = np.diff(firsts[layout.bounds])
        kept, total = np.flatnonzero(counts), layout.stored_count
        bounds, spans = offsets_of(counts[kept]), layout.spans_of(kept)
        shards = SubsetLayout(bounds, layout.sizes[kept], layout.is_cached, spans, total, None, None)
        return firsts, Order(self.size, True, self.seed, self._window, shards)
