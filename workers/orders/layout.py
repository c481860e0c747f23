"""Shards: ranges of records in one file, which are fetched whole and which a window shuffle permutes.

Orders depend on where they are cut, so that depends on a file's bytes alone, and never changes.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from workers.columns.column import Numbers, located, offsets_of, ranges
from workers.protocol.catalog import FileSummary

SHARD_BYTES = 8 << 20

_EARLY = 2048


def cut(offsets: Numbers, counts: Numbers | None = None) -> Numbers:
    """A row of records and bytes for each shard. They are about equal, and of up to about SHARD_BYTES.

    `offsets` are where each record starts and the last ends; or each group, if `counts` has their records.
    """
    total = int(offsets[-1] - offsets[0])
    number = min(max(-(-total // SHARD_BYTES), 1), 4 * len(offsets))
    marks = offsets[0] + np.arange(number) * (total // number)
    bounds = np.unique(np.append(np.searchsorted(offsets[:-1], marks), len(offsets) - 1))
    firsts = bounds if counts is None else offsets_of(counts)[bounds]
    shards = np.stack([np.diff(firsts), np.diff(offsets[bounds])], axis=1)
    filled: Numbers = shards[shards[:, 0] > 0]
    return filled


def cut_evenly(count: int, row_bytes: int) -> Numbers:
    """Likewise, for records of one size."""
    number = min(max(-(-count * row_bytes // SHARD_BYTES), 1), count)
    counts = np.diff([count * shard // max(number, 1) for shard in range(number + 1)]).astype(np.int64)
    return np.stack([counts, counts * row_bytes], axis=1)


def distinct(shards: Numbers) -> Numbers:
    """Each once, in the order in which they first come."""
    # In a long shuffled run they have all come early on, which is quick to check.
    if len(shards) > _EARLY:
        early = distinct(shards[:_EARLY])
        if len(early) == np.count_nonzero(np.bincount(shards)):
            return early
    firsts = np.full(shards.max(initial=0) + 1, len(shards))
    np.minimum.at(firsts, shards, np.arange(len(shards)))
    found: Numbers = shards[np.sort(firsts[firsts < len(shards)])]
    return found


@dataclass(frozen=True, eq=False)
class Layout:
    """A dataset's shards in order: the record that each starts at, then the count; and their bytes.

    `is_cached`: they must be fetched or decompressed, so each has an owner that holds it while it is needed.
    """

    bounds: Numbers
    sizes: Numbers
    is_cached: bool

    @classmethod
    def of(cls, shards: Numbers, is_cached: bool = False) -> Self:
        return cls(offsets_of(shards[:, 0]), shards[:, 1].copy(), is_cached)

    @classmethod
    def of_files(cls, files: Sequence[FileSummary]) -> Self:
        shards = np.frombuffer(b"".join(file.shards for file in files), "<i8").reshape(-1, 2)
        return cls.of(shards, any(file.is_cached for file in files if file.count))

    @property
    def count(self) -> int:
        return int(self.bounds[-1])

    @functools.cached_property
    def nbytes(self) -> int:
        return int(self.sizes.sum())

    @property
    def stored_count(self) -> int:
        """Spans are in the numbers of the stored records, which a subset's own differ from."""
        return self.count

    def records_at(self, places: Numbers) -> Numbers:
        """From places that count the records shard after shard, as `bounds` do."""
        return places

    def spans_between(self, start: int, stop: int) -> Numbers:
        """Rows of (first, end) that hold these records."""
        return np.array([[start, stop]], np.int64)

    def shards_of(self, records: Numbers) -> Numbers:
        return located(self.bounds, records)

    def spans_of(self, shards: Numbers) -> Numbers:
        return np.stack([self.bounds[shards], self.bounds[shards + 1]], axis=1)

    def overlapping(self, spans: Numbers) -> Numbers:
        """The shards that rows of (first record, end) touch, each once, in the order of the rows."""
        firsts, lasts = self.shards_of(spans[:, 0]), self.shards_of(spans[:, 1] - 1)
        return distinct(ranges(firsts, lasts + 1 - firsts))
