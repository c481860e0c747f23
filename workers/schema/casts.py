"""Changes a column's type without changing its values unnoticed."""

from dataclasses import replace
from typing import Any

import numpy as np

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Array, Column, Flags, first_true, value_offsets
from workers.common.dtypes import is_narrow, wide_type, widened
from workers.common.errors import RowError
from workers.native import kernels
from workers.schema.field import ItemType


def convert(column: Column, dtype: ItemType, allocate: Allocate) -> Column:
    """Cast numbers, reinterpret bytes as numbers, or check that bytes are text."""
    if not isinstance(dtype, np.dtype):
        if dtype is str:
            _check_text(column)
        return column
    if column.string_offsets is not None:
        return _reinterpret(column, dtype, allocate)
    native = dtype.newbyteorder("=")
    if column.values.dtype == native:
        return column
    out = allocate(len(column.values) * native.itemsize).view(native)
    if (changed := cast_into(out, column.values)) is not None:
        raise RowError(
            column.row_of(changed),
            f"{column.values[changed]} does not fit in {native}. Use dtype={str(column.values.dtype)!r}, "
            "or another type that holds it.",
        )
    return replace(column, values=out)


def parsed(text: Column, base: int) -> Column:
    """Its strings as uint64. A row that has an empty one is missing."""
    bounds = text.string_offsets
    assert bounds is not None
    values, valid = np.empty(len(bounds) - 1, np.uint64), text.valid
    if (bad := kernels.parse_integers(text.values, bounds, base, values)) < len(values):
        shown = text.values[bounds[bad] : bounds[bad + 1]].tobytes().decode(errors="replace")
        problem = f"is {shown!r:.80}, which is no whole number in base {base} that uint64 holds"
        raise RowError(text.row_of(bad), f"{problem}. Correct it, or leave out base.")
    if len(empty := np.flatnonzero(bounds[1:] == bounds[:-1])):
        valid = np.ones(len(text), bool) if valid is None else valid.copy()
        valid[np.searchsorted(text.offsets, empty, side="right") - 1] = False
    return Column(values, text.offsets, valid=valid)


def cast_row(array: Array, dtype: np.dtype[Any], row: int, field: str) -> Array:
    """One row's numbers, flat, as `dtype`."""
    values = array.reshape(-1)
    if values.dtype == dtype:
        return values
    try:
        return convert(Column(values, np.array([0, len(values)])), dtype, fresh).values
    except RowError as bad_row:
        raise RowError(row, bad_row.problem, field) from None


def cast_into(out: Array, values: Array) -> int | None:
    """Cast, and return the place of the first value that was changed by more than a float's rounding."""
    with np.errstate(invalid="ignore", over="ignore"):
        changed = _cast(out, widened(values))
    return None if changed is None else first_true(changed)


def _cast(out: Array, values: Array) -> Flags | None:
    if out.dtype.kind == "c":
        return _either(_cast(out.real, values.real), _cast(out.imag, values.imag))
    if values.dtype.kind == "c":
        return _either(_cast(out, values.real), values.imag != 0)
    if not is_narrow(out.dtype):
        np.copyto(out, values, casting="unsafe")
        return _changed(values, out)
    before = values.astype(np.float64)
    np.copyto(out, before, casting="unsafe")
    after = widened(out).astype(np.float64)
    if values.dtype.kind != "f" or wide_type(out.dtype).kind != "f":
        return _either(before != after, _changed(values, after))
    import ml_dtypes

    # Some narrow floats have no infinity or NaN, and stop at their largest value instead.
    limits = ml_dtypes.finfo(out.dtype)  # type: ignore[no-untyped-call]
    is_rounded = np.isfinite(after) & (abs(before) <= float(limits.max) * (1 + float(limits.eps) / 4))
    changed: Flags = ~(is_rounded | (before == after) | (np.isnan(before) & np.isnan(after)))
    return changed


def _either(one: Flags | None, other: Flags | None) -> Flags | None:
    return other if one is None else one if other is None else one | other


def _changed(before: Array, after: Array) -> Flags | None:
    old, new = before.dtype.kind, after.dtype.kind
    if before.size == 0 or old == "b":
        return None
    changed: Flags
    if old == "f" and new == "f":
        changed = np.isinf(after) & np.isfinite(before)
    elif old == "f":
        changed = _outside(before, after.dtype) | (before != np.floor(before))
    elif new == "f":
        changed = _outside(after, before.dtype) | (after.astype(before.dtype) != before)
    else:
        low, high = _limits(after.dtype)
        if low <= int(before.min()) and int(before.max()) <= high:
            return None
        changed = (after.astype(before.dtype) != before) | ((after < 0) != (before < 0))
    return changed


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _outside(floats: Array, integer_type: np.dtype[Any]) -> Flags:
    # Both bounds are zero or powers of two, so they are exact as floats, which `high` itself may not be.
    low, high = _limits(integer_type)
    wide = floats.astype(np.float64, copy=False)
    return ~((wide >= float(low)) & (wide < float(high + 1)))


def _reinterpret(column: Column, dtype: np.dtype[Any], allocate: Allocate) -> Column:
    assert column.string_offsets is not None
    if dtype.itemsize > 1 and (uneven := np.flatnonzero(column.string_offsets % dtype.itemsize)).size:
        item = uneven[0] - 1
        size = column.string_offsets[item + 1] - column.string_offsets[item]
        raise RowError(
            column.row_of(item),
            f"has {size:,} bytes, which is not a whole number of {dtype} values. Check the dtype, or leave "
            "it out to get the bytes.",
        )
    values = column.values.view(dtype)
    if not dtype.isnative:
        swapped = allocate(values.nbytes).view(dtype.newbyteorder("="))
        swapped[:] = values
        values = swapped
    numbers = Column(values, value_offsets(column) // dtype.itemsize, valid=column.valid)
    if dtype.kind == "b" and column.values.max(initial=0) > 1:
        row = numbers.row_of(int((column.values > 1).argmax()))
        raise RowError(row, "has a byte other than 0 and 1, so it is not bool. Use dtype='uint8'.")
    return numbers


def _check_text(column: Column) -> None:
    if column.values.max(initial=0) < 0x80:
        return
    try:
        column.strings(0, len(column), as_text=True)
    except UnicodeDecodeError as error:
        item = column.byte_strings().index(error.object)
        problem = f"is not UTF-8 text: {error.reason} at its byte {error.start}. Use dtype=bytes."
        raise RowError(column.row_of(item), problem) from None
