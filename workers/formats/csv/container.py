"""The container of CSV, and its reader. Files may differ in their separators and in their columns' order."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Column, Numbers, gather, offsets_of
from workers.common.errors import ConfigError, DataError, FileError, RowError
from workers.formats.csv.dialect import is_csv
from workers.formats.csv.index import index_csv
from workers.formats.csv.parse import parse
from workers.formats.csv.table import Kind, Table, common_kind
from workers.io.content import Content
from workers.native import kernels
from workers.protocol.catalog import Index
from workers.readers.base import Reader
from workers.readers.files import CatalogFiles
from workers.readers.framed import FramedReader
from workers.readers.text import TextContainer
from workers.schema.casts import convert
from workers.schema.common_types import asked_as, by_source
from workers.schema.conform import Stored
from workers.schema.field import Field, ItemType
from workers.schema.infer import check_sources, golden_places, infer_schema
from workers.schema.schema import FieldSpec, Schema, Selection

_FILES_SAMPLED = 32


class _Csv(TextContainer):
    takes_payloads = False

    def index(self, content: Content) -> Index:
        return index_csv(content)

    def locate(self, index: Index, record: int) -> tuple[int | None, int | None]:
        return super().locate(replace(index, blob=Table.split(index.blob)[1]), record)

    def reader(self, files: CatalogFiles) -> Reader:
        return _CsvReader(self, files)


class _CsvReader(FramedReader):
    def __init__(self, container: _Csv, files: CatalogFiles) -> None:
        super().__init__(container, files)
        self._tables: dict[int, Table] = {}  # by file

    def describe(self, selection: Selection) -> Schema:
        """From the indexes, which have seen every row of their files."""
        if selection.payload is not None:
            raise ConfigError("csv files say what they hold. Leave out message=.")
        files = self._files.catalog.files
        numbers = [n for n, file in enumerate(files) if file.count] or [
            n for n, file in enumerate(files) if file.container
        ]
        kinds: dict[str, set[Kind]] = {}
        doubts: dict[str, str] = {}
        for place in sorted(golden_places(len(numbers), _FILES_SAMPLED)):
            for name, places in _places(table := self._table_of(numbers[place])).items():
                kinds.setdefault(name, set()).update(table.kinds[each] for each in places)
                if doubt := table.doubts[places[0]]:
                    doubts.setdefault(name, f"{files[numbers[place]].path} has {doubt}")
        fields = selection.fields or {name: Field(name) for name in kinds}
        check_sources(fields, list(kinds), may_be_unseen=len(numbers) > _FILES_SAMPLED)
        nothing = {
            source: _absent(0, _stored_type(source, common_kind(kinds.get(source, set())), each))
            for source, each in by_source(fields.values()).items()
        }
        samples = {
            name: Stored(column, is_text=column.string_offsets is not None)
            for name, column in nothing.items()
        }
        schema = infer_schema("csv", fields, samples, takes_all=selection.fields is None)
        schema = replace(schema, note=_note(fields, doubts))
        row_bytes = sum(file.size for file in files) / max(self._files.catalog.count, 1)
        return replace(schema, row_bytes=row_bytes * len(fields) / max(len(kinds), 1) + 16 * len(fields))

    def stored(self, schema: Schema, records: Numbers, allocate: Allocate) -> dict[str, Stored]:
        specs, spans = by_source(schema.fields), self.payloads(records)
        groups = self._groups(records)
        parts = []
        for table, rows in groups:
            try:
                if len(groups) == 1:
                    parts.append(_columns(spans, table, specs, schema.takes_all, allocate))
                else:
                    parts.append(
                        _columns(gather([spans], rows, fresh), table, specs, schema.takes_all, fresh)
                    )
            except RowError as bad_row:
                raise RowError(rows[bad_row.row], bad_row.problem, bad_row.field) from None
        if len(parts) < 2:
            return {
                name: Stored(parts[0][name] if parts else _absent(0, specs[name][0].stored)) for name in specs
            }
        order = np.argsort(np.concatenate([rows for _, rows in groups]))
        return {
            name: Stored(gather([_with_valid(part[name]) for part in parts], order, allocate))
            for name in specs
        }

    def _groups(self, records: Numbers) -> list[tuple[Table, Numbers]]:
        """The rows that can be parsed together."""
        files, alike = self._files.files_of(records), dict[Table, list[int]]()
        for number in self._files.distinct_files_of(records).tolist():
            try:
                alike.setdefault(self._table_of(number), []).append(number)
            except DataError as error:
                raise FileError(int((files == number).argmax()), error) from None
        if len(alike) == 1:
            return [(table, np.arange(len(records))) for table in alike]
        return [(table, np.flatnonzero(np.isin(files, numbers))) for table, numbers in alike.items()]

    def _table_of(self, number: int) -> Table:
        if number not in self._tables:
            self._tables[number] = Table.split(self._files.index(number).blob)[0]
        return self._tables[number]


def _note(fields: Mapping[str, Field], doubts: Mapping[str, str]) -> str:
    names = [each.source for each in fields.values() if each.dtype is None and each.source in doubts]
    if not names:
        return ""
    others = f" So are {len(names) - 1:,} more." if len(names) > 1 else ""
    return (
        f"{doubts[names[0]]}, so the column {names[0]!r} is read as text, though most of it looks like "
        f"numbers.{others} Correct the file, or give its Field a dtype: str, or a type of number."
    )


def _places(table: Table) -> dict[str, list[int]]:
    """By name. A column with no name is called as pandas calls it, unless it has no values either."""
    places: dict[str, list[int]] = {}
    for number, name in enumerate(table.names):
        if name or table.kinds[number] != "empty":
            places.setdefault(name or f"Unnamed: {number}", []).append(number)
    return places


def _stored_type(source: str, kind: Kind, fields: list[Field]) -> ItemType:
    """A field's dtype says how to parse the text."""
    if any(field.dtype is object for field in fields):
        raise ConfigError(f"{source!r} is a column of CSV, which has no objects. Leave out its dtype.")
    types = set[Any]()
    for field in fields:
        if field.base:
            types.add(bytes)
        elif isinstance(field.dtype, np.dtype):
            is_flag = kind == "bool" or (kind == "empty" and field.dtype.kind == "b")
            types.add(np.dtype("bool" if is_flag else asked_as([field.dtype])))
        elif field.dtype is None and kind == "empty" and not isinstance(field.default, str | bytes | None):
            types.add(np.dtype(np.asarray(field.default).dtype))
        else:
            types.add(bytes if field.dtype or kind in ("empty", "text") else np.dtype(kind))
    if len(types) > 1 and any(each is bytes for each in types):
        raise ConfigError(f"fields reads {source!r} both as text and as numbers. Keep one of the ways.")
    stored: ItemType = types.pop() if len(types) == 1 else np.dtype("float64")
    return stored


