"""Other libraries' arrays as NumPy's, without a copy where they allow it. It imports none of them."""

import sys
from typing import Any

import numpy as np

from workers.arguments import is_integer
from workers.columns import Array
from workers.errors import ConfigError


def as_numpy(value: Any) -> Array:
    torch, arrow = sys.modules.get("torch"), sys.modules.get("pyarrow")
    if torch and isinstance(value, torch.Tensor):
        if value.device.type != "cpu":
            raise ConfigError(f"The tensor is on {value.device}. Move it with .cpu() first.")
        from loader.torch_output import as_array

        return as_array(value)
    if arrow and isinstance(value, arrow.FixedShapeTensorArray):
        return as_numpy(value.storage.flatten()).reshape(len(value), *value.type.shape)
    if arrow and isinstance(value, arrow.Array | arrow.ChunkedArray) and value.null_count:
        raise ConfigError("The Arrow array has nulls. Replace them with .fill_null() first.")
    array = np.asarray(value.asnumpy() if hasattr(value, "asnumpy") else value)  # as MXNet's have
    # NumPy rounds whole numbers to floats when no one integer type holds them all.
    may_be_rounded = isinstance(value, list | tuple) and array.dtype == float and (abs(array) >= 2**63).any()
    if may_be_rounded and all(map(is_integer, np.array(value, object).flat)):
        raise ConfigError(
            "The list has whole numbers that neither int64 nor uint64 holds. Split or scale it."
        )
    return array
