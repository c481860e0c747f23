"""Other libraries' arrays as NumPy's, without a copy where they allow it. It imports none of them."""

import sys
from typing import Any

import numpy as np

from workers.columns.column import Array
from workers.common.dtypes import is_number_type
from workers.common.errors import ConfigError
from workers.decoders.arrow_objects import python_values
from workers.decoders.arrow_types import is_list, joined
from workers.schema.python_values import unrounded


def as_numpy(value: Any) -> Array:
    torch, arrow = sys.modules.get("torch"), sys.modules.get("pyarrow")
    if torch and isinstance(value, torch.Tensor):
        if value.device.type != "cpu":
            raise ConfigError(f"The tensor is on {value.device}. Move it with .cpu() first.")
        from loader.interop.torch import as_array

        return as_array(value)
    if arrow and isinstance(value, arrow.FixedShapeTensorArray):
        return as_numpy(value.storage.flatten()).reshape(len(value), *value.type.shape)
    if arrow and isinstance(value, arrow.Array | arrow.ChunkedArray) and _has_nulls(value):
        raise ConfigError("The Arrow array has nulls. Replace them with .fill_null() first.")
    if isinstance(value, np.ndarray) and hasattr(value, "mask") and np.any(value.mask):
        raise ConfigError("The array has masked values. Replace them with .filled() first.")
    array = np.asarray(value.asnumpy() if hasattr(value, "asnumpy") else value)  # as MXNet's have
    return _as_listed(value, array) if isinstance(value, list | tuple) else array


def nested_values(value: Any) -> list[Any] | None:
    """The rows of an Arrow array of structs, maps or unions, at any depth. None for anything else."""
    arrow = sys.modules.get("pyarrow")
    if not (arrow and isinstance(value, arrow.Array | arrow.ChunkedArray)):
        return None
    kind = value.type
    while is_list(kind):
        kind = kind.field(0).type
    if not arrow.types.is_nested(kind) or arrow.types.is_run_end_encoded(kind):
        return None
    return python_values(joined(value) if isinstance(value, arrow.ChunkedArray) else value)


def _has_nulls(array: Any) -> bool:
    """Within its lists too, where NumPy would make floats of the integers."""
    if hasattr(array, "chunks"):
        return any(map(_has_nulls, array.chunks))
    return bool(array.null_count or (is_list(array.type) and _has_nulls(array.flatten())))


def as_numbers(value: Any) -> Array | None:
    """None if it holds anything else, or rows of unequal length."""
    try:
        array = as_numpy(value)
    except ConfigError:
        raise
    except ValueError:
        return None
    return array if is_number_type(array.dtype) else None


def columns_of(table: Any) -> dict[str, Any] | None:
    """An Arrow table's, a data frame's or a Zarr group's. As one array, they would all be given one type."""
    arrow, pandas, zarr = map(sys.modules.get, ("pyarrow", "pandas", "zarr"))
    if arrow and isinstance(table, arrow.Table | arrow.RecordBatch):
        names, columns = table.column_names, table.columns
        chunked = arrow.ChunkedArray
        columns = [joined(each) if isinstance(each, chunked) else each for each in columns]
    elif zarr and isinstance(table, zarr.Group):
        return {name: table[name] for name in sorted(table)}
    elif pandas and isinstance(table, pandas.DataFrame):
        names, columns = list(map(str, table.columns)), [column for _, column in table.items()]
    else:
        return None
    if len(set(names)) < len(names):
        raise ConfigError(f"The table's columns are {names!r:.200}. Give each a name of its own.")
    return dict(zip(names, columns, strict=True))


def _as_listed(items: Any, array: Array) -> Array:
    """Undoes what NumPy does to give a list one type: numbers made text, zero bytes cut, integers rounded."""
    return np.array(items, object) if array.dtype.kind in "SU" else unrounded(items, array)
