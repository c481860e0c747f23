"""Launchers and frameworks whose processes may or may not be the ranks of one training run."""

import json
import os
import re
import sys
from dataclasses import dataclass, field

from workers.common.errors import ConfigError

# The prefixes of each MPI's RANK and SIZE, and its variable for the number of ranks on this host.
_MPI = {
    "Open MPI": ("OMPI_COMM_WORLD_", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    "MVAPICH": ("MV2_COMM_WORLD_", "MV2_COMM_WORLD_LOCAL_SIZE"),
    "PMI": ("PMI_", "MPI_LOCALNRANKS"),
}
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers a batch script and salloc's shell from here up


@dataclass(frozen=True)
class ProcessRank:
    rank: int
    world_size: int
    origin: str = field(compare=False)

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.world_size} (from {self.origin})"


def from_launcher(may_start_jax: bool = False) -> ProcessRank | None:
    """The innermost decides: `mpirun` starts its own helpers with `srun`, whose variables the ranks keep."""
    return _from_jax(may_start_jax) or _from_xla() or _from_mpi() or _from_slurm() or _from_sagemaker()


def launchers_job() -> str | None:
    """A name that the launcher gave all its processes, and no others that are running now."""
    if name := os.environ.get("PMIX_NAMESPACE"):
        return name
    job, step = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_STEP_ID")
    return f"slurm-{job}.{step}" if job and step and _from_slurm() else None


def launched_on_this_host() -> int:
    """How many processes MPI or Slurm started here."""
    for _, name in _MPI.values():
        if count := variable(name):
            return count
    # As in "4(x2),3": four on each of the first two nodes, and three on the next.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    node = variable("SLURM_NODEID") or 0
    return counts[node] if node < len(counts) else 1


def variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ConfigError(f"{name} is {text!r} in the environment. Set it to a whole number.") from None


def _from_jax(may_start: bool) -> ProcessRank | None:
    """Asking JAX starts its backend, after which it can be neither configured nor made distributed."""
    jax = sys.modules.get("jax")
    if jax is None:
        return None
    has_started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", bool)()
    is_distributed = getattr(getattr(jax, "distributed", None), "is_initialized", bool)()
    if not (has_started or is_distributed):
        return None
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if has_started or may_start or state is None:
        return _of_several(jax.process_index(), jax.process_count(), "JAX")
    return _of_several(state.process_id, state.num_processes, "JAX")


def _from_xla() -> ProcessRank | None:
    """Asking before its runtime has started would start it, and no processes could be spawned after that."""
    runtime = sys.modules.get("torch_xla.runtime")
    native = getattr(sys.modules.get("torch_xla"), "_XLAC", None)
    if runtime is None or not getattr(native, "_xla_runtime_is_initialized", lambda: True)():
        return None
    if (replicas := runtime.world_size()) > 1:
        return ProcessRank(runtime.global_ordinal(), replicas, "torch XLA")
    return _of_several(runtime.process_index(), runtime.process_count(), "torch XLA")  # as with SPMD


def _of_several(rank: int, size: int, origin: str) -> ProcessRank | None:
    """A framework that knows of no other process says nothing about the launcher's."""
    return ProcessRank(rank, size, origin) if size > 1 else None


def _from_mpi() -> ProcessRank | None:
    for origin, (prefix, _) in _MPI.items():
        rank, size = variable(f"{prefix}RANK"), variable(f"{prefix}SIZE")
        if rank is not None and size is not None:
            return ProcessRank(rank, size, origin)
    return None


def _from_slurm() -> ProcessRank | None:
    """A batch script has SLURM_PROCID=0 and the whole allocation's SLURM_NTASKS, though it runs alone."""
    rank, step = variable("SLURM_PROCID"), variable("SLURM_STEP_ID")
    if rank is None or (step is not None and not 0 <= step < _FIRST_SPECIAL_STEP):
        return None
    size = variable("SLURM_STEP_NUM_TASKS")
    if size is None and (rank or step is not None):
        size = variable("SLURM_NTASKS")
    return None if size is None else ProcessRank(rank, size, "Slurm")


def _from_sagemaker() -> ProcessRank | None:
    hosts, host = os.environ.get("SM_HOSTS"), os.environ.get("SM_CURRENT_HOST")
    if not (hosts and host):
        return None
    try:
        names = sorted(json.loads(hosts))
        return ProcessRank(names.index(host), len(names), "SageMaker")
    except (TypeError, ValueError):
        raise ConfigError(
            f"SM_HOSTS is {hosts!r:.200} in the environment, which is not a JSON list with SM_CURRENT_HOST, "
            f"{host!r}, in it. Correct them, or give rank= and world_size=."
        ) from None
