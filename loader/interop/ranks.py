"""Finds which trainer this process is. It looks only at frameworks that are already imported."""

import os
import socket
import sys
from contextlib import suppress
from typing import Any, Literal, TypeAlias

from loader.interop.launchers import (
    ProcessRank,
    from_launcher,
    launched_on_this_host,
    launchers_job,
    variable,
)
from workers.common.errors import ConfigError

Rank: TypeAlias = int | Literal["auto"] | None

_ALONE = ProcessRank(0, 1, "the default")


def find_rank(rank: Rank, world_size: int | None) -> ProcessRank:
    if not isinstance(rank, int):
        _refuse_data_loader_workers()
    if world_size == 1 and rank is None:
        rank = 0
    if isinstance(rank, int) and world_size is not None:
        process_rank = ProcessRank(rank, world_size, "the arguments")
    else:
        from_outside = _from_any_launcher if rank == "auto" else _from_environment
        process_rank = _from_ray_train() or _from_torch() or from_outside() or _ALONE
        if world_size not in (None, process_rank.world_size):
            raise ConfigError(
                f"world_size is {world_size} but there is no rank to go with it: this process is "
                f"{process_rank}. Give rank= too, as a number."
            )
        if isinstance(rank, int):
            process_rank = ProcessRank(rank, process_rank.world_size, f"rank= and {process_rank.origin}")
    if not 0 <= process_rank.rank < process_rank.world_size:
        raise ConfigError(
            f"There is no {process_rank}. Give a rank from 0 to world_size - 1, and world_size with it."
        )
    return process_rank


def unused_rank(found: ProcessRank) -> ProcessRank | None:
    """What rank="auto" would have given, if that has several ranks and `found` is only the default."""
    if found is _ALONE:
        with suppress(ConfigError):
            if (launched := from_launcher()) and launched.world_size > 1:
                return launched
    return None


def is_torch_rank() -> bool:
    """Whether torch.distributed, or RANK and WORLD_SIZE, make this process one of several."""
    with suppress(ConfigError):
        return (_from_torch() or _from_environment() or _ALONE).world_size > 1
    return False


def is_one_of_several() -> bool:
    """Whether any launcher or framework says so, whatever rank a loader was given."""
    with suppress(ConfigError):
        return is_torch_rank() or (from_launcher() or _ALONE).world_size > 1
    return False


def rank_or_group(rank: Rank, world_size: int | None, group: Any) -> tuple[Rank, int | None]:
    """Those given, or else this process's rank in a process group of torch's and the group's size."""
    if group is None:
        return rank, world_size
    if rank not in (None, "auto") or world_size is not None:
        raise ConfigError("group sets the rank and the world size. Leave out rank and world_size.")
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available():
        if isinstance(group, distributed.ProcessGroup):
            return group.rank(), group.size()
        if isinstance(group, int) and group == distributed.GroupMember.NON_GROUP_MEMBER:
            raise ConfigError("group does not have this process in it. Give each process its own group.")
    raise ConfigError(
        f"group is {group!r:.80}. Give a process group of torch.distributed, such as mesh.get_group('dp'), "
        "or give rank= and world_size=."
    )


def find_job(asks_launcher: bool = False) -> str | None:
    """A name that this process's launcher gave all its ranks, and no other job running now."""
    if _from_ray_train():
        ray = sys.modules["ray"]
        return f"{ray.train.get_context().get_experiment_name()}/{ray.get_runtime_context().get_job_id()}"
    host, port = (os.environ.get(name, "").strip() for name in ("MASTER_ADDR", "MASTER_PORT"))
    if host and port not in ("", "0"):
        is_this_host = host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.")
        return f"{socket.gethostname() if is_this_host else host}:{port}"
    with suppress(ConfigError):
        return launchers_job() if asks_launcher else None
    return None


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
    except (RuntimeError, DeprecationWarning):  # outside a training function, and in a trial of Ray Tune
        return None
    return None if rank is None or world_size is None else ProcessRank(rank, world_size, "Ray Train")


def _from_torch() -> ProcessRank | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    return ProcessRank(distributed.get_rank(), distributed.get_world_size(), "torch.distributed")


def _from_environment() -> ProcessRank | None:
    rank, world_size = variable("RANK"), variable("WORLD_SIZE")
    if rank is None and world_size in (None, 1):
        return None
    if rank is None:
        raise ConfigError(
            f"WORLD_SIZE is {world_size} but RANK is not set. Set it, give rank= and world_size=, or "
            "initialise torch.distributed before the loader's first use. Under srun or mpirun, rank='auto' "
            "works if they started that many processes."
        )
    return ProcessRank(rank, 1 if world_size is None else world_size, "RANK and WORLD_SIZE")


def _from_any_launcher() -> ProcessRank | None:
    if variable("RANK") is None:
        # Job scripts often set WORLD_SIZE for all their processes, and leave the rank to the launcher.
        launched = from_launcher(may_start_jax=True)
        if launched and variable("WORLD_SIZE") in (None, 1, launched.world_size):
            return launched
    return _from_environment()


def ranks_on_this_host() -> int:
    return max(variable("LOCAL_WORLD_SIZE") or launched_on_this_host(), 1)
