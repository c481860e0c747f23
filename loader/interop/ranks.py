"""Finds which trainer this process is. It looks only at frameworks that are already imported."""

import os
import socket
import sys
from dataclasses import dataclass, field

from workers.common.errors import ConfigError


@dataclass(frozen=True)
class ProcessRank:
    rank: int
    world_size: int
    origin: str = field(compare=False)

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.world_size} (from {self.origin})"


def find_rank(rank: int | None, world_size: int | None) -> ProcessRank:
    if rank is None:
        _refuse_data_loader_workers()
    if world_size == 1 and rank is None:
        rank = 0
    if rank is not None and world_size is not None:
        process_rank = ProcessRank(rank, world_size, "the arguments")
    else:
        launched = _from_ray_train() or _from_torch() or _from_environment()
        process_rank = launched or ProcessRank(0, 1, "the default")
        if world_size not in (None, process_rank.world_size):
            raise ConfigError(
                f"world_size is {world_size} but there is no rank to go with it: this process is "
                f"{process_rank}. Give rank= too."
            )
        if rank is not None:
            process_rank = ProcessRank(rank, process_rank.world_size, f"rank= and {process_rank.origin}")
    if not 0 <= process_rank.rank < process_rank.world_size:
        raise ConfigError(
            f"There is no {process_rank}. Give a rank from 0 to world_size - 1, and world_size with it."
        )
    return process_rank


def find_job() -> str | None:
    """A name that this process's launcher gave all its ranks, and no other job running now."""
    if _from_ray_train():
        ray = sys.modules["ray"]
        return f"{ray.train.get_context().get_experiment_name()}/{ray.get_runtime_context().get_job_id()}"
    host, port = (os.environ.get(name, "").strip() for name in ("MASTER_ADDR", "MASTER_PORT"))
    if not host or port in ("", "0"):
        return None
    is_this_host = host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.")
    return f"{socket.gethostname() if is_this_host else host}:{port}"


def spans_job(process_rank: ProcessRank) -> bool:
    """False for a group within the launcher's ranks, which may well read other data than the next group."""
    launched = _from_ray_train() or _from_torch()
    job_size = str(launched.world_size) if launched else os.environ.get("WORLD_SIZE")
    return str(process_rank.world_size) == job_size


def _refuse_data_loader_workers() -> None:
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    if worker is not None and worker.num_workers > 1:
        raise ConfigError(
            f"Each of this DataLoader's {worker.num_workers} workers would deliver the same batches. "
            "Loop over the Loader itself, which has workers of its own, or give the DataLoader num_workers=0."
        )


def _from_ray_train() -> ProcessRank | None:
    train = sys.modules.get("ray.train")
    if train is None:
        return None
    try:
        context = train.get_context()
        rank, world_size = context.get_world_rank(), context.get_world_size()
    except RuntimeError:  # not inside a training function
        return None
    return None if rank is None or world_size is None else ProcessRank(rank, world_size, "Ray Train")


def _from_torch() -> ProcessRank | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    return ProcessRank(distributed.get_rank(), distributed.get_world_size(), "torch.distributed")


def _from_environment() -> ProcessRank | None:
    rank, world_size = _variable("RANK"), _variable("WORLD_SIZE")
    if rank is None and world_size in (None, 1):
        return None
    if rank is None:
        raise ConfigError(
            f"WORLD_SIZE is {world_size} but RANK is not set. Set it, give rank= and world_size=, or "
            "initialise torch.distributed before the loader's first use."
        )
    return ProcessRank(rank, 1 if world_size is None else world_size, "RANK and WORLD_SIZE")


def ranks_on_this_host() -> int:
    return max(_variable("LOCAL_WORLD_SIZE") or 1, 1)


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ConfigError(f"{name} is {text!r} in the environment. Set it to a whole number.") from None
