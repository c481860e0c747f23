"""Packed rows, such as those of `Dataset.pack` and the windows of token files.

One of a row's fields has the extra `SEGMENTS`, which says where its documents lie.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Column, Numbers, even_column, offsets_of, ranges
from workers.common.errors import ConfigError
from workers.native import kernels
from workers.schema.field import Field
from workers.schema.schema import Extra, FieldSpec, Schema, extra_column

LOSS_MASK = "loss_mask"


def _keeps_length(pairs: Sequence[tuple[Any, Any]]) -> bool:
    return all(np.shape(before)[:1] == np.shape(after)[:1] for before, after in pairs)


# For each segment of a row: its size, and where in its record it starts.
SEGMENTS = Extra("segments", np.dtype(np.int64), (None, 2), _keeps_length)


class Segments(NamedTuple):
    """The parts of records that fill packed rows. Row i has segments bounds[i] to bounds[i + 1]."""

    bounds: Numbers
    reads: Numbers  # which record each is from
    starts: Numbers
    sizes: Numbers

    @property
    def rows(self) -> int:
        return len(self.bounds) - 1

    @property
    def filled(self) -> Numbers:
        """Each row's items before its padding."""
        return np.diff(offsets_of(self.sizes)[self.bounds])

    def taken(self, rows: Numbers) -> "Segments":
        counts = self.bounds[rows + 1] - self.bounds[rows]
        own = ranges(self.bounds[rows], counts)
        return Segments(offsets_of(counts), self.reads[own], self.starts[own], self.sizes[own])


def packable_specs(schema: Schema, field: str, companions: Sequence[str] | None) -> list[FieldSpec]:
    """The field that rows are packed by, then its companions."""

    def is_packable(spec: FieldSpec) -> bool:
        return not spec.is_string and bool(spec.shape) and None not in spec.shape[1:]

    lead = schema[field]
    if companions is None:
        sizes = (None, *lead.shape[:1])
        companions = [spec.name for spec in schema.fields if is_packable(spec) and spec.shape[0] in sizes]
    specs = [schema[name] for name in dict.fromkeys((lead.name, *companions))]
    for spec in specs:
        if not is_packable(spec):
            raise ConfigError(
                f"{spec.name!r} is to be packed, but that is {spec.field}. Only numbers can be packed, along "
                "their first axis, and their other axes must be fixed."
            )
    return specs


def packed_columns(
    columns: Mapping[str, Column], specs: Sequence[FieldSpec], rows: Segments, length: int, allocate: Allocate
) -> dict[str, Column]:
    """`specs` are those of the records in `columns`."""

    def with_padding(by_segment: Numbers, padding: Numbers | int) -> Numbers:
        return np.insert(by_segment, rows.bounds[1:], padding)

    sizes, is_padding = with_padding(rows.sizes, length - rows.filled), with_padding(0 * rows.sizes, 1)
    packed = {}
    for spec in specs:
        column, items = columns[spec.name], math.prod(size or 0 for size in spec.shape[1:])
        dtype, fill = (
            column.values.dtype,
            np.full(length * items, spec.field.pad or 0).astype(column.values.dtype),
        )
        firsts = with_padding(column.offsets[rows.reads] + rows.starts * items, 0) * dtype.itemsize
        sources, out = [column.values.view(np.uint8), fill.view(np.uint8)], allocate(rows.rows * fill.nbytes)
        kernels.gather(sources, is_padding, firsts, sizes * items * dtype.itemsize, out)
        packed[spec.name] = even_column(out.view(dtype), len(fill))
    return packed | {segments_name(specs[0].name): segments_column(rows.bounds, rows.sizes, rows.starts)}


def plain_spec(name: str, dtype: np.dtype[Any], shape: tuple[int | None, ...]) -> FieldSpec:
    return FieldSpec(name, Field(name, dtype=dtype, shape=shape), name, dtype, dtype, shape)


