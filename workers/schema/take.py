"""Columns in a form from which rows can be picked across many shards at once, with no Python per row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from workers.columns.buffers import Allocate, Memory, fresh
from workers.columns.column import Array, Column, Numbers, even_column, gather, offsets_of
from workers.common.errors import RowError
from workers.native import kernels
from workers.schema.casts import cast_into
from workers.schema.conform import Stored
from workers.schema.field import Field, ItemType, type_name


class RowBytes(NamedTuple):
    """Some bytes for each row i: between two `offsets` if it has those, else `width` at `i * stride`."""

    data: Memory
    width: int = 0
    stride: int = 0
    offsets: Numbers | None = None


def row_bytes_of(items: Array, per_row: int | Numbers) -> RowBytes:
    """`per_row` is each row's count of items, or the offsets at which the rows start."""
    data = items.reshape(-1).view(np.uint8)
    if isinstance(per_row, int):
        return RowBytes(data, per_row * items.itemsize, per_row * items.itemsize)
    return RowBytes(data, offsets=per_row * items.itemsize)


def constant(items: Array) -> RowBytes:
    return RowBytes(items.view(np.uint8), items.nbytes)


NOTHING = RowBytes(fresh(0))
_ALL_VALID = constant(np.ones(1, bool))


@dataclass(frozen=True, eq=False)
class Part:
    """One column of some rows. The other fields are as in `Stored`. With no type, it has no values."""

    item_type: ItemType | None
    values: RowBytes
    dims: RowBytes = NOTHING
    string_sizes: RowBytes = NOTHING
    valid: RowBytes = _ALL_VALID
    gaps: RowBytes = NOTHING

    @property
    def is_dense(self) -> bool:
        """Whether it is just numbers, as many in every row, one row after another."""
        is_even = self.values.offsets is None and self.values.stride == self.values.width > 0
        has_no_nulls = self.valid is _ALL_VALID and self.gaps is NOTHING
        return isinstance(self.item_type, np.dtype) and is_even and has_no_nulls

    @property
    def nbytes(self) -> int:
        fields = (self.values, self.dims, self.string_sizes, self.valid, self.gaps)
        return sum(part.nbytes for each in fields for part in (each.data, each.offsets) if part is not None)


ABSENT = Part(None, NOTHING, valid=constant(np.zeros(1, bool)))


def common_type(parts: Sequence[Part], field: Field) -> ItemType:
    """The type to read them all as. Where none has values, it is the one that suits the field."""
    types = list(dict.fromkeys(part.item_type for part in parts if part.item_type is not None))
    if not types:
        return field.dtype.newbyteorder("=") if isinstance(field.dtype, np.dtype) else field.dtype or str
    numbers = [each for each in types if isinstance(each, np.dtype)]
    if isinstance(types[0], np.dtype):
        return np.result_type(*numbers).newbyteorder("=")
    return bytes if any(each is bytes for each in types) else str


