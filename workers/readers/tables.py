"""Containers that store columns, along with their names and types."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Numbers, located
from workers.common.errors import ConfigError, DataError, RowError
from workers.io.content import Content
from workers.protocol.catalog import Index
from workers.readers.base import Reader
from workers.readers.files import CatalogFiles, MappedFiles
from workers.readers.shard_cache import Pin, ShardCache
from workers.schema.conform import Stored
from workers.schema.field import Field, ItemType
from workers.schema.infer import check_sources, infer_schema, with_step_lengths
from workers.schema.row_major import RowMajor, row_major, take_together
from workers.schema.schema import Schema, Selection
from workers.schema.take import ABSENT, Part, common_type, take


class Block(NamedTuple):
    """Adjacent rows of one file, from its row `first`. `parts` are the wanted columns that the file has."""

    first: int
    parts: dict[str, Part]
    moved: RowMajor | None = None

    @property
    def nbytes(self) -> int:
        places, size = (self.moved.places, self.moved.data.nbytes) if self.moved else ({}, 0)
        return size + sum(part.nbytes for name, part in self.parts.items() if name not in places)


class Rows(NamedTuple):
    """`names` are all of the file's columns, and `defaults` those that are read if fields= names none."""

    blocks: list[Block]
    names: Collection[str]
    defaults: Collection[str]

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self.blocks)


# Rows in the records' order, each with the record number at which its file starts.
_Loaded: TypeAlias = list[tuple[int, Rows]]


@dataclass(frozen=True)
class TableContainer:
    """`load` gives one or more blocks that cover the rows. Given no column names, it loads the defaults."""

    name: str
    recognises: Callable[[Content], bool]
    index: Callable[[Content], Index]
    load: Callable[[Content, Index, range, frozenset[str]], Rows]

    def load_to_cache(self, content: Content, index: Index, records: range, wanted: frozenset[str]) -> Rows:
        rows = self.load(content, index, records, wanted)
        return rows._replace(blocks=[Block(block.first, *row_major(block.parts)) for block in rows.blocks])

    def reader(self, files: CatalogFiles) -> Reader:
        return TableReader(self, files)


class TableReader(Reader):
    def __init__(self, container: TableContainer, files: CatalogFiles) -> None:
        self._container = container
        self._files = files
        self._shards = ShardCache(files, container.load_to_cache) if files.catalog.is_cached else None
        whole_files: dict[int, Rows] = {}

        def attach(number: int, content: Content, index: Index) -> None:
            whole_files[number] = container.load(content, index, range(index.count), frozenset())

        self._whole_files, self._mapped = whole_files, MappedFiles(files, attach, whole_files.pop)

    def describe(self, selection: Selection) -> Schema:
        if selection.payload is not None:
            raise ConfigError(f"{self._container.name} files say what they hold. Leave out message=.")
        asked_for = frozenset(str(field.source) for field in (selection.fields or {}).values())
        records, loaded = self._sample(asked_for)
        fields = selection.fields or {name: Field(name) for _, rows in loaded for name in rows.defaults}
        names = dict.fromkeys(name for _, rows in loaded for name in rows.names)
        check_sources(fields, list(names), may_be_unseen=True)
        blocks = [block for _, rows in loaded for block in rows.blocks]
        wanted = {name: Field(name) for block in blocks for name in block.parts}
        wanted |= {str(field.source): field for field in fields.values()}
        types = {
            name: common_type([block.parts.get(name, ABSENT) for block in blocks], field)
            for name, field in wanted.items()
        }
        try:
            sample = _taken(loaded, records, types, types.keys(), fresh)
        except RowError as bad_row:
            raise self.place(bad_row, records[bad_row.row]) from None
        if selection.fields is None:
            fields = with_step_lengths(fields, sample)
        return infer_schema(self._container.name, fields, sample, takes_all=selection.fields is None)

    def pin(self, schema: Schema, records: Numbers, upcoming: Numbers) -> list[Pin]:
        return [self._shards.pin(records, upcoming, _sources(schema))] if self._shards else []

    def stored(self, schema: Schema, records: Numbers, allocate: Allocate) -> dict[str, Stored]:
        loaded = self._loaded(records, _sources(schema))
        if schema.takes_all:
            self._refuse_other_columns(loaded, records, _sources(schema))
        types = {spec.source: spec.stored for spec in schema.fields}
        shaped = {spec.source for spec in schema.fields if spec.uses_stored_shape}
        return _taken(loaded, records, types, shaped, allocate)

    def place(self, bad_row: RowError, record: int) -> DataError:
        return self._files.place(bad_row, record)

    def _sample(self, wanted: frozenset[str]) -> tuple[Numbers, _Loaded]:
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

    def _loaded(self, records: Numbers, wanted: frozenset[str]) -> _Loaded:
        if self._shards:
            return self._by_file(self._shards.get(records, wanted), self._shards.layout.bounds)
        numbers = self._files.files_of(records)
        with self._mapped.attached(numbers):
            return [(int(self._files.starts[n]), self._whole_files[n]) for n in np.unique(numbers).tolist()]

    def _by_file(self, shards: dict[int, Rows], bounds: Numbers) -> _Loaded:
        numbers = sorted(shards)
        starts = self._files.starts[self._files.files_of(bounds[numbers])].tolist()
        return [(start, shards[number]) for start, number in zip(starts, numbers, strict=True)]

    def _refuse_other_columns(self, loaded: _Loaded, records: Numbers, known: frozenset[str]) -> None:
        for start, rows in loaded:
            if not known.issuperset(rows.defaults):
                raise RowError(
                    int((self._files.files_of(records) == self._files.file_of(start)).argmax()),
                    "is a column that the files sampled for the schema lack. List what to read in fields=, "
                    "and give this one, if you want it, a Field with a dtype and a default.",
                    next(name for name in rows.defaults if name not in known),
                )


def _sources(schema: Schema) -> frozenset[str]:
    return frozenset(spec.source for spec in schema.fields)


def _taken(
    loaded: _Loaded, records: Numbers, types: dict[str, ItemType], shaped: Collection[str], allocate: Allocate
) -> dict[str, Stored]:
    blocks = [block for _, rows in loaded for block in rows.blocks]
    firsts = np.array([start + block.first for start, rows in loaded for block in rows.blocks], np.int64)
    sources = located(firsts, records)
    rows = records - firsts[sources]
    unshaped = {name: item_type for name, item_type in types.items() if name not in shaped}
    together = take_together([block.moved for block in blocks], sources, rows, unshaped, allocate)

    def take_alone(name: str) -> Stored:
        parts = [block.parts.get(name, ABSENT) for block in blocks]
        return take(name, parts, sources, rows, types[name], allocate, with_dims=name in shaped)

    return {name: together.get(name) or take_alone(name) for name in types}
