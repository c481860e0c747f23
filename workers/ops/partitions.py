"""Files in Hive's partition folders, such as `year=2024/`, whose names give columns."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

import numpy as np

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Column, Numbers, gather, located, offsets_of, strings_column
from workers.columns.random import Rows
from workers.common.errors import ConfigError
from workers.indexing.catalogs import catalog_of
from workers.io.folders import key_of
from workers.ops.base import DERIVED, Context, Op, Resolver
from workers.ops.files import Files
from workers.protocol.catalog import FileSummary
from workers.protocol.messages import Result
from workers.protocol.results import up_to_error
from workers.readers.shard_cache import Pin
from workers.schema.common_types import asked_as
from workers.schema.conform import Stored, conform, conform_all, conform_one
from workers.schema.defaults import with_default
from workers.schema.field import Field, ItemType
from workers.schema.infer import golden_places, infer_schema
from workers.schema.python_values import records_in
from workers.schema.schema import FieldSpec, Schema

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile("0|-?[1-9][0-9]{0,17}")
_BOOLEAN = re.compile("true|false", re.IGNORECASE)
_TABLES = ("parquet", "arrow", "jsonl", "json", "csv")  # whose default fields include them
_MOST_CHECKED = 16  # partitions, since each costs a sample


def partition_of(path: str, depth: int = 0) -> dict[str, str | None]:
    """The values in its folders' names, below the first `depth` of those."""
    steps = (step.partition("=") for step in key_of(path).split("/")[depth:-1])
    return {
        unquote(key): None if value == _NULL else unquote(value) for key, sign, value in steps if key and sign
    }


def partition_fields(paths: Iterable[str]) -> dict[str, Field]:
    """By key. Those with nulls have a default, so that they don't stop a dataset that has no use for them."""
    partitions = [partition_of(path) for path in paths]
    fields = {}
    for key in dict.fromkeys(key for each in partitions for key in each):
        values = {each.get(key) for each in partitions}
        given = values - {None}
        is_whole, is_flag = (
            all(pattern.fullmatch(str(value)) for value in given) for pattern in (_INTEGER, _BOOLEAN)
        )
        dtype = "int64" if is_whole else bool if is_flag else str
        fields[key] = Field(key, dtype=dtype, default=("" if dtype is str else 0) if None in values else None)
    return fields


