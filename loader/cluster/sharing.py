"""Decides which of a host's processes share local mode's Ray.

Workers take on each caller's surroundings, but what a module or a mapped class has read from those stays
in the worker, and so do a store's credentials. So jobs whose surroundings differ get workers of their
own, and a Ray of their own unless they may need to reach a service.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from loader.interop.ranks import find_job, is_one_of_several, is_torch_rank
from workers.protocol.surroundings import Surroundings

# What launchers and shells set differently for the processes of one job.
_PER_PROCESS = re.compile(
    r"((LOCAL|GROUP|NODE|ROLE)_)?RANK|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
    r"|(?!SLURM_JOB_ID)(SLURMD?|OMPI|PMIX?|MPI|I_MPI|MV2|HYDRA|HYDI|PALS|PJRT|TPU|CLOUD_TPU|SSH|TMUX)_\w+"
    r"|_|SHLVL|PWD|OLDPWD|WINDOWID|(XDG|TERM)_SESSION_ID"
)
_CREDENTIAL = re.compile(r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL|PROFILE")
_SLURM_TASK = re.compile(r"(/step_\w+(?:/user)?)/task_\w+$", re.MULTILINE)
_CGROUPS = Path("/proc/self/cgroup")


def job_traits() -> list[object]:
    """Equal for the ranks of one job, and for jobs that run in the same surroundings."""
    folder, environment, cores = Surroundings.here()
    variables, job = sorted((environment or {}).items()), find_job(asks_launcher=True)
    if job and is_torch_rank():  # certainly one training run, whatever else each rank has set
        return [job, folder, [each for each in variables if _CREDENTIAL.search(each[0])]]
    variables = [each for each in variables if not _PER_PROCESS.fullmatch(each[0])]
    own_cores = None if is_one_of_several() else sorted(cores or ())  # launchers bind each rank to its own
    return [job, folder, variables, os.environ.get("PYTHONPATH"), own_cores]


def cgroups() -> str:
    """Slurm gives each task a cgroup of its own to count its usage, but limits and ends the whole step."""
    with suppress(OSError):
        return _SLURM_TASK.sub(r"\1", _CGROUPS.read_text())
    return ""
