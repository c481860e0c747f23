"""The header of NumPy's npy format, as a file or a WebDataset member has it."""

import functools
import io
from typing import Any, NamedTuple

import numpy as np

from workers.columns.column import Array
from workers.common.dtypes import is_number_type

NPY_MAGIC = b"\x93NUMPY"

_LONGEST_HEADER = 1 << 18


class ArrayHeader(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_fortran: bool
    size: int  # in bytes


def npy_header_size(data: bytes) -> int:
    start = 10 if data[6:7] == b"\x01" else 12
    return min(start + int.from_bytes(data[8:start], "little"), _LONGEST_HEADER)


def npy_header(data: bytes) -> ArrayHeader:
    """Raises a ValueError that says what is wrong."""
    if not data.startswith(NPY_MAGIC):
        raise ValueError("it has no npy header")
    return _parsed(data[: npy_header_size(data)])


def npy_array(data: bytes) -> Array:
    """A view of an npy file of numbers."""
    dtype, shape, is_fortran, size = npy_header(data)
    if not is_number_type(dtype):
        raise ValueError(f"it holds {dtype}, not numbers")
    return np.frombuffer(data, dtype, offset=size).reshape(shape, order="F" if is_fortran else "C")


@functools.lru_cache(maxsize=1024)
def _parsed(header: bytes) -> ArrayHeader:
    layout = np.lib.format
    read = layout.read_array_header_1_0 if header[6:7] == b"\x01" else layout.read_array_header_2_0
    try:
        shape, is_fortran, dtype = read(io.BytesIO(header[8:]), max_header_size=_LONGEST_HEADER)
    except Exception:  # NumPy lets out whatever Python's own parser raises
        raise ValueError("its npy header is cut off or damaged") from None
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which could run code and are never loaded")
    if header[6:7] == b"\x03" and dtype.names:  # the same as version 2, but in UTF-8
        dtype.names = tuple(name.encode("latin-1").decode(errors="replace") for name in dtype.names)
    for item in [dtype[name].base for name in dtype.names] if dtype.names else [dtype]:
        if not (is_number_type(item) or (item.kind in "SUMm" and item.itemsize)):
            raise ValueError(f"it holds {item}, and only numbers, times, text and bytes are read")
    if min(shape, default=0) < 0 or max(shape, default=0) >= 2**48:
        raise ValueError(f"its shape is {shape}")
    return ArrayHeader(dtype, tuple(map(int, shape)), is_fortran, len(header))
