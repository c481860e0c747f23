"""Batches as PyTorch tensors. Imported on first use, since torch is optional."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from workers.errors import ConfigError

try:
    import torch
except ImportError:
    raise ConfigError("Tensors need PyTorch, which is not installed. Run: pip install torch") from None

if TYPE_CHECKING:
    from loader.batch import Batch


def converted(batch: "Batch") -> "Batch":
    """Shares the arrays' memory."""
    return batch._mapped(_as_tensor)


def moved(batch: "Batch", device: Any, non_blocking: bool) -> "Batch":
    target = torch.device(device)
    if target.type == "cuda" and non_blocking:
        move = functools.partial(_copy_on_side_stream, device=target)
    else:
        move = functools.partial(torch.Tensor.to, device=target)
    return converted(batch)._mapped(lambda value: move(value) if isinstance(value, torch.Tensor) else value)


def _as_tensor(value: Any) -> Any:
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def _copy_on_side_stream(tensor: Any, device: Any) -> Any:
    """The copy runs beside the kernels already queued, and those queued from now on wait for it."""
    if tensor.device.type != "cpu":
        return tensor.to(device)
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
