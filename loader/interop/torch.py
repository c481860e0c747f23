"""Arrays as PyTorch tensors. Imported on first use, since torch is optional."""

import functools
from typing import Any

import numpy as np

from workers.columns.column import Array
from workers.common.dtypes import is_narrow, parse_dtype, wide_type
from workers.common.errors import ConfigError

try:
    import torch
except ImportError:
    raise ConfigError("Tensors need PyTorch, which is not installed. Run: pip install torch") from None


# The narrow types that it shares with ml_dtypes. It names some under 8 bits too, but can't use them.
_SHARED_TYPES = ("bfloat16", "float8")
_BITS = {1: torch.int8, 2: torch.int16}


def moved(value: Any, device: Any, non_blocking: bool) -> Any:
    """An array or tensor as a tensor on the device. Anything else stays as it is."""
    tensor, target = as_tensor(value), torch.device(device)
    if not isinstance(tensor, torch.Tensor):
        return value
    if target.type == "cuda" and non_blocking and tensor.device.type == "cpu":
        return _copy_on_side_stream(tensor, target)
    return tensor.to(target)


def as_array(tensor: Any) -> Array:
    """Shares a CPU tensor's memory."""
    tensor, name = tensor.detach().resolve_conj(), str(tensor.dtype).removeprefix("torch.")
    is_shared_type = name.startswith(_SHARED_TYPES)
    array: Array = (tensor.view(_BITS[tensor.itemsize]) if is_shared_type else tensor).numpy()
    return array.view(parse_dtype(name)) if is_shared_type else array


def as_tensor(value: Any) -> Any:
    """Shares an array's memory. Anything else stays as it is."""
    if not isinstance(value, np.ndarray):
        return value
    if not is_narrow(value.dtype):
        return torch.from_numpy(value)
    name = value.dtype.name
    if not (name.startswith(_SHARED_TYPES) and hasattr(torch, name)):
        raise ConfigError(f"PyTorch has no {name}. Give the Field dtype={wide_type(value.dtype).name!r}.")
    return torch.from_numpy(value.view(f"i{value.itemsize}")).view(getattr(torch, name))


def _copy_on_side_stream(tensor: Any, device: Any) -> Any:
    """The copy runs beside the kernels already queued, and those queued from now on wait for it."""
    # Pinning memory and switching streams would otherwise make a context on the current device too.
    with torch.cuda.device(device):
        current = torch.cuda.current_stream(device)
        side = _side_stream(current.device)
        with torch.cuda.stream(side):
            # From a pinned copy, so that the batch's own memory may be reused at once.
            copy = tensor.pin_memory().to(current.device, non_blocking=True)
        current.wait_stream(side)
        copy.record_stream(current)
    return copy


@functools.cache
def _side_stream(device: Any) -> Any:
    return torch.cuda.Stream(device)
