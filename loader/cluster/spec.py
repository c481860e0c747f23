"""What a service is made from."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from loader.interop.launchers import launched_on_this_host
from workers.common.arguments import whole_number
from workers.common.errors import ConfigError
from workers.common.machine import core_count
from workers.common.threads import start

UNNAMED = ""  # the service that a host's trainers share in local mode, which grows to what they ask for
JOB_PREFIX = "."  # with a digest, stands for that name on a Ray that several jobs share


def is_named(service: str) -> bool:
    return service != UNNAMED and not service.startswith(JOB_PREFIX)


def service_name(option: str, name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,62}", name, re.ASCII):
        raise ConfigError(
            f"{option} is {name!r}. A service's name has up to 63 letters, digits, dots, dashes and "
            "underscores, and begins with neither a dot nor a dash."
        )
    return name


@dataclass
class WorkerSpec:
    """`cpus` are reserved for each worker, on a node that has all the `labels`."""

    count: int | None = None
    cpus: float = 0
    labels: dict[str, str] | None = None

    def __post_init__(self) -> None:
        if self.count is not None:
            whole_number("count", self.count, least=1)
        if not 0 <= self.cpus < math.inf or (self.cpus > 1 and self.cpus % 1):
            raise ConfigError(f"cpus is {self.cpus:g}. Give a fraction from 0 to 1, or a whole number.")


@dataclass
class ServiceSpec:
    """Each of `loaders` is pickled arguments for a `Loader`, which the service only hands out."""

    name: str
    workers: WorkerSpec = field(default_factory=WorkerSpec)
    loaders: dict[str, bytes] = field(default_factory=dict)
    surroundings: bytes = field(default=b"", compare=False, repr=False)  # in local mode, those of its starter


class RankGroup(NamedTuple):
    """Trainers that share workers on a cluster with no service."""

    name: str
    ranks: int


# Each is a Python process of about 100 MB, and more than this rarely helps one host's trainers.
MOST_DEFAULT_WORKERS = 32


def default_local_workers() -> int:
    """MPI and Slurm bind each rank to cores of its own, and the workers serve all of a host's ranks."""
    cores, ranks = core_count(), launched_on_this_host()
    if ranks > 1 and hasattr(os, "sched_setaffinity"):
        cores = min(cores * ranks, start(_cores_if_unbound).result())
    return min(cores, MOST_DEFAULT_WORKERS)


def _cores_if_unbound() -> int:
    """For a thread of its own. The system leaves out the cores that the job's cgroup doesn't have."""
    with suppress(OSError):
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    return core_count()
