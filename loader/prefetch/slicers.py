"""Takes one field's value for a step out of a chunk's column: by slicing, listing or padding."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from loader.plans.planner import Chunk
from loader.ragged import Ragged
from workers.columns.buffers import Allocate, Memory
from workers.columns.column import Array, Column, offsets_of
from workers.common.errors import DataError
from workers.common.machine import memory_limit
from workers.native import kernels
from workers.schema.objects import objects_in
from workers.schema.schema import FieldSpec

# For records start to stop of a chunk, given the width that the step has on all ranks, if any.
Slicer: TypeAlias = Callable[[int, int, int | None], Any]


def slicer(spec: FieldSpec, column: Column, chunk: Chunk, allocate: Allocate, is_small: bool) -> Slicer:
    if spec.dtype is object:
        return lambda start, stop, _: objects_in(column, start, stop)
    if spec.is_string:
        return _string_slicer(spec, column)
    if spec.field.ragged:
        return _ragged_slicer(spec, column)
    if spec.varies:
        return _padding_slicer(spec, column, allocate, chunk)
    shape: Any = spec.shape
    values = column.values
    if is_small:
        values = allocate(values.nbytes).view(values.dtype)
        values[:] = column.values
    rows = values.reshape(len(column), *shape)
    return lambda start, stop, _: rows[start:stop]


def varying_sizes(spec: FieldSpec, column: Column) -> Array:
    assert column.shapes is not None
    axes = [axis for axis, size in enumerate(spec.shape) if size is None]
    return column.shapes[:, axes[0] if len(axes) == 1 else axes].copy()


def fill_of(spec: FieldSpec, count: int = 1) -> Memory:
    return np.full(count, spec.field.pad or 0).astype(spec.delivered_type).view(np.uint8)


def _string_slicer(spec: FieldSpec, column: Column) -> Slicer:
    def cut(start: int, stop: int, _: int | None) -> Any:
        if len(spec.shape) > 1:
            return [column.nested_strings(row, spec.shape, spec.dtype is str) for row in range(start, stop)]
        strings = column.strings(start, stop, as_text=spec.dtype is str)
        if not spec.shape:
            return strings
        bounds = (column.offsets[start : stop + 1] - column.offsets[start]).tolist()
        return list(map(strings.__getitem__, map(slice, bounds, bounds[1:])))

    return cut


def _ragged_slicer(spec: FieldSpec, column: Column) -> Slicer:
    assert column.shapes is not None
    shape: Any = spec.shape[1:]
    offsets = offsets_of(column.shapes[:, 0])
    values = column.values.reshape(offsets[-1], *shape)

    def cut(start: int, stop: int, _: int | None) -> Ragged:
        return Ragged(values[offsets[start] : offsets[stop]], offsets[start : stop + 1] - offsets[start])

    return cut


def _padding_slicer(spec: FieldSpec, column: Column, allocate: Allocate, chunk: Chunk) -> Slicer:
    shapes, dtype = column.shapes, column.values.dtype
    assert shapes is not None
    values, bounds = column.values.view(np.uint8), column.offsets * dtype.itemsize
    fill, on_left, limit = fill_of(spec), spec.field.pad_side == "left", memory_limit()
    first, rules = spec.axis_rules[0], [rule for rule in spec.axis_rules if not rule.is_loose]

    def cut(start: int, stop: int, width: int | None) -> Any:
        row_shapes = shapes[start:stop]
        shape = kernels.longest(row_shapes)
        # Labels and the like, which are as long as the field that set the width, must stay in line with it.
        planned = chunk.lengths
        if width and planned is not None and (row_shapes[:, first.axis] == planned[start:stop]).all():
            shape[first.axis] = min((width, *first.sizes[-1:]))
        for rule in rules:
            shape[rule.axis] = rule.width(shape[rule.axis])
        size = (stop - start) * math.prod(shape) * dtype.itemsize
        if size > limit:
            largest = chunk.records[start + row_shapes.max(axis=1).argmax()]
            raise DataError(
                f"padding {stop - start} rows to {tuple(shape)} takes {size:,} bytes, and this machine has "
                f"{limit:,}. Look at data[{largest}], the longest, or lower batch_size.",
                field=spec.name,
            )
        out = allocate(size)
        kernels.pad(values[bounds[start] : bounds[stop]], row_shapes, shape, fill, out, on_left)
        return out.view(dtype).reshape(stop - start, *shape)

    return cut
