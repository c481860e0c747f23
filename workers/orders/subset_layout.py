"""The shards of subsets and concatenations, whose records aren't numbered as they are stored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workers.columns.column import Numbers, offsets_of, ranges
from workers.orders.layout import Layout, distinct


@dataclass(frozen=True, eq=False)
class SubsetLayout(Layout):
    """Only the shards that hold some of its records. `bounds` count those records, shard after shard.

    extents: each shard's span, in the numbers of all the stored records, of which there are `total`.
    line, homes: the records shard after shard, and each one's shard. None if they are in that order.
    """

    extents: Numbers
    total: int
    line: Numbers | None
    homes: Numbers | None

    @property
    def stored_count(self) -> int:
        return self.total

    def records_at(self, places: Numbers) -> Numbers:
        return places if self.line is None else self.line[places]

    def shards_of(self, records: Numbers) -> Numbers:
        return super().shards_of(records) if self.homes is None else self.homes[records]

    def spans_of(self, shards: Numbers) -> Numbers:
        return self.extents[shards]

    def spans_between(self, start: int, stop: int) -> Numbers:
        if self.homes is not None:
            is_all = stop - start == self.count
            return self.extents if is_all else self.extents[distinct(self.homes[start:stop])]
        first, last = self.shards_of(np.array([start, stop - 1]))
        return self.extents[first : last + 1]

    def overlapping(self, spans: Numbers) -> Numbers:
        firsts = np.searchsorted(self.extents[:, 1], spans[:, 0], side="right")
        return distinct(ranges(firsts, np.searchsorted(self.extents[:, 0], spans[:, 1]) - firsts))


def subset_layout(whole: Layout, records: Numbers) -> SubsetLayout:
    shards = whole.shards_of(records)
    counts = np.bincount(shards, minlength=len(whole.sizes))
    kept, line, homes = np.flatnonzero(counts), None, None
    if (shards[1:] < shards[:-1]).any():
        line, homes = np.argsort(shards, kind="stable"), np.searchsorted(kept, shards)
    bounds, extents = offsets_of(counts[kept]), whole.spans_of(kept)
    return SubsetLayout(bounds, whole.sizes[kept], whole.is_cached, extents, whole.stored_count, line, homes)


def joined_layout(parts: Sequence[Layout]) -> Layout:
    bounds = offsets_of(np.concatenate([np.diff(part.bounds) for part in parts]))
    sizes, is_cached = np.concatenate([part.sizes for part in parts]), any(part.is_cached for part in parts)
    subsets = [part for part in parts if isinstance(part, SubsetLayout)]
    if not subsets:
        return Layout(bounds, sizes, is_cached)

    def joined(arrays: list[Numbers], steps: list[int]) -> Numbers:
        starts = offsets_of(np.array(steps))
        return np.concatenate([array + start for array, start in zip(arrays, starts, strict=False)])

    stored, line, homes = [part.stored_count for part in parts], None, None
    extents = joined([part.spans_of(np.arange(len(part.sizes))) for part in parts], stored)
    if any(subset.line is not None for subset in subsets):
        line = joined([part.records_at(np.arange(part.count)) for part in parts], [p.count for p in parts])
        shard_counts = [len(part.sizes) for part in parts]
        homes = joined([part.shards_of(np.arange(part.count)) for part in parts], shard_counts)
    return SubsetLayout(bounds, sizes, is_cached, extents, sum(stored), line, homes)
