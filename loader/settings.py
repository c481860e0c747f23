"""A loader's options, checked."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from loader.batch import Output
from loader.batching import Batching, GroupBy, Packed
from loader.cluster.spec import service_name
from loader.interop.ranks import Rank
from loader.plans.planner import LastBatch, Planner, Share
from workers.common.arguments import byte_size, check_choice, is_integer, whole_number
from workers.common.errors import ConfigError
from workers.common.machine import memory_limit
from workers.functions.code import Code
from workers.io.stores.retry import DEFAULT_TIMEOUT
from workers.orders.lanes import MOST_LANES
from workers.orders.shuffle import Ordering
from workers.protocol.steps import Remedy

OnError: TypeAlias = Literal["raise", "skip", "replace"]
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


@dataclass(frozen=True)
class Collation:
    """A collate function, with what `DataLoader` adds to one.

    planner: makes the planner from an order, a batch size and `last_batch`, in place of the usual one.
    keeps_filler: the function gets every row that is planned.
    prepare: is applied to each of its results in the trainer, ahead of need.
    depth: how many requests to have in flight.
    """

    code: Code
    planner: Callable[[Ordering, int, LastBatch], Planner] | None = None
    keeps_filler: bool = False
    prepare: Callable[[Any], Any] | None = None
    depth: int | None = None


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
    max_skipped: int | float | None = 0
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
    collate: Collation | None = None
    lanes: int | Literal["auto"] | None = None
    restored_lanes: int | None = None  # likewise, or from the first batch
    disk_cache: int | str | None = None
    steps_per_epoch: int | None = None
    restored_history: str | None = None  # of a named mix or a stream, likewise
    restored_marks: tuple[str, ...] = ()  # of a stream, for a loader that is pickled
    share: Share | None = None  # of an outside trainer's steps, in a session that a service runs for it

    def __post_init__(self) -> None:
        self.batch_size = whole_number("batch_size", self.batch_size, least=1)
        self.max_skipped = _most_skipped(self.max_skipped)
        if isinstance(self.rank, str):
            if self.rank != "auto":
                raise ConfigError(f"rank is {self.rank!r}. Give a whole number from 0, or 'auto'.")
        elif self.rank is not None:
            self.rank = whole_number("rank", self.rank)
        for name, least in (("world_size", 1), ("workers", 0), ("shuffle_window", 1), ("steps_per_epoch", 1)):
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name), least))
        if self.lanes is not None and self.lanes != "auto":
            if not is_integer(self.lanes) or not 1 <= self.lanes <= MOST_LANES:
                raise ConfigError(
                    f"lanes is {self.lanes!r}. Give a number from 1 to {MOST_LANES:,}, or 'auto'."
                )
            self.lanes = int(self.lanes)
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
        self._check_batching()
        if self.cache is not None:
            self.cache = byte_size("cache", self.cache)
        if self.disk_cache is not None:
            self.disk_cache = byte_size("disk_cache", self.disk_cache)
        if self.prefetch is not None:
            self.prefetch = byte_size("prefetch", self.prefetch)

    def _check_batching(self) -> None:
        if not isinstance(self.batching, Batching | None):
            raise ConfigError(
                f"batching is {self.batching!r:.80}. Give Buckets, TokenBudget, Packed or GroupBy, as in "
                "Buckets('tokens')."
            )
        if isinstance(self.batching, GroupBy) and self.last_batch == "roll_over":
            raise ConfigError("last_batch is 'roll_over', which GroupBy lacks. Give 'pad' or 'discard'.")
        if isinstance(self.batching, GroupBy) and self.lanes not in (None, 1):
            raise ConfigError(
                "lanes can't go with GroupBy, whose steps draw on all the records. Leave one out."
            )
        if isinstance(self.batching, Packed) and self.on_error == "replace":
            raise ConfigError(
                "on_error is 'replace', but no other record fits a packed row's gap. Give 'skip'."
            )
        if self.collate and isinstance(self.batching, Packed):
            raise ConfigError("collate takes whole records, which Packed cuts and joins. Leave one out.")
        if self.collate and self.output != "numpy":
            raise ConfigError(f"output is {self.output!r}, but collate makes the batches. Leave one out.")

    @property
    def skips_bad(self) -> bool:
        return self.on_error != "raise"

    @property
    def remedy(self) -> Remedy:
        """With batching, a record from elsewhere might not fit the step."""
        return "nothing" if self.on_error != "replace" else "repeat" if self.batching else "substitute"

    @property
    def is_inline(self) -> bool:
        return self.workers == 0 or self.executor == "inline"

    @property
    def prefetch_bytes(self) -> int:
        return min(_DEFAULT_PREFETCH, memory_limit() // 16) if self.prefetch is None else int(self.prefetch)


def _most_skipped(given: object) -> int | float | None:
    if given is None or (is_integer(given) and given >= 0):
        return None if given is None else int(given)
    if isinstance(given, float | np.floating) and 0 <= given <= 1:
        return float(given)
    raise ConfigError(f"max_skipped is {given!r}. Give a whole number, a share such as 0.01, or None.")
