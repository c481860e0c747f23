"""Stacks several fields into one, for a `Field` whose source is a list."""

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Column, Numbers, offsets_of
from workers.columns.random import Rows
from workers.common.errors import ConfigError, RowError
from workers.native import kernels
from workers.ops.base import Context, Names, Op, Resolver, Transform
from workers.protocol.messages import Result
from workers.protocol.results import up_to_error
from workers.schema.casts import convert
from workers.schema.defaults import default_row
from workers.schema.field import Field, ItemType, type_name
from workers.schema.schema import FieldSpec


def members_of(name: str, field: Field) -> dict[str, Field]:
    """What the child reads for a stacked field."""
    assert isinstance(field.source, tuple)
    shape = field.shape and field.shape[1:]
    if field.shape is not None and field.shape[:1] != (len(field.source),):
        raise ConfigError(
            f"Field {name!r} stacks {len(field.source):,} values, so begin its shape with that."
        )
    return {f"{name}[{source}]": replace(field, source=source, shape=shape) for source in field.source}


@dataclass(frozen=True, eq=False, kw_only=True)
class Stack(Transform):
    phase = "decode"

    stacked: dict[str, Field]

    def passes_on(self, names: Collection[str]) -> bool:
        return self.stacked.keys().isdisjoint(names)

    def described(self, resolver: Resolver) -> Op:
        given = self.child.schema
        owners = {member: name for name, each in self.stacked.items() for member in members_of(name, each)}
        names = dict.fromkeys(owners.get(spec.name, spec.name) for spec in given.fields)
        specs = tuple(self._spec(name) if name in self.stacked else given[name] for name in names)
        return replace(self, schema=replace(given, fields=specs))

    def _spec(self, name: str) -> FieldSpec:
        field = self.stacked[name]
        first, *_ = specs = [self.child.schema[each] for each in members_of(name, field)]
        for spec in specs:
            if spec.varies or spec.dtype is object:
                raise ConfigError(
                    f"Field {name!r} stacks {spec.source!r}, which has no fixed shape. Read it alone."
                )
            if (spec.shape, spec.is_string) != (first.shape, first.is_string):
                raise ConfigError(
                    f"Field {name!r} stacks {first.source!r}, which is {type_name(first.dtype)} of shape "
                    f"{first.shape}, and {spec.source!r}, which is {type_name(spec.dtype)} of shape "
                    f"{spec.shape}. Give it a dtype that suits both, or stack them apart."
                )
        types = [spec.delivered_type for spec in specs]
        dtype: ItemType = (bytes if bytes in types else str) if first.is_string else np.result_type(*types)
        shape = (len(specs), *first.shape)
        default = next((spec.field.default for spec in specs if spec.default is not None), None)
        spec = FieldSpec(
            name, replace(field, dtype=dtype, shape=shape, default=default), name, dtype, dtype, shape
        )
        return spec if default is None else replace(spec, default=default_row(default, spec))

    def for_workers(self, names: Names) -> Op:
        stacked = {name: each for name, each in self.stacked.items() if names is None or name in names}
        if not stacked:
            return self.child.for_workers(names)
        members = [member for name, each in stacked.items() for member in members_of(name, each)]
        child = self.child.for_workers(None if names is None else [*names, *members])
        return replace(self, children=(child,), schema=self.schema.only(names), stacked=stacked)

    @functools.cached_property
    def _members(self) -> dict[str, list[str]]:
        return {name: list(members_of(name, each)) for name, each in self.stacked.items()}

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        read = context.read(self.child, rows, context.scratch)

        def make(count: int) -> dict[str, Column]:
            columns = {name: column.head(count) for name, column in read.columns.items()}
            for name, members in self._members.items():
                # A record that is read alone may lack some, and then it lacks the whole.
                found = {each: columns.pop(each) for each in members if each in columns}
                if len(found) == len(members):
                    columns[name] = _stacked(found, self.schema[name], allocate)
            return columns

        return up_to_error(make, read.rows, lambda bad_row: self.located(bad_row, rows, context), read.error)


def _stacked(members: dict[str, Column], spec: FieldSpec, allocate: Allocate) -> Column:
    columns = list(members.values())
    count, size = len(columns[0]), math.prod(axis or 0 for axis in spec.shape)
    flags = [column.valid for column in columns if column.valid is not None]
    valid = np.logical_and.reduce(flags) if flags else None
    if not isinstance(spec.dtype, np.dtype):
        return replace(_stacked_strings(columns, size, allocate), valid=valid)
    values = allocate(count * size * spec.dtype.itemsize).view(spec.dtype)
    for number, (name, column) in enumerate(members.items()):
        try:
            converted = convert(column, spec.dtype, fresh).values
        except RowError as bad_row:
            raise RowError(bad_row.row, bad_row.problem, name) from None
        values.reshape(count, len(columns), size // len(columns))[:, number] = converted.reshape(
            count, size // len(columns)
        )
    return Column(values, np.arange(count + 1) * size, valid=valid)


def _stacked_strings(columns: list[Column], size: int, allocate: Allocate) -> Column:
    count, bounds = len(columns[0]), np.stack([cast(Numbers, each.string_offsets) for each in columns])
    shape = len(columns), count, size // len(columns)
    starts, sizes = (each.reshape(shape).swapaxes(0, 1).ravel() for each in (bounds[:, :-1], np.diff(bounds)))
    sources, offsets = np.tile(np.repeat(np.arange(len(columns)), shape[2]), count), offsets_of(sizes)
    kernels.gather(
        [each.values for each in columns], sources, starts, sizes, out := allocate(int(offsets[-1]))
    )
    return Column(out, np.arange(count + 1) * size, offsets)
