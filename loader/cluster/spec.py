"""What a service is made from."""

import math
import os
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from loader.interop.launchers import launched_on_this_host
from workers.common.arguments import whole_number
from workers.common.errors import ConfigError, suggest
from workers.common.machine import core_count
from workers.common.threads import start

UNNAMED = ""  # the service that a host's trainers share in local mode, which grows to what they ask for
JOB_PREFIX = "."  # with a digest, stands for that name on a Ray that several jobs share

# These options of a loader differ between trainers or runs, or the service itself decides them.
NOT_HELD = ("service", "executor", "rank", "job")


def is_named(service: str) -> bool:
    return service != UNNAMED and not service.startswith(JOB_PREFIX)


def service_name(option: str, name: object) -> str:
    if isinstance(name, str) and re.search(r"://|:\d", name):
        # Without the URL, which may have a secret in it.
        raise ConfigError(
            f"{option} looks like an address. Give the service's name alone, on its machine or its cluster. "
            "From outside, only connect reaches it, at a URL such as grpc://HOST:PORT/NAME."
        )
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,62}", name, re.ASCII):
        raise ConfigError(
            f"{option} is {name!r}. A service's name has up to 63 letters, digits, dots, dashes and "
            "underscores, and begins with neither a dot nor a dash."
        )
    return name


@dataclass
class WorkerSpec:
    """`cpus` are reserved for each worker, on a node that has all the `labels`.

    With `min` and `max` in place of `count`, the service sizes itself. It removes workers that it has not
    needed for `shrink_after` seconds.
    """

    count: int | None = None
    cpus: float | None = None
    labels: dict[str, str] | None = None
    min: int | None = None
    max: int | None = None
    shrink_after: float = 60.0

    def __post_init__(self) -> None:
        if self.count is not None:
            whole_number("count", self.count, least=1)
        if self.max is not None:
            self.min = whole_number("min", 1 if self.min is None else self.min, least=1)
            self.max = whole_number("max", self.max, least=self.min)
            if self.count is not None:
                raise ConfigError("count is a fixed number of workers. Give that, or min and max.")
        elif self.min is not None:
            raise ConfigError("min is for a service that sizes itself. Give max too, or give count alone.")
        if not (isinstance(self.shrink_after, int | float) and 0 < self.shrink_after < math.inf):
            raise ConfigError(f"shrink_after is {self.shrink_after!r}. Give a number of seconds above 0.")
        if self.cpus is None:  # only a reservation makes Ray's autoscaler add nodes
            self.cpus = int(self.max is not None)
        cpus = self.cpus
        if not isinstance(cpus, int | float) or not 0 <= cpus < math.inf or (cpus > 1 and cpus % 1):
            raise ConfigError(f"cpus is {cpus!r}. Give a fraction from 0 to 1, or a whole number.")

    @property
    def avoids_gpus(self) -> bool:
        """A worker keeps its node from Ray's autoscaler, and a node with GPUs is dear."""
        return bool(self.max and self.cpus and not self.labels)


@dataclass
class ListenSpec:
    """Where and how a service serves outside trainers. It knows only the SHA-256 digest of their token.

    endpoint: the class of the actor that does so on each node.
    tls: the certificate and its key, in PEM.
    serial: tells this service's endpoints from any that an earlier one of its name left.
    """

    host: str
    port: int
    endpoint: type
    token_digest: bytes = field(repr=False)
    tls: tuple[bytes, bytes] | None = field(default=None, repr=False)
    serial: str = field(default_factory=lambda: secrets.token_hex(4), compare=False)


@dataclass
class ServiceSpec:
    """Each of `loaders` is pickled arguments for a `Loader`, which the manager only hands out."""

    name: str
    workers: WorkerSpec = field(default_factory=WorkerSpec)
    loaders: dict[str, bytes] = field(default_factory=dict, repr=False)
    surroundings: bytes = field(default=b"", compare=False, repr=False)  # in local mode, those of its starter
    listen: ListenSpec | None = None
    loaders_key: str = field(default="", compare=False)  # under which the head has them

    def loader(self, name: str) -> bytes:
        if name not in self.loaders:
            raise ConfigError(
                f"Service {self.name!r} has no loader {name!r:.200}. {suggest(name, self.loaders)}"
            )
        return self.loaders[name]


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