def take(
    name: str,
    parts: Sequence[Part],
    sources: Numbers,
    rows: Numbers,
    item_type: ItemType,
    allocate: Allocate,
    with_dims: bool = True,
) -> Stored:
    """Row `rows[i]` of `parts[sources[i]]` for each i, as `item_type`."""

    def numbers(buffers: list[RowBytes], dtype: Any = np.int64) -> Column:
        values, sizes = _picked(buffers, sources, rows, fresh)
        return Column(values.view(dtype), offsets_of(sizes // np.dtype(dtype).itemsize))

    if not with_dims and (dense := _dense(parts, sources, rows, item_type, allocate)) is not None:
        return Stored(dense, has_lists=True)
    kinds = list(dict.fromkeys(_kind(part.item_type) for part in parts if part.item_type is not None))
    # A part with no type has no values, so it may go with any kind.
    kind_numbers = [0 if part.item_type is None else kinds.index(_kind(part.item_type)) for part in parts]
    columns = []
    for number, kind in enumerate(kinds or [_kind(item_type)]):
        own = [part if each == number else ABSENT for part, each in zip(parts, kind_numbers, strict=True)]
        buffers = [part.values for part in own]
        values, sizes = _picked(buffers, sources, rows, allocate if len(kinds) == 1 else fresh)
        if isinstance(kind, np.dtype):
            column = Column(values.view(kind), offsets_of(sizes // kind.itemsize))
        else:
            strings = numbers([part.string_sizes for part in own])
            column = Column(values, strings.offsets, offsets_of(strings.values))
        columns.append(_as_type(name, column, item_type))
    column = columns[0]
    if len(columns) > 1:
        column = gather(columns, np.array(kind_numbers)[sources] * len(rows) + np.arange(len(rows)), allocate)
    if any(part.valid is not _ALL_VALID for part in parts):
        column = replace(column, valid=numbers([part.valid for part in parts], bool).values)
    dims = numbers([part.dims for part in parts]) if with_dims else None
    has_gaps = any(part.gaps is not NOTHING for part in parts)
    gaps = numbers([part.gaps for part in parts]) if has_gaps else None
    return Stored(column, dims, is_text=item_type is str, gaps=gaps, has_lists=True)


def _dense(
    parts: Sequence[Part], sources: Numbers, rows: Numbers, item_type: ItemType, allocate: Allocate
) -> Column | None:
    width = parts[0].values.width if parts else 0
    if not isinstance(item_type, np.dtype) or not width:
        return None
    if not all(part.is_dense and (part.values.width, part.item_type) == (width, item_type) for part in parts):
        return None
    out = allocate(len(rows) * width)
    kernels.take_rows([part.values.data for part in parts], width, sources, rows, [0], [width], [out])
    return even_column(out.view(item_type), width // item_type.itemsize)


def _kind(item_type: ItemType) -> ItemType:
    """Text and bytes are laid out alike."""
    return item_type if isinstance(item_type, np.dtype) else bytes


def _picked(
    buffers: list[RowBytes], sources: Numbers, rows: Numbers, allocate: Allocate
) -> tuple[Memory, Numbers]:
    """The rows' bytes, and how many each has."""
    widths, strides = np.array([each[1:3] for each in buffers], np.int64).reshape(-1, 2).T
    starts, sizes = rows * strides[sources], widths[sources]
    if any(is_listed := [each.offsets is not None for each in buffers]):
        listed = np.flatnonzero(np.array(is_listed)[sources])
        offsets = [NOTHING.data if each.offsets is None else each.offsets.view(np.uint8) for each in buffers]
        bounds = np.empty((len(listed), 2), np.int64)
        pair = np.full(len(listed), 16)
        kernels.gather(offsets, sources[listed], 8 * rows[listed], pair, bounds.reshape(-1).view(np.uint8))
        starts[listed], sizes[listed] = bounds[:, 0], bounds[:, 1] - bounds[:, 0]
    out = allocate(int(sizes.sum()))
    kernels.gather([each.data for each in buffers], sources, starts, sizes, out)
    return out, sizes


def _as_type(name: str, column: Column, item_type: ItemType) -> Column:
    """Files may differ in a column's type, so long as no value is changed by it."""
    has_numbers, wants_numbers = column.string_offsets is None, isinstance(item_type, np.dtype)
    if has_numbers != wants_numbers:
        if column.offsets[-1]:
            found = str(column.values.dtype) if has_numbers else "text or bytes"
            problem = f"holds {found}, but other files have {type_name(item_type)}"
            advice = "Leave it out of fields=, or write this file again."
            raise RowError(column.row_of(0), f"{problem}. {advice}", name)
        values = np.zeros(0, item_type if wants_numbers else np.uint8)
        return Column(values, column.offsets, None if wants_numbers else np.zeros(1, np.int64))
    if not isinstance(item_type, np.dtype) or column.values.dtype == item_type:
        return column
    values = np.empty(len(column.values), item_type)
    if (changed := cast_into(values, column.values)) is not None:
        raise RowError(
            column.row_of(changed),
            f"{column.values[changed]} does not fit in {item_type}, which is its type in the files sampled "
            "for the schema. Write the files with one type for it.",
            name,
        )
    return replace(column, values=values)