def _columns(
    spans: Column, table: Table, specs: Mapping[str, list[FieldSpec]], takes_all: bool, allocate: Allocate
) -> dict[str, Column]:
    places = _places(table)
    for name in (name for name in places if takes_all and name not in specs):
        raise RowError(
            0, "is a column that the files sampled for the schema lack. List what to read in fields=.", name
        )
    types = {
        places[name][0]: _parsed_type(table, places[name], specs[name][0]) for name in specs if name in places
    }
    parsed, columns = parse(spans, table, types, allocate), {}
    for name, (spec, *_) in specs.items():
        if name not in places:
            columns[name] = _absent(len(spans), spec.stored)
        elif spec.stored is bytes:
            columns[name] = (
                parsed[places[name][0]]
                if spec.default is None or spec.field.base
                else _empty_as_missing(parsed[places[name][0]])
            )
        else:
            try:
                columns[name] = convert(parsed[places[name][0]], spec.stored, allocate)
            except RowError as bad_row:
                raise RowError(bad_row.row, bad_row.problem, name) from None
    return columns


def _parsed_type(table: Table, places: list[int], spec: FieldSpec) -> str:
    if len(places) > 1:
        problem = "is the name of several columns. Rename one in the header, or leave it out of fields=."
        raise RowError(0, problem, spec.source)
    if spec.stored is bytes:
        return "large_string"
    kind, stored = table.kinds[places[0]], str(spec.stored)
    if not spec.has_given_dtype and (common := common_kind({kind, stored})) != stored:  # type: ignore[arg-type]
        problem = f"holds {kind} in this file, but {stored} in the files sampled for the schema"
        raise RowError(
            0, f"{problem}. Give its Field dtype={'str' if common == 'text' else common!r}.", spec.source
        )
    return kind if kind in ("bool", "float64") else stored


def _absent(count: int, stored: ItemType) -> Column:
    offsets, valid = np.zeros(count + 1, np.int64), np.zeros(count, bool)
    if isinstance(stored, np.dtype):
        return Column(np.zeros(0, stored), offsets, valid=valid)
    return Column(fresh(0), offsets, np.zeros(1, np.int64), valid=valid)


def _empty_as_missing(text: Column) -> Column:
    assert text.string_offsets is not None
    valid = np.diff(text.string_offsets) > 0
    return Column(text.values, offsets_of(valid), text.string_offsets[np.append(True, valid)], valid=valid)


def _with_valid(column: Column) -> Column:
    return replace(column, valid=np.ones(len(column), bool)) if column.valid is None else column


CSV = _Csv("csv", kernels.Framing.WHOLE_FILE, is_csv, lambda payloads: [])
