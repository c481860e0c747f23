"""Gives each field of `Dataset.decode` its stored value: another field's, or the bytes of a named file."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from workers.codecs.file import File
from workers.columns.buffers import Allocate
from workers.columns.column import Column, Numbers
from workers.columns.random import Rows
from workers.common.errors import ConfigError, DataError, RowError
from workers.common.limits import Limits
from workers.io import folders
from workers.io.files import threads_for
from workers.io.named_files import FilePart, read_files
from workers.io.stores.base import Url
from workers.io.untrusted_paths import Locator
from workers.ops.base import DERIVED, Context, Names, Op, Resolver, Transform
from workers.protocol.messages import Result
from workers.schema.field import Field, ItemType
from workers.schema.objects import objects_column
from workers.schema.schema import FieldSpec, Schema

_FILE_BYTES = 128 << 10  # a guess, which the first chunks correct


@dataclass(frozen=True, eq=False, kw_only=True)
class Fetch(Transform):
    """`sources` has, for each field that it adds or replaces, a `File` or the name of a child's field.

    The files of the fields that are `unread` are only located, for a codec that reads what it needs of them.
    """

    phase = "read"

    sources: dict[str, str | File]
    limits: Limits
    unread: tuple[str, ...] = ()
    files_at_once: int = field(default=1, metadata=DERIVED)

    @property
    def threads(self) -> int:
        return self.files_at_once

    def passes_on(self, names: Collection[str]) -> bool:
        return self.sources.keys().isdisjoint(names)

    def described(self, resolver: Resolver) -> Op:
        given, files = self.child.schema, [each for each in self.sources.values() if isinstance(each, File)]
        specs = {spec.name: spec for spec in given.fields}
        specs |= {
            name: _spec(name, source, given, name in self.unread) for name, source in self.sources.items()
        }
        decoded = {name: extras for name, extras in given.decoded.items() if name not in self.sources}
        schema = Schema(tuple(specs.values()), given.row_bytes + _FILE_BYTES * len(files), decoded=decoded)
        folders_read = [each for file in files for each in (self._first_root(file), *file.allow)]
        return replace(self, schema=schema, files_at_once=threads_for(filter(None, folders_read)))

    def _first_root(self, file: File) -> str | None:
        """Raises for a root that isn't there, which would make every record a bad one."""
        records = np.arange(min(self.count, 1))
        beside: str | None = next(iter(self.child.folders_of(file.column, records)), None)
        if file.root and not isinstance(file.root, Url) and not os.path.isdir(file.root):
            near = beside and folders.below(beside, os.path.relpath(file.root))
            is_meant = near and (isinstance(near, Url) or os.path.isdir(near))
            advice = f"Did you mean {str(near)!r}?" if is_meant else "Check the path."
            raise ConfigError(f"root is {file.root!r}, and there is no such folder. {advice}")
        return file.root or beside

    def for_workers(self, names: Names) -> Op:
        if names is None:
            return super().for_workers(None)
        if not (sources := {name: each for name, each in self.sources.items() if name in names}):
            return self.child.for_workers(names)
        needed = {name for name in names if name not in sources}
        needed |= {name for source in sources.values() for name in _inputs(source)}
        child = self.child.for_workers(needed)
        return replace(self, children=(child,), schema=self.schema.only(names), sources=sources)

    def cache_terms(self) -> object:
        return self.sources

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        read = context.read(self.child, rows, allocate)
        count, error, columns = read.rows, read.error, dict(read.columns)
        fetched: dict[tuple[File, bool], str] = {}
        for name, source in self.sources.items():
            if not read.columns.keys() >= set(_inputs(source)):  # a record that is read alone may lack it
                columns.pop(name, None)
            elif isinstance(source, str):
                columns[name] = read.columns[source]
            elif (first := fetched.setdefault((source, name in self.unread), name)) != name:
                columns[name] = columns[first]
            else:
                parts, bad_value = self._parts(source, read.columns, rows.records[:count])
                if name in self.unread:
                    columns[name], bad_file = objects_column(parts), None
                else:
                    columns[name], bad_file = read_files(parts, allocate, self.limits)
                if bad_row := bad_file or bad_value:
                    bad_row.field, count = source.column, bad_row.row
                    error = self.located(bad_row, rows, context)
        kept = [spec.name for spec in self.schema.columns if spec.name in columns]
        return Result({name: columns[name].head(count) for name in kept}, count, error)

    def _parts(
        self, file: File, columns: dict[str, Column], records: Numbers
    ) -> tuple[list[FilePart], RowError | None]:
        """Up to the first value that names nothing which may be read, with its error."""

        def values(given: str | int | None) -> list[Any]:
            if not isinstance(given, str):
                return [given] * len(records)
            if (column := columns[given].head(len(records))).string_offsets is None:
                return list(column.values.tolist())
            return list(map(os.fsdecode, column.byte_strings()))

        roots = [file.root] * len(records) if file.root else self.child.folders_of(file.column, records)
        rows = zip(values(file.column), roots, values(file.offset), values(file.length), strict=True)
        locator, parts = Locator(file.allow), list[FilePart]()
        for value, root, offset, length in rows:
            if value == "":
                return parts, RowError(len(parts), "is empty, so it names no file. Filter such records out.")
            try:
                parts.append(FilePart(locator.locate(f"{value}{file.suffix}", root), offset or 0, length))
            except DataError as error:
                return parts, RowError(len(parts), error.args[0])
        return parts, None


def _inputs(source: str | File) -> list[str]:
    return [source] if isinstance(source, str) else source.inputs


def _spec(name: str, source: str | File, given: Schema, is_unread: bool) -> FieldSpec:
    if isinstance(source, str):
        return replace(given[source], name=name)
    for each in source.inputs:
        spec, is_path = given[each], each == source.column
        is_number = isinstance(spec.dtype, np.dtype) and spec.dtype.kind in "iu"
        if spec.shape or not (is_number or (is_path and spec.dtype in (str, bytes))):
            needed = "one path or id" if is_path else "one whole number"
            raise ConfigError(f"File reads {each!r}, which is {spec.field}. Name a field with {needed}.")
    kind: ItemType = object if is_unread else bytes
    return FieldSpec(
        name,
        Field(source.column, dtype=kind, shape=()),
        source.column,
        kind,
        kind,
        (),
        is_file_part=is_unread,
    )
