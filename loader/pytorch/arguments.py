"""PyTorch's arguments that say how items are fetched, and what they come to here."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from loader.cluster.connect import CONNECTION
from loader.interop.ranks import ranks_on_this_host
from workers.io.stores.retry import DEFAULT_TIMEOUT


class Arguments(NamedTuple):
    """A script may assign to them between epochs."""

    collate_fn: Any
    worker_init_fn: Any
    generator: Any
    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool
    timeout: float
    is_batched: bool

    @classmethod
    def of(cls, loader: Any) -> Self:
        return cls._make(
            [*(getattr(loader, name) for name in cls._fields[:-1]), loader.batch_sampler is not None]
        )

    @property
    def depth(self) -> int:
        return max(self.num_workers * (self.prefetch_factor or 1), 1)

    def loader_options(self, service: str | None, executor: str) -> dict[str, Any]:
        """In local mode a host's ranks share their workers, where in PyTorch each has its own."""
        is_shared = (
            service is None and executor == "ray" and (CONNECTION.is_local or CONNECTION.would_start_ray)
        )
        workers = self.num_workers * (ranks_on_this_host() if is_shared else 1)
        return {"workers": workers, "timeout": self.timeout or DEFAULT_TIMEOUT}

    def pinning(self) -> Callable[[Any], Any] | None:
        """For the prefetching thread, which would otherwise make a context on GPU 0."""
        if not (self.pin_memory and torch.cuda.is_available()):
            return None
        return functools.partial(_pinned, torch.cuda.current_device())


def _pinned(device: int, batch: Any) -> Any:
    with torch.cuda.device(device):
        return pin_memory(batch)
