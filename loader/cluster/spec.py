"""What a service is made from."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from workers.common.arguments import whole_number
from workers.common.errors import ConfigError
from workers.common.machine import core_count

UNNAMED = ""  # the service that a host's trainers share in local mode, which grows to what they ask for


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


class RankGroup(NamedTuple):
    """Trainers that share workers on a cluster with no service."""

    name: str
    ranks: int


# Each is a Python process of about 100 MB, and more than this rarely helps one host's trainers.
MOST_DEFAULT_WORKERS = 32


def default_local_workers() -> int:
    return min(core_count(), MOST_DEFAULT_WORKERS)
