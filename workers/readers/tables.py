"""Containers that store columns, along with their names and types."""

import weakref
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Numbers
from workers.common.errors import ConfigError, DataError, RowError
from workers.io.content import Content
from workers.protocol.catalog import Index
from workers.readers.base import Reader
from workers.readers.blocks import DEFAULTS, Block, Loaded, Reading, Rows, Wanted
from workers.readers.file_shards import FileShards
from workers.readers.files import CatalogFiles
from workers.readers.mapped_files import MappedFiles
from workers.readers.shard_cache import Pin
from workers.readers.table_schema import describe
from workers.schema.conform import Stored
from workers.schema.row_major import row_major
from workers.schema.schema import Schema, Selection


@dataclass(frozen=True)
class TableContainer:
    """`load` gives one or more blocks that cover the rows."""

    name: str
    recognises: Callable[[Content], bool]
    index: Callable[[Content], Index]
    load: Callable[[Content, Index, range, Wanted], Rows]

    def reader(self, files: CatalogFiles) -> Reader:
        return TableReader(self, files)


class _TableShards(FileShards[Rows]):
    def _load(self, shard: int, wanted: Hashable) -> Rows:
        rows = super()._load(shard, wanted)
        blocks = [Block(block.first, *row_major(block.parts, self.pool.allocate)) for block in rows.blocks]
        return rows._replace(blocks=blocks)


class TableReader(Reader):
    def __init__(self, container: TableContainer, files: CatalogFiles) -> None:
        self._container = container
        self._files = files
        self._shards = _TableShards(files, container.load) if files.catalog.is_cached else None
        self._readings: weakref.WeakKeyDictionary[Schema, Reading] = weakref.WeakKeyDictionary()
        whole_files: dict[int, Rows] = {}

        def attach(number: int, content: Content, index: Index) -> None:
            whole_files[number] = container.load(content, index, range(index.count), DEFAULTS)

        self._whole_files, self._mapped = whole_files, MappedFiles(files, attach, whole_files.pop)

    def describe(self, selection: Selection) -> Schema:
        if selection.payload is not None:
            raise ConfigError(f"{self._container.name} files say what they hold. Leave out message=.")
        return describe(self._container.name, selection.fields, self._sample, self.place)

    def pin(self, schema: Schema, records: Numbers, upcoming: Numbers) -> list[Pin]:
        self._mapped.read_ahead.ask(upcoming)
        return [self._shards.pin(records, upcoming, self._reading(schema).wanted)] if self._shards else []

    def stored(self, schema: Schema, records: Numbers, allocate: Allocate) -> dict[str, Stored]:
        reading = self._reading(schema)
        loaded = self._loaded(records, reading.wanted)
        if schema.takes_all:
            self._refuse_other_columns(loaded, records, frozenset(reading.targets))
        if self._shards:
            return reading.taken(loaded, records, allocate)
        with self._mapped.read_ahead.watching():
            return reading.taken(loaded, records, allocate)

    def place(self, bad_row: RowError, record: int) -> DataError:
        return self._files.place(bad_row, record)

    def _reading(self, schema: Schema) -> Reading:
        if schema not in self._readings:
            self._readings[schema] = Reading(schema)
        return self._readings[schema]

    def _sample(self, wanted: Wanted) -> tuple[Numbers, Loaded]:
        if self._shards:
            records, shards = self._shards.sample(wanted)
            return records, self._by_file(shards, self._shards.layout.bounds)
        records = self._files.to_sample()
        if len(records):
            try:
                return records, self._loaded(records, wanted)
            except RowError as bad_row:
                raise self.place(bad_row, records[bad_row.row]) from None
        loaded = []
        for number in [number for number, file in enumerate(self._files.catalog.files) if file.container][:1]:
            with self._files.opened(number) as (content, index):
                loaded.append((0, self._container.load(content, index, range(0), wanted)))
        return records, loaded

    def _loaded(self, records: Numbers, wanted: Wanted) -> Loaded:
        if self._shards:
            return self._by_file(self._shards.get(records, wanted), self._shards.layout.bounds)
        numbers = self._files.files_of(records)
        with self._mapped.attached(numbers):
            return [(int(self._files.starts[n]), self._whole_files[n]) for n in np.unique(numbers).tolist()]

    def _by_file(self, shards: dict[int, Rows], bounds: Numbers) -> Loaded:
        numbers = sorted(shards)
        starts = self._files.starts[self._files.files_of(bounds[numbers])].tolist()
        return [(start, shards[number]) for start, number in zip(starts, numbers, strict=True)]

    def _refuse_other_columns(self, loaded: Loaded, records: Numbers, known: frozenset[str]) -> None:
        for start, rows in loaded:
            if not known.issuperset(rows.defaults):
                row = int((self._files.files_of(records) == self._files.file_of(start)).argmax())
                check_no_other_columns(rows, known, row)


def check_no_other_columns(rows: Rows, known: Collection[str], row: int) -> None:
    if others := [name for name in rows.defaults if name not in known and rows.has_values(name)]:
        raise RowError(
            row,
            "is a column that the files sampled for the schema lack. List what to read in fields=, "
            "and give this one, if you want it, a Field with a dtype and a default.",
            others[0],
        )
