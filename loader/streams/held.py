"""The records that a lane has at hand, and the rows that they make."""

import zlib
from typing import NamedTuple

import numpy as np

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Column, Flags, Numbers
from workers.ops.pack import Pack
from workers.orders.packing import cut_rows, fit_rows
from workers.protocol.blocks import ORIGINS, origins_in, rows_taken
from workers.schema.packed import packed_columns


class Documents(NamedTuple):
    """Row i is made of the records whose origins are from bounds[i] to bounds[i + 1]. It has `items`."""

    bounds: Numbers
    origins: Numbers
    items: Numbers


class Held:
    """The first `skipped` items of its records were in earlier rows. It makes `rows` whole ones."""

    def __init__(self, columns: dict[str, Column], pack: Pack | None, skipped: int = 0) -> None:
        self.columns, self._pack, self._skipped = columns, pack, skipped
        self.origins = origins_in(columns)
        self.lengths = (
            columns[pack.name].lengths(pack.specs[0].shape, 0)
            if pack
            else np.ones(len(self.origins), np.int64)
        )
        self.items = int(self.lengths.sum()) - skipped
        self.rows = self.items
        if pack and pack.method == "concat":
            self._segments, self.rows = (
                cut_rows(self.lengths, pack.length, skipped),
                self.items // pack.length,
            )
        elif pack:
            self._segments = fit_rows(self.lengths, pack.length)
            self.rows = self._segments.rows

    @property
    def check(self) -> int:
        return zlib.crc32(self.origins[:, 1:].tobytes() + self.lengths.tobytes())

    def taken(self, rows: Numbers, allocate: Allocate) -> tuple[dict[str, Column], Documents]:
        if self._pack is None:
            wanted = {name: column for name, column in self.columns.items() if name != ORIGINS}
            return rows_taken([wanted], rows, allocate), Documents(
                np.arange(len(rows) + 1), self.origins[rows], 0 * rows
            )
        segments = self._segments.taken(rows)
        columns = packed_columns(self.columns, self._pack.specs, segments, self._pack.length, allocate)
        return columns, Documents(segments.bounds, self.origins[segments.reads], segments.filled)

    def after(self, rows: int) -> "Held":
        """What is left once so many of its rows have gone."""
        if self._pack is None:
            return self._with(np.arange(rows, self.rows), 0)
        first = self._segments.bounds[rows]
        return self._with(
            np.unique(self._segments.reads[first:]), int(self._segments.starts[first:][:1].sum())
        )

    def without(self, is_omitted: Flags) -> "Held":
        if not is_omitted.any():
            return self
        return self._with(np.flatnonzero(~is_omitted), 0 if is_omitted[0] else self._skipped)

    def joined(self, following: "Held") -> "Held":
        if not self.items:
            return following
        rows = np.arange(len(self.origins) + len(following.origins))
        return Held(rows_taken([self.columns, following.columns], rows, fresh), self._pack, self._skipped)

    def _with(self, records: Numbers, skipped: int) -> "Held":
        return Held(rows_taken([self.columns], records, fresh), self._pack, skipped)
