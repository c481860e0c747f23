"""Reads a table of arrays of which some are chunked. Their chunks are cached shards."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from workers.columns.buffers import Allocate, Memory
from workers.columns.column import Numbers, located
from workers.common.errors import DataError, RowError
from workers.native import kernels
from workers.orders.layout import SHARD_BYTES, Layout
from workers.readers.arrays import ArrayTable
from workers.readers.base import Reader
from workers.readers.shard_cache import Pin, ShardCache
from workers.schema.conform import Stored
from workers.schema.schema import Schema, Selection


def chunked_layout(table: ArrayTable) -> Layout:
    """A shard is one or more whole chunks of the largest array."""
    chunk = max(table.chunked.values(), key=lambda array: array.nbytes).chunk_rows
    row_bytes = table.nbytes // table.count
    counts = np.diff(
        [*range(0, table.count, chunk * max(SHARD_BYTES // (chunk * row_bytes), 1)), table.count]
    )
    return Layout.of(np.stack([counts, counts * row_bytes], axis=1), is_cached=True)


class _Shard(NamedTuple):
    arrays: dict[str, Memory]

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.arrays.values()))


class Chunks(ShardCache[_Shard]):
    def __init__(self, table: ArrayTable) -> None:
        super().__init__(chunked_layout(table))
        self._arrays = table.chunked

    def _load(self, shard: int, wanted: Hashable) -> _Shard:
        start, stop = self.layout.bounds[shard : shard + 2].tolist()
        arrays = {name: self._arrays[name] for name in cast(frozenset[str], wanted)}
        return _Shard(
            {
                name: each.bytes_between(start * each.row_bytes, stop * each.row_bytes)
                for name, each in arrays.items()
            }
        )


class ChunkedReader(Reader):
    def __init__(self, table: ArrayTable, chunks: Chunks) -> None:
        self._table, self._chunks = table, chunks

    def describe(self, selection: Selection) -> Schema:
        return self._table.describe(selection)

    def pin(self, schema: Schema, records: Numbers, upcoming: Numbers) -> list[Pin]:
        return [self._chunks.pin(records, upcoming, self._wanted(schema))]

    def stored(self, schema: Schema, records: Numbers, allocate: Allocate) -> dict[str, Stored]:
        wanted = self._wanted(schema)
        others = replace(schema, fields=tuple(spec for spec in schema.fields if spec.source not in wanted))
        stored, shards = self._table.stored(others, records, allocate), self._chunks.get(records, wanted)
        firsts = self._chunks.layout.bounds[sorted(shards)]
        sources = located(firsts, records)
        for name in wanted:
            array, data = (
                self._table.chunked[name],
                [shards[number].arrays[name] for number in sorted(shards)],
            )
            out = allocate(len(records) * (width := array.row_bytes))
            kernels.take_rows(data, width, sources, records - firsts[sources], [0], [width], [out])
            stored[name] = array.stored(out.view(array.item_type), len(records))
        return stored

    def place(self, bad_row: RowError, record: int) -> DataError:
        return self._table.place(bad_row, record)

    def _wanted(self, schema: Schema) -> frozenset[str]:
        return frozenset(spec.source for spec in schema.fields) & frozenset(self._table.chunked)
