"""A record's values as Python has them, from columns and back."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Array, Column, offsets_of, strings_column
from workers.common.dtypes import is_number_type
from workers.common.errors import RowError
from workers.schema.casts import convert
from workers.schema.conform import UNKNOWN, Stored
from workers.schema.field import ItemType, type_name
from workers.schema.schema import FieldSpec


def value_of(column: Column | None, spec: FieldSpec, row: int = 0) -> Any:
    """An array of its own, a NumPy scalar, bytes, text, or lists."""
    if column is None:
        return None
    shape: Any = spec.shape if column.shapes is None else column.shapes[row]
    if column.gaps is not None:
        found = column.strings(0, 1, spec.dtype is str) if spec.is_string else column.values.tolist()
        items = np.fromiter(found, object)
        items[[gap for gap in column.gaps if gap < len(items)]] = None
        return items.reshape(shape).tolist()
    if spec.is_string:
        return column.nested_strings(row, spec.shape, as_text=spec.dtype is str)
    return np.array(column.values[column.offsets[row] : column.offsets[row + 1]]).reshape(shape)[()]


def as_array(value: Any) -> Array | None:
    """Of numbers, or of objects that are all text or all bytes. Raises a ValueError for anything else."""
    if value is None:
        return None
    with suppress(ValueError, TypeError, RuntimeError):
        first = value
        while isinstance(first, list | tuple) and first:
            first = first[0]
        if isinstance(first, str | bytes) or (isinstance(first, np.ndarray) and first.dtype.kind in "OSU"):
            array = np.array(value, object)
            if any(all(isinstance(item, kind) for item in array.flat) for kind in (str, bytes)):
                return array
        else:
            # A copy, since the function may fill the same memory again for the next record.
            array = np.asarray(value.detach() if hasattr(value, "detach") else value).copy()
            if is_number_type(array.dtype):
                return array
    raise ValueError(
        f"is {value!r:.80}. Give a number, text, bytes, an array or tensor, or even lists of those."
    )


def type_of(array: Array) -> ItemType:
    if array.dtype != object:
        return array.dtype.newbyteorder("=")
    return str if isinstance(array.flat[0], str) else bytes


def stored_of(arrays: Sequence[Array | None], item_type: ItemType, rank: int, allocate: Allocate) -> Stored:
    """From `as_array`'s results, a row of each. An empty list fits any type and rank."""
    filled = {row: array for row, array in enumerate(arrays) if array is not None and array.size}
    for row, array in filled.items():
        if isinstance(item_type, np.dtype) == (array.dtype == object):
            found, wanted = type_name(type_of(array)), type_name(item_type)
            raise RowError(row, f"is {found}, but the schema has {wanted}. Give one type for every record.")
    offsets = offsets_of(np.array([0 if array is None else array.size for array in arrays], np.int64))
    valid = np.array([array is not None for array in arrays], bool)
    shapes = [
        () if a is None else (0, *[UNKNOWN] * (rank - 1)) if a.shape == (0,) else a.shape for a in arrays
    ]
    dims = Column(
        np.array([size for shape in shapes for size in shape], np.int64),
        offsets_of(np.array(list(map(len, shapes)), np.int64)),
    )
    if isinstance(item_type, np.dtype):
        values = allocate(int(offsets[-1]) * item_type.itemsize).view(item_type)
        for row, array in filled.items():
            values[offsets[row] : offsets[row + 1]] = _cast(array.reshape(-1), item_type, row)
        return Stored(Column(values, offsets, valid=valid), dims, has_lists=True)
    items = (item for array in filled.values() for item in array.flat)
    strings = strings_column(
        [item.encode(errors="surrogatepass") if isinstance(item, str) else item for item in items]
    )
    column = Column(strings.values, offsets, strings.string_offsets, valid=valid)
    return Stored(column, dims, is_text=item_type is str, has_lists=True)


def _cast(values: Array, dtype: np.dtype[Any], row: int) -> Array:
    if values.dtype == dtype:
        return values
    try:
        return convert(Column(values, np.array([0, len(values)])), dtype, fresh).values
    except RowError as bad_row:
        raise RowError(row, bad_row.problem) from None
