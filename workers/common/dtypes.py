"""The types of number that a field can have: NumPy's, and the narrow ones of ml_dtypes.

ml_dtypes takes about a second to import, so that waits until one of its types is named.
"""

import importlib
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_NARROW_FLOATS = (
    "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float6_e2m3fn "
    "float6_e3m2fn float4_e2m1fn"
)

# For each narrow type, one of NumPy's that holds all its values. Those under 8 bits take a byte for each.
_WIDE_TYPES = {
    name: np.dtype(wide)
    for wide, names in {"float32": _NARROW_FLOATS, "int8": "int4 int2", "uint8": "uint4 uint2"}.items()
    for name in names.split()
}


def parse_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    if isinstance(dtype, str) and dtype in _WIDE_TYPES:
        importlib.import_module("ml_dtypes")  # which teaches NumPy the name
    return np.dtype(dtype)


def is_narrow(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ in _WIDE_TYPES


def is_number_type(dtype: np.dtype[Any]) -> bool:
    is_standard = issubclass(dtype.type, np.number | np.bool_) and dtype.kind in "biufc"
    return is_narrow(dtype) or (is_standard and dtype.itemsize <= (16 if dtype.kind == "c" else 8))


def wide_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """One with all its values that NumPy can compute with."""
    return _WIDE_TYPES.get(dtype.type.__name__, dtype)


def widened(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(wide_type(array.dtype), copy=False)


def bit_patterns(array: NDArray[Any]) -> NDArray[Any]:
    """A view as unsigned integers, for libraries that lack the array's type."""
    return array.view(f"u{array.itemsize}")
