"""Recognises the arrays that lie in files, so that `from_arrays` need not copy them."""

import mmap
import os
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from workers.common.dtypes import is_number_type
from workers.common.errors import DataError
from workers.orders.layout import SHARD_BYTES
from workers.readers.file_arrays import FileArray, Hdf5Array, MappedArray, ZarrArray, ends_of


def file_array_of(value: Any) -> FileArray | None:
    """None for a small one too, whose copy is cheap and needs no file."""
    h5py, zarr = sys.modules.get("h5py"), sys.modules.get("zarr")
    kinds = (
        {np.ndarray: _of_memmap}
        | ({h5py.Dataset: _of_hdf5} if h5py else {})
        | ({zarr.Array: _of_zarr} if zarr else {})
    )
    for kind, make in kinds.items():
        if (
            isinstance(value, kind)
            and value.shape
            and is_number_type(value.dtype)
            and value.nbytes > SHARD_BYTES
        ):
            return make(value)
    return None


def _of_memmap(array: Any) -> FileArray | None:
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    # A copy-on-write map may differ from its file.
    is_mapped = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.mode != "c"
    if not (is_mapped and root.filename) or hasattr(array, "mask"):
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return _checked(str(root.filename), array, offset, array.strides, ends_of(array))


def _checked(path: str, array: Any, offset: int, strides: tuple[int, ...], ends: bytes) -> FileArray | None:
    """None if its path no longer leads to it."""
    mapped = MappedArray(
        os.path.abspath(path), len(array), array.dtype, array.shape[1:], offset, strides, ends
    )
    with suppress(DataError):
        mapped.rows(slice(0))
        return mapped
    return None


def _of_hdf5(array: Any) -> FileArray | None:
    file = array.file
    if file.driver != "sec2" or not array.name or not os.path.isfile(file.filename):
        return None
    if file.mode != "r":
        file.flush()
    path, row_bytes = os.path.abspath(file.filename), array.nbytes // len(array)
    if array.chunks is None and not array.external and (offset := array.id.get_offset()):
        strides = np.empty((2, *array.shape[1:]), array.dtype).strides
        edge = -(-256 * array.dtype.itemsize // row_bytes)
        ends = ends_of(np.concatenate([array[:edge], array[-edge:]], dtype=array.dtype))
        if mapped := _checked(path, array, offset, strides, ends):
            return mapped
    return Hdf5Array(path, len(array), array.dtype, array.shape[1:], (array.chunks or (1,))[0], array.name)


def _of_zarr(array: Any) -> FileArray | None:
    import zarr

    if "Memory" in type(array.store).__name__ or type(array.store).__name__ in ("KVStore", "ZipStore"):
        return None
    path = f"{type(array.store).__name__} {array.name}"  # its URL may have credentials
    if type(array.store).__name__ == "LocalStore":  # whose path may be relative to this process's folder
        path = os.path.abspath(os.path.join(array.store.root, array.path))
        array = zarr.open_array(path, mode="r")
    return ZarrArray(path, array.shape[0], array.dtype, array.shape[1:], array.chunks[0], array)