def packed_schema(specs: Sequence[FieldSpec]) -> Schema:
    """The first field has the segments."""
    row_bytes = sum(math.prod(n or 0 for n in spec.shape) * np.dtype(spec.dtype).itemsize for spec in specs)
    return Schema(tuple(specs), float(row_bytes), decoded={specs[0].name: (SEGMENTS,)})


def packed_field(schema: Schema) -> FieldSpec | None:
    """The one with the segments, if its rows are packed."""
    return next((schema[name] for name, extras in schema.decoded.items() if SEGMENTS in extras), None)


def segments_name(field: str) -> str:
    return extra_column(field, SEGMENTS.name)


def segments_column(bounds: Numbers, sizes: Numbers, starts: Numbers) -> Column:
    """Row i has the segments from bounds[i] to bounds[i + 1]."""
    shapes = np.stack([np.diff(bounds), np.full(len(bounds) - 1, 2)], axis=1)
    return Column(np.stack([sizes, starts], axis=1).reshape(-1), 2 * bounds, shapes=shapes)


def filled_lengths(segments: Column) -> Numbers:
    """Each row's items before its padding."""
    return np.diff(offsets_of(segments.values[::2])[segments.offsets // 2])


def check_packed_alike(ours: Schema, theirs: Schema) -> None:
    """Otherwise rows of both would have no segments, and nothing would say that those were lost."""
    lead, other = packed_field(ours), packed_field(theirs)
    if lead is None or other is None:
        if packed := lead or other:
            raise ConfigError(
                "one has packed rows or windows, and the other doesn't say where its documents lie. Call "
                f"pack({packed.name!r}, {packed.shape[0]}) on the other."
            )
    elif lead.name != other.name:
        raise ConfigError(
            f"one's rows are packed by {lead.name!r}, and the other's by {other.name!r}. Give the field one "
            "name before packing it. In token files it is 'tokens'."
        )
    elif lead.shape[0] != other.shape[0]:
        raise ConfigError(
            f"one has rows of {lead.shape[0]} items, and the other of {other.shape[0]}. Give both one length."
        )
    elif odd := ({s.name for s in ours.fields} ^ {s.name for s in theirs.fields}) - {LOSS_MASK}:
        raise ConfigError(f"only one has {min(odd)!r}. Give pack companions=[], to pack just {lead.name!r}.")


def alike(ours: Schema, theirs: Schema) -> Schema:
    """Ours, able to mix with theirs if both are packed: with integers wide enough for both, and a mask."""
    lead, other = packed_field(ours), packed_field(theirs)
    if lead is None or other is None or lead.name != other.name:
        return ours
    specs, types = {spec.name: spec for spec in ours.fields}, (lead.dtype, other.dtype)
    if np.result_type(*types).kind in "iu":
        specs[lead.name] = plain_spec(lead.name, np.result_type(*types), lead.shape)
    masks = [spec for spec in theirs.fields if spec.name == LOSS_MASK]
    return replace(ours, fields=(*specs.values(), *masks * (LOSS_MASK not in specs)))


def as_in(common: Schema, columns: dict[str, Column], allocate: Allocate) -> dict[str, Column]:
    """The columns of one of the schemas that were made `alike`."""
    if (lead := packed_field(common)) is None or segments_name(lead.name) not in columns:
        return columns
    columns, given = dict(columns), columns[lead.name]
    if given.values.dtype != lead.dtype:
        values = allocate(len(given.values) * np.dtype(lead.dtype).itemsize).view(lead.dtype)
        values[:] = given.values
        columns[lead.name] = replace(given, values=values)
    if LOSS_MASK not in columns and any(spec.name == LOSS_MASK for spec in common.fields):
        length = int(lead.shape[0] or 0)
        is_item = np.arange(length) < filled_lengths(columns[segments_name(lead.name)])[:, None]
        columns[LOSS_MASK] = even_column(is_item.reshape(-1).astype(common[LOSS_MASK].dtype), length)
    return columns