@dataclass(frozen=True, eq=False, kw_only=True)
class PartitionedFiles(Files):
    """`known` has a field for each key in its paths. `defaults` are those below the folder that was named.

    `in_folders` are the sources that it takes from the paths, since the files don't store them.
    """

    known: dict[str, Field]
    defaults: tuple[str, ...]
    in_folders: frozenset[str] = field(default=frozenset(), metadata=DERIVED)
    is_partly_stored: bool = field(default=False, metadata=DERIVED)  # so some files have columns to pass over

    def inferred(self, resolver: Resolver) -> Op:
        if (given := self.selection.fields) is None:
            stored = super().inferred(resolver).schema
            taken = {spec.source.partition(".")[0] for spec in stored.fields}
            keys = self.defaults if self.catalog.container in _TABLES else ()
            own = {
                key: self.known[key]
                for key in keys
                if key not in taken or self._is_in_folders(Field(key), resolver)
            }
        else:
            own = {name: each for name, each in given.items() if self._is_in_folders(each, resolver)}
            others = {name: each for name, each in given.items() if name not in own}
            files = replace(self, selection=replace(self.selection, fields=others))
            stored = Files.inferred(files, resolver).schema if others else Schema((), 0.0)
        specs = {spec.name: spec for spec in (*stored.fields, *self._specs(own))}
        schema = replace(stored, fields=tuple(specs[name] for name in given or specs))
        sources = frozenset(each.source for each in own.values())
        is_partly_stored = any(spec.source in sources for spec in stored.fields)
        return replace(self, schema=schema, in_folders=sources, is_partly_stored=is_partly_stored)

    def _is_in_folders(self, wanted: Field, resolver: Resolver) -> bool:
        """Some writers store it in the files as well, and then those are read."""

        def is_stored(files: list[FileSummary]) -> bool:
            selection = replace(self.selection, fields={key: Field(key, dtype=wanted.dtype)})
            try:
                resolver.describe(
                    replace(self, indexed=catalog_of(tuple(files), self.opening), selection=selection)
                )
            except ConfigError as error:
                return f"no field {key!r}" not in str(error)
            return True

        if (key := str(wanted.source)) not in self.known:
            return False
        by_value: dict[str | None, list[FileSummary]] = {}
        outside: list[FileSummary] = []
        for file in (file for file in self.catalog.files if file.count):
            partition = partition_of(file.path)
            (by_value.setdefault(partition[key], []) if key in partition else outside).append(file)
        groups = list(by_value.values())
        if groups and all(is_stored(groups[number]) for number in golden_places(len(groups), _MOST_CHECKED)):
            return False
        if outside and is_stored(outside):
            if not groups:
                return False
            raise ConfigError(
                f"{key!r} is in the name of the folder of {groups[0][0].path}, but is stored in "
                f"{outside[0].path}. Make a Dataset of each kind of file, and concat them."
            )
        return True

    def _specs(self, fields: dict[str, Field]) -> tuple[FieldSpec, ...]:
        specs: tuple[FieldSpec, ...] = ()
        for name, each in fields.items():
            known = self.known[each.source]
            if each == known and each.default is not None and self.default is not None:
                each = replace(each, default=None)
            sample = {
                each.source: Stored(_column([], kind := _stored_type(known, each)), is_text=kind is bytes)
            }
            specs += infer_schema("", {name: each}, sample, takes_all=False).fields
        return specs

    def records_of_paths(self, fields: dict[str, Field]) -> list[dict[str, Any]]:
        """One for each, with the values that its folders give to these fields. It opens nothing."""
        specs = with_default(Schema(self._specs(fields), 0.0), self.default).fields
        stored = _values(self.paths, specs)
        columns = {spec.name: conform(Stored(stored[spec.name]), spec, fresh) for spec in specs}
        return records_in(columns, specs, range(len(self.paths)))

    @functools.cached_property
    def _by_file(self) -> tuple[Numbers, dict[str, Column]]:
        files, specs = (
            self.catalog.files,
            [each for each in self.schema.fields if each.source in self.in_folders],
        )
        return offsets_of([file.count for file in files]), _values([file.path for file in files], specs)

    @functools.cached_property
    def _stored_schema(self) -> Schema:
        specs = tuple(spec for spec in self.schema.fields if spec.source not in self.in_folders)
        return replace(
            self.schema, fields=specs, takes_all=self.schema.takes_all and not self.is_partly_stored
        )

    def cache_terms(self) -> object:
        terms = super().cache_terms()
        return (
            (terms, [partition_of(file.path) for file in self.catalog.files]) if self._by_file[1] else terms
        )

    def identity_of(self, file: FileSummary) -> str:
        return f"{super().identity_of(file)} {partition_of(file.path)}"

    def pin(self, records: Numbers, upcoming: Numbers, context: Context) -> list[Pin]:
        schema = self._stored_schema
        return self.reader(context).pin(schema, records, upcoming) if schema.fields else []

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        (starts, by_file), allows_missing = self._by_file, context.request.allows_missing
        read = Result({}, len(rows))
        if self._stored_schema.fields:
            read = self.reader(context).read(self._stored_schema, rows.records, allocate, allows_missing)

        def make(count: int) -> dict[str, Column]:
            columns = {name: column.head(count) for name, column in read.columns.items()}
            fit = conform_one if allows_missing and count else conform_all
            files = located(starts, rows.records[:count])
            for name, column in by_file.items():
                spec = self.schema[name]
                columns |= fit({spec.source: Stored(gather([column], files, fresh))}, [spec], allocate)
            return columns

        return up_to_error(make, read.rows, lambda bad_row: self.located(bad_row, rows, context), read.error)


def _values(paths: Iterable[str], specs: Iterable[FieldSpec]) -> dict[str, Column]:
    partitions = [partition_of(path) for path in paths]
    return {
        spec.name: _column([each.get(spec.source) for each in partitions], spec.stored, spec.source)
        for spec in specs
    }


def _stored_type(known: Field, field: Field) -> ItemType:
    """A field's dtype says how to parse the text."""
    dtype = known.dtype if field.dtype is None else field.dtype
    if not isinstance(dtype, np.dtype) or field.base:
        return bytes
    return np.dtype("bool" if str(known.dtype) == "bool" else asked_as([dtype]))


def _column(values: list[str | None], stored: ItemType, key: str = "") -> Column:
    valid, given = (
        np.array([each is not None for each in values], bool),
        [each for each in values if each is not None],
    )
    if not isinstance(stored, np.dtype):
        column = strings_column([each.encode(errors="backslashreplace") for each in given])
    else:
        parse: Any = {"b": lambda text: text.lower() == "true", "f": float}.get(stored.kind, int)
        try:
            column = Column(np.array(list(map(parse, given)), stored), np.zeros(1, np.int64))
        except (ValueError, OverflowError) as error:
            raise ConfigError(
                f"The partition column {key!r} isn't {stored}: {error}. Give it another dtype."
            ) from None
    return replace(column, offsets=offsets_of(valid), valid=valid)
