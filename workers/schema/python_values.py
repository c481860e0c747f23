"""A record's values as Python has them, from columns and back."""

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


def as_array(value: Any) -> Array | None:
    """Of numbers, or of objects that are all text or all bytes. Raises a ValueError for anything else."""
    if value is None:
        return None
    numbers = None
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
                numbers = array
    if numbers is not None:
        try:
            return unrounded(value, numbers) if isinstance(value, list | tuple) else numbers
        except ConfigError as error:
            raise ValueError(f"is {value!r:.80}. {error}") from None
    raise ValueError(
        f"is {value!r:.80}. Give a number, text, bytes, an array or tensor, or lists of those with one shape."
    )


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
