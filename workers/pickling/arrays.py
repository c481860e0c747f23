"""Pickles tensors and mapped arrays better than they pickle themselves.

A tensor would take along the whole storage that it is a view of, and couldn't use out-of-band buffers. A
mapped array would take along its whole file.
"""

import importlib
import mmap
import os
import pickle
import sys
from typing import Any

import numpy as np


def reduced_tensor(value: Any) -> Any:
    """As its bytes. NotImplemented for anything but a plain tensor on the CPU."""
    torch = sys.modules.get("torch")
    if not (torch and type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided):
        return NotImplemented
    if value.requires_grad or value.is_quantized or value.is_nested or value.is_conj() or vars(value):
        return NotImplemented
    if not value.is_contiguous():
        axes = sorted(range(value.ndim), key=value.stride, reverse=True)
        if (dense := value.permute(axes)).is_contiguous():
            return torch.permute, (dense, np.argsort(axes).tolist())
        if value.nbytes > value.untyped_storage().nbytes():  # its elements overlap
            return NotImplemented
        value = value.contiguous()
    try:
        array = value.numpy()
    except TypeError:  # a type that NumPy lacks
        return torch.Tensor.view, (value.view(getattr(torch, f"int{8 * value.itemsize}")), value.dtype)
    return _tensor, (pickle.PickleBuffer(array), array.dtype.str, array.shape)


def _tensor(data: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    torch = sys.modules.get("torch") or importlib.import_module("torch")
    return torch.from_numpy(np.ndarray(shape, dtype, data))


def reduced_mapping(value: Any) -> Any:
    """As a place in its file. NotImplemented for anything but a view of an `np.memmap`."""
    whole = value
    while isinstance(whole, np.ndarray) and not isinstance(whole.base, mmap.mmap):
        whole = whole.base
    # With mode "c" the array may have changes that the file lacks.
    if not isinstance(whole, np.memmap) or whole.mode == "c" or not os.path.isfile(whole.filename or ""):
        return NotImplemented
    offset = whole.offset + value.ctypes.data - whole.ctypes.data
    return _mapped, (str(whole.filename), value.shape, value.dtype, offset, value.strides, whole.mode == "r")


def _mapped(
    path: str, shape: tuple[int, ...], dtype: Any, offset: int, strides: tuple[int, ...], is_read_only: bool
) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r" if is_read_only else "c"), offset, strides)
