"""A loader's options, checked."""

import math
import numbers
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from loader.batch import Output
from loader.batching import Batching
from loader.cluster.spec import service_name
from loader.interop.ranks import Rank
from loader.plans.planner import LastBatch
from workers.common.arguments import byte_size, check_choice, is_integer, whole_number
from workers.common.errors import ConfigError
from workers.common.machine import memory_limit
from workers.io.stores.retry import DEFAULT_TIMEOUT

OnError: TypeAlias = Literal["raise", "skip"]
ExecutorName: TypeAlias = Literal["ray", "threads", "inline"]
TransportName: TypeAlias = Literal["auto", "object_store"]

_CHOICES = {
    "last_batch": LastBatch,
    "output": Output,
    "on_error": OnError,
    "transport": TransportName,
    "executor": ExecutorName,
}
_DEFAULT_PREFETCH = 256 << 20


@dataclass
class Settings:
    """`Loader` documents these."""

    batch_size: int
    shuffle: bool
    seed: int
    last_batch: LastBatch
    rank: Rank
    world_size: int | None
    workers: int | None
    output: Output = "numpy"
    on_error: OnError = "raise"
    max_skipped: int = 0
    prefetch: int | str | None = None
    timeout: float = DEFAULT_TIMEOUT
    transport: TransportName = "auto"
    service: str | None = None
    job: str | None = None
    name: str = "loader"
    shuffle_window: int | None = None
    cache: int | str | None = None
    restored_window: int | None = None  # from a saved state, where it wins over the default
    batching: Batching | None = None
    executor: ExecutorName = "ray"

    def __post_init__(self) -> None:
        self.batch_size = whole_number("batch_size", self.batch_size, least=1)
        self.max_skipped = whole_number("max_skipped", self.max_skipped)
        if isinstance(self.rank, str):
            if self.rank != "auto":
                raise ConfigError(f"rank is {self.rank!r}. Give a whole number from 0, or 'auto'.")
        elif self.rank is not None:
            self.rank = whole_number("rank", self.rank)
        for name, least in (("world_size", 1), ("workers", 0), ("shuffle_window", 1)):
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name), least))
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        if not isinstance(self.shuffle, bool | np.bool_):
            raise ConfigError(f"shuffle is {self.shuffle!r}. Give True or False.")
        if not is_integer(self.seed) or not -(2**63) <= int(self.seed) < 2**64:
            raise ConfigError(
                f"seed is {self.seed!r}. Give a whole number of up to 64 bits, the same on all ranks."
            )
        self.shuffle, self.seed = bool(self.shuffle), int(self.seed)
        if not isinstance(self.timeout, numbers.Real) or not 0 < self.timeout < math.inf:
            raise ConfigError(f"timeout is {self.timeout!r}. Give a number of seconds above 0.")
        if self.service is not None:
            self.service = service_name("service", self.service)
            if self.executor != "ray":
                raise ConfigError(
                    f"executor is {self.executor!r}, but a service's workers are Ray's. Leave one out."
                )
        if self.job is not None and not (isinstance(self.job, str) and self.job):
            raise ConfigError(f"job is {self.job!r}. Give a name that only this job's ranks use.")
        if not isinstance(self.batching, Batching | None):
            raise ConfigError(
                f"batching is {self.batching!r:.80}. Give Buckets, TokenBudget or Packed, as in "
                "Buckets('tokens')."
            )
        if self.cache is not None:
            self.cache = byte_size("cache", self.cache)
        if self.prefetch is not None:
            self.prefetch = byte_size("prefetch", self.prefetch)

    @property
    def is_inline(self) -> bool:
        return self.workers == 0 or self.executor == "inline"

    @property
    def prefetch_bytes(self) -> int:
        return min(_DEFAULT_PREFETCH, memory_limit() // 16) if self.prefetch is None else int(self.prefetch)
