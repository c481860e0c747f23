"""A record's values as Python has them, from columns and back."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from workers.columns.column import Array, Column
from workers.common.arguments import is_integer
from workers.common.dtypes import is_number_type
from workers.common.errors import ConfigError
from workers.schema.objects import objects_in
from workers.schema.schema import FieldSpec


def value_of(column: Column | None, spec: FieldSpec, row: int = 0) -> Any:
    """An array of its own, a NumPy scalar, bytes, text, lists, or any object."""
    if column is None:
        return None
    if spec.dtype is object:
        return objects_in(column, row, row + 1)[0]
    shape: Any = spec.shape if column.shapes is None else column.shapes[row]
    if column.gaps is not None:
        found = column.strings(0, 1, spec.dtype is str) if spec.is_string else column.values.tolist()
        items = np.fromiter(found, object)
        items[[gap for gap in column.gaps if gap < len(items)]] = None
        return items.reshape(shape).tolist()
    if spec.is_string:
        return column.nested_strings(row, spec.shape, as_text=spec.dtype is str)
    return np.array(column.numbers(row)).reshape(shape)[()]


def values_in(column: Column | None, spec: FieldSpec, rows: range) -> list[Any]:
    """As `value_of` gives each, but arrays are views of the column."""
    if column is None or column.gaps is not None or (spec.is_string and spec.shape):
        return [value_of(column, spec, row) for row in rows]
    if spec.dtype is object:
        return objects_in(column, rows.start, rows.stop)
    if spec.is_string:
        return list(column.strings(rows.start, rows.stop, as_text=spec.dtype is str))
    if column.shapes is None:
        return list(rows_in(column, spec, rows))
    bounds, values = column.offsets[rows.start : rows.stop + 1].tolist(), column.values
    flat = [values[start:stop] for start, stop in itertools.pairwise(bounds)]
    if len(spec.shape) == 1:
        return flat
    return list(map(np.reshape, flat, column.shapes[rows.start : rows.stop].tolist()))


def rows_in(column: Column, spec: FieldSpec, rows: range) -> Array:
    """A view, for numbers of a fixed shape."""
    shape: Any = spec.shape
    return column.values[column.offsets[rows.start] : column.offsets[rows.stop]].reshape(len(rows), *shape)


def records_in(
    columns: Mapping[str, Column], specs: Sequence[FieldSpec], rows: range
) -> list[dict[str, Any]]:
    """Their arrays are views of the columns."""
    records: list[dict[str, Any]] = [{} for _ in rows]
    for spec in specs:
        name = spec.name
        for record, value in zip(records, values_in(columns.get(name), spec, rows), strict=True):
            record[name] = value
    return records


def as_array(value: Any) -> Array | None:
    """A copy, of numbers or of objects that are all text or all bytes. None for anything else."""
    numbers = None
    with suppress(ValueError, TypeError, RuntimeError, LookupError):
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
                numbers = array
    return unrounded(value, numbers) if numbers is not None and isinstance(value, list | tuple) else numbers


def unrounded(items: Any, array: Array) -> Array:
    """`array` is what NumPy made of a list. If that rounded an integer, this has them all as integers."""
    if array.dtype != float or not (abs(array) >= 2**53).any():
        return array
    flat = np.array(items, object).reshape(-1).tolist()
    rounded = next((item for item in flat if is_integer(item) and float(item) != int(item)), None)
    if rounded is None:
        return array
    if all(float(item).is_integer() for item in flat):
        whole = list(map(int, flat))
        for limits in map(np.iinfo, (np.int64, np.uint64)):
            if limits.min <= min(whole) and max(whole) <= limits.max:
                return np.array(whole, limits.dtype).reshape(array.shape)
    raise ConfigError(f"No one type holds {rounded} and the rest of its list. Give them one yourself.")
