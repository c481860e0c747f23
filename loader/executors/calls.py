"""A call that some worker is to answer, and each attempt at it."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from loader.executors.handles import WorkerHandle
from loader.executors.transport import Loan
from workers.common.retry import Backoff

SLOWEST_READ = 10e6  # bytes per second that storage is given before a call counts as stuck


@dataclass(eq=False)
class Call:
    method: str
    arguments: tuple[Any, ...]
    needs_trees: bool = True
    owner: WorkerHandle | None = None  # the worker that should answer, unless it is unwell
    is_cached: bool = False  # a read of the owner's shards, which any other worker would have to fetch
    goes_by_rows: bool = True  # so other calls' times show whether it is late
    is_brief: bool = False  # so it doesn't count towards its worker's load
    capacity: int | None = None  # for a read: the bytes to lend
    rows: int = 0
    allowance: float = 0.0  # seconds beyond the usual, for a long job
    then: Callable[[Any], None] | None = None  # given the answer
    deaths: int = 0  # of workers that had it
    backoff: Backoff | None = None
    not_before: float = 0.0
    unreadable_on: set[WorkerHandle] = field(default_factory=set)
    is_done: bool = False
    answer: Any = None


@dataclass(eq=False)
class Attempt:
    """Kept until the worker replies, even if the call has moved on, so that its loan is not reused."""

    call: Call
    worker: WorkerHandle
    future: "Future[Any]"
    loan: Loan | None
    started: float = field(default_factory=time.monotonic)
    is_overtaken: bool = False
    _ended: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        # The callback must not hold the attempt, or a cycle would keep the loan out.
        ended = self._ended
        self.future.add_done_callback(lambda _: ended.append(time.monotonic()))

    @property
    def seconds(self) -> float:
        """Until the reply came, which may be long before it is looked at."""
        return (self._ended[0] if self._ended else time.monotonic()) - self.started
