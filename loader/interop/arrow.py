"""Values as Arrow arrays. Imported on first use, since importing pyarrow takes a while."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from loader.interop.arrays import as_numpy
from loader.ragged import Ragged
from workers.common.dtypes import bit_patterns, is_narrow
from workers.common.errors import DataError


def array(value: Any, is_text: bool = False) -> pa.Array:
    if isinstance(value, pa.Array):
        return value
    if isinstance(value, Ragged):
        return pa.LargeListArray.from_arrays(array(value.offsets), array(value.values))
    if isinstance(value, list):
        item = pa.large_string() if is_text else pa.large_binary()
        for _ in range(_depth(value) - 1):
            item = pa.large_list(item)
        return pa.array(value, item)
    value = as_numpy(value)  # a tensor's memory is shared too
    if is_narrow(value.dtype):
        value = bit_patterns(value)
    elif value.dtype.kind == "c":
        value = np.ascontiguousarray(value).view(value.real.dtype).reshape(*value.shape, 2)
    flat = pa.array(value.reshape(-1))
    if value.ndim == 1:
        return flat
    # Built by hand, because FixedShapeTensorArray.from_numpy_ndarray refuses an empty axis.
    rows, *shape = value.shape
    storage = pa.Array.from_buffers(pa.list_(flat.type, math.prod(shape)), rows, [None], children=[flat])
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(flat.type, shape), storage)


def arrays(
    values: Mapping[str, Any], text_fields: Collection[str], object_fields: Collection[str]
) -> dict[str, pa.Array]:
    return {
        name: _inferred(name, value)
        if name in object_fields and isinstance(value, list)
        else array(value, name in text_fields)
        for name, value in values.items()
    }


def _inferred(name: str, objects: list[Any]) -> pa.Array:
    try:
        return pa.array(objects)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise DataError(
            f"has objects that no one Arrow type holds: {error}. Keep them as Python's, with output='numpy' "
            "and without to_arrow().",
            field=name,
        ) from None


def record_batch(columns: Mapping[str, pa.Array], types: Mapping[str, str]) -> pa.RecordBatch:
    """`types` are the true ones, where Arrow lacks them."""
    fields = [
        pa.field(name, column.type, metadata={"dtype": types[name]} if name in types else None)
        for name, column in columns.items()
    ]
    return pa.RecordBatch.from_arrays(list(columns.values()), schema=pa.schema(fields))


def true_types(values: Mapping[str, Any]) -> dict[str, str]:
    """Of the values whose types Arrow lacks."""
    flat = {name: value.values if isinstance(value, Ragged) else value for name, value in values.items()}
    dtypes = {name: as_numpy(value).dtype for name, value in flat.items() if hasattr(value, "dtype")}
    return {name: dtype.name for name, dtype in dtypes.items() if is_narrow(dtype) or dtype.kind == "c"}


def _depth(value: Any) -> int:
    if not isinstance(value, list):
        return 0
    return 1 + (max(map(_depth, value)) if value and isinstance(value[0], list) else 0)
