"""An epoch's order: which record is at each position.

With a window, the shards are permuted and concatenated. That sequence is cut into equal windows, and each
is permuted within itself. With shards of two records and a window of four:

    shards    01 23 45 67
    windows   45 01 | 67 23
    order     1 4 0 5 | 7 2 3 6
"""

import functools
import hashlib
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from workers.columns.column import Numbers, located, offsets_of
from workers.columns.random import hashed, mixed
from workers.native import kernels
from workers.orders.lanes import Lanes
from workers.orders.layout import Layout

# A shard longer than the window is cut into permuted blocks, so that a window draws on several parts of it.
_BLOCKS_PER_WINDOW = 8

_WINDOW_BYTES, _WINDOW_SHARDS, _MOST_WINDOW_BYTES = 1 << 30, 8, 4 << 30

# A lane's window is smaller, since a step mixes the lanes too and a rank may read several. It is also a small
# part of its lane, since what is fetched beyond the lane's ends is up to a window.
_LANE_WINDOW_BYTES, _WINDOWS_PER_LANE = 256 << 20, 4


def default_window(layout: Layout, lanes: int = 1) -> int:
    """In records, for each lane. It depends on the data alone, never on the machines that read it."""
    if not layout.is_cached or not layout.nbytes:
        return -(-layout.count // lanes)
    least, most = (
        (_WINDOW_BYTES, layout.count)
        if lanes == 1
        else (_LANE_WINDOW_BYTES, -(-layout.count // (lanes * _WINDOWS_PER_LANE)))
    )
    size = min(max(least, _WINDOW_SHARDS * layout.nbytes // len(layout.sizes)), _MOST_WINDOW_BYTES)
    return min(max(size * layout.count // layout.nbytes, 1), most)


class Ordering(Protocol):
    @property
    def size(self) -> int:
        """The positions in each epoch."""

    @property
    def shuffle(self) -> bool: ...

    @property
    def seed(self) -> int | str: ...

    @property
    def repeats(self) -> bool:
        """Whether every epoch has the same records in the same positions."""

    def draws(self, epoch: int, positions: Numbers) -> tuple[Numbers, Numbers]:
        """The record at each position, and the epoch that its random draws are keyed by."""

    def spans(self, epoch: int, start: int, stop: int) -> Numbers:
        """Rows of (first record, end) that hold the records at positions `start` to `stop`, soonest first."""


@dataclass(frozen=True)
class Order:
    """0..size-1, or a permutation of it for each epoch. It never changes between releases."""

    size: int
    shuffle: bool
    seed: int | str
    window: int | None = None  # over how many records it mixes, if not all; it then needs the layout
    layout: Layout | None = None
    lanes: int = 1  # that will be cut from it, none of whose ends a window crosses

    @property
    def repeats(self) -> bool:
        return not self.shuffle

    def draws(self, epoch: int, positions: Numbers) -> tuple[Numbers, Numbers]:
        return self.records(epoch, positions), np.full(len(positions), epoch)

    def records(self, epoch: int, positions: Numbers) -> Numbers:
        if not self.shuffle:
            return positions.copy()
        if not self._is_windowed:
            return permuted(positions, self.size, f"order {self.seed} {epoch}")
        if self.lanes > 1:
            starts, stops = self._lane_windows(positions)
            within, keys = (
                positions - starts,
                mixed(hashed(f"lanes {self.seed} {epoch}") + starts.astype(np.uint64)),
            )
            kernels.permute_each(within, stops - starts, keys)
            return self._records_in_sequence(epoch, starts + within)
        span, in_sequence = self.window_size, np.empty_like(positions)
        for window, rows in grouped(positions // span):
            start, key = window * span, f"window {self.seed} {epoch} {window}"
            in_sequence[rows] = start + permuted(positions[rows] - start, min(span, self.size - start), key)
        return self._records_in_sequence(epoch, in_sequence)

    def spans(self, epoch: int, start: int, stop: int) -> Numbers:
        assert self.layout is not None
        if not (self.shuffle and self._is_windowed):
            return self.layout.spans_between(*((0, self.size) if self.shuffle else (start, stop)))
        span, (shards, starts) = self.window_size, self._shuffled_shards(epoch)
        if self.lanes > 1:
            (start, _), (_, stop) = self._lane_windows(np.array([start, stop - 1]))
        else:
            start, stop = start // span * span, -(-stop // span) * span
        return self.layout.spans_of(
            shards[np.searchsorted(starts, start, side="right") - 1 : np.searchsorted(starts, stop)]
        )

    def _lane_windows(self, positions: Numbers) -> tuple[Numbers, Numbers]:
        """Where each one's window starts and stops. The lanes' edges are staggered, so they fetch in turn."""
        lanes, span = Lanes(self.lanes, self.size), self.window_size
        numbers = lanes.lanes_of(positions)
        firsts, ends = lanes.starts(numbers), lanes.starts(numbers + 1)
        origins = firsts - numbers * span // self.lanes * (span < lanes.longest)
        starts = origins + (positions - origins) // span * span
        return np.maximum(starts, firsts), np.minimum(starts + span, ends)

    @property
    def _is_windowed(self) -> bool:
        return self.window is not None and self.window < self.size

    @property
    def window_size(self) -> int:
        """Evened out, so that the last window isn't a small one that mixes little."""
        return evened(-(-self.size // self.lanes), self.window) if self.window else self.size

    def _records_in_sequence(self, epoch: int, positions: Numbers) -> Numbers:
        assert self.layout is not None
        span, (shards, starts) = self.window_size, self._shuffled_shards(epoch)
        shard_indices = located(starts, positions)
        within, counts = positions - starts[shard_indices], starts[shard_indices + 1] - starts[shard_indices]
        block = max(span // _BLOCKS_PER_WINDOW, 1)
        moved = np.flatnonzero((counts > span) & (within < counts // block * block))
        for index, rows in grouped(shard_indices[moved]):
            blocks, rest = np.divmod(within[moved[rows]], block)
            key = f"blocks {self.seed} {epoch} {shards[index]}"
            count = int(starts[index + 1] - starts[index]) // block
            within[moved[rows]] = permuted(blocks, count, key) * block + rest
        return self.layout.records_at(self.layout.bounds[shards[shard_indices]] + within)

    @functools.cached_property
    def _shuffled_shards(self) -> Callable[[int], tuple[Numbers, Numbers]]:
        """Each order keeps its own last few epochs, so a mix may have any number of sources."""
        assert self.layout is not None
        return functools.lru_cache(4)(functools.partial(_shuffle_shards, self.layout, self.seed))


def _shuffle_shards(layout: Layout, seed: int | str, epoch: int) -> tuple[Numbers, Numbers]:
    """The shards in an epoch's order, and the position at which each starts."""
    shards = permuted(np.arange(len(layout.sizes)), len(layout.sizes), f"shards {seed} {epoch}")
    return shards, offsets_of(np.diff(layout.bounds)[shards])


def evened(total: int, most: int) -> int:
    """The size, up to `most`, that cuts `total` into as few parts with the last as full as can be."""
    parts = max(-(-total // most), 1)
    return -(-total // parts)


def permuted(positions: Numbers, size: int, key: str) -> Numbers:
    result = positions.copy()
    kernels.permute(result, size, struct.unpack("<8Q", hashlib.blake2b(key.encode()).digest()))
    return result


def dealt(order: Ordering, first_positions: Numbers, key: str) -> Numbers:
    """The order of groups that were formed by length: random, or else that of their first records."""
    if not order.shuffle or len(first_positions) == 0:
        return np.argsort(first_positions)
    return permuted(np.arange(len(first_positions)), len(first_positions), f"{key} {order.seed}")


def grouped(values: Numbers) -> Iterator[tuple[int, Numbers]]:
    """Each value, with where it occurs."""
    order = np.argsort(values, kind="stable")
    distinct, firsts = np.unique(values[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False)
