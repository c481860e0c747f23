"""Batches as Arrow arrays. Imported on first use, since importing pyarrow takes a while."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

if TYPE_CHECKING:
    from loader.batch import Batch


def array(value: Any, is_text: bool = False) -> pa.Array:
    if isinstance(value, pa.Array):
        return value
    if isinstance(value, list):
        item = pa.large_string() if is_text else pa.large_binary()
        return pa.array(value, pa.large_list(item) if value and isinstance(value[0], list) else item)
    value = np.asarray(value)  # a tensor's memory is shared too
    flat = pa.array(value.reshape(-1))
    if value.ndim == 1:
        return flat
    # Built by hand, because FixedShapeTensorArray.from_numpy_ndarray refuses an empty axis.
    rows, *shape = value.shape
    storage = pa.Array.from_buffers(pa.list_(flat.type, math.prod(shape)), rows, [None], children=[flat])
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(flat.type, shape), storage)


def arrays(values: Mapping[str, Any], text_fields: Collection[str]) -> dict[str, pa.Array]:
    return {name: array(value, name in text_fields) for name, value in values.items()}


def record_batch(values: Mapping[str, Any], text_fields: Collection[str]) -> pa.RecordBatch:
    return pa.RecordBatch.from_pydict(arrays(values, text_fields))


def converted(batch: "Batch") -> "Batch":
    return replace(batch, _fields=arrays(batch, batch._text_fields))._mapped(array)
