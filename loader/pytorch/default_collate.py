"""PyTorch's default collation, with arrays stacked in one step and straight into shared memory."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data._utils import collate as theirs

Lend: TypeAlias = Callable[[int], Any]  # gives memory of a size, or None


def functions_by_type() -> dict[Any, Any]:
    """With any that the user has added, as PyTorch's manual invites."""
    return dict(theirs.default_collate_fn_map)


def default_collate(items: list[Any], functions: dict[Any, Any], lend: Lend) -> Any:
    quicker = {
        kind: functools.partial(_QUICKER[usual], lend) if usual in _QUICKER else usual
        for kind, usual in functions.items()
    }
    return theirs.collate(items, collate_fn_map=quicker)


def _arrays(lend: Lend, batch: Any, *, collate_fn_map: Any) -> Any:
    first = batch[0]
    is_plain = first.dtype.kind in "biufc" and first.dtype.isnative
    are_arrays = is_plain and set(map(type, batch)) <= {np.ndarray, np.memmap}
    if not are_arrays or len({(each.dtype, each.shape) for each in batch}) > 1:
        return theirs.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)
    if (memory := lend(len(batch) * first.nbytes)) is None:
        return torch.from_numpy(np.array(batch))
    return torch.from_numpy(np.stack(batch, out=memory.view(first.dtype).reshape(-1, *first.shape)))


def _scalars(lend: Lend, batch: Any, *, collate_fn_map: Any) -> Any:
    if len(set(map(type, batch))) == 1 and batch[0].dtype.kind in "bif":
        return torch.from_numpy(np.array(batch))
    return theirs.collate_numpy_scalar_fn(batch, collate_fn_map=collate_fn_map)


def _tensors(lend: Lend, batch: Any, *, collate_fn_map: Any) -> Any:
    first = batch[0]
    is_plain = type(first) is torch.Tensor and first.is_cpu and first.layout is torch.strided
    if is_plain and not (first.is_nested or first.is_quantized):
        memory = lend(len(batch) * first.nbytes)
        if memory is not None and all(each.dtype == first.dtype and not each.requires_grad for each in batch):
            return torch.stack(batch, out=torch.from_numpy(memory).view(first.dtype).view(-1, *first.shape))
    return theirs.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)


_QUICKER = {
    theirs.collate_numpy_array_fn: _arrays,
    theirs.collate_numpy_scalar_fn: _scalars,
    theirs.collate_tensor_fn: _tensors,
}
