"""The seam between a trainer and whatever reads and decodes for it."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeAlias

from loader.cluster.protocol import RankSettings
from workers.columns.column import Numbers
from workers.common.errors import DataError, WorkerError
from workers.common.limits import Limits
from workers.ops.base import Op
from workers.ops.files import Files
from workers.protocol.catalog import FileSummary, Index, Opening
from workers.protocol.messages import Request, Result
from workers.protocol.status import UserCall
from workers.schema.schema import Schema

Outcomes: TypeAlias = Generator[FileSummary | DataError, None, None]

_SECONDS_TO_REPLY = 0.5


class StoppedError(Exception):
    """A wait was ended by its `stop` event."""


def seconds_left(calls: Sequence[UserCall], timeout: float, headline: str) -> float:
    """For a wait that has timed out. Each call to a user's function has all of the timeout to itself."""
    longest = max(calls, key=lambda call: call.seconds, default=None)
    if longest is None:
        raise WorkerError(f"{headline} If reading takes that long, raise timeout=.")
    if longest.seconds >= timeout:
        raise WorkerError(f"{longest}, and timeout is {timeout:g}. If it needs longer, raise timeout=.")
    return timeout - longest.seconds + _SECONDS_TO_REPLY


class Pending(Protocol):
    def result(self, stop: threading.Event) -> list[Result]:
        """Results that together cover the request. Raises a LoaderError at the executor's deadline."""

    def cancel(self) -> None: ...


class Workers(NamedTuple):
    names: list[str]
    size: int  # how many requests they work on at once; 0 if only while the caller waits
    retries: int
    own_shards: bool = False  # so a request for cached shards is split among them
    # A Ray call costs a millisecond or two of CPU whatever its size, so it should carry many steps;
    # but not so many that a reset or a retry wastes much.
    chunk_bytes: int = 32 << 20
    chunks_each: float = 2  # in flight, so that each has its next at hand


class Executor(ABC):
    """All give the same bytes. One starts nothing before it is used, and is for one thread at a time."""

    prefetch_thread: threading.Thread | None = None  # the latest, which the next must wait for

    @property
    @abstractmethod
    def workers(self) -> Workers:
        """As they are now. They may join and leave, and Ray's are known once a tree is open."""

    @abstractmethod
    def index(self, paths: list[str], opening: Opening) -> Outcomes:
        """Each file's summary or error, in order. Closing it gives up on the rest."""

    @abstractmethod
    def indexes(self, files: list[FileSummary], limits: Limits) -> Iterator[Index]:
        """Of files that it has indexed, in order."""

    @abstractmethod
    def describe(self, files: Files) -> Schema: ...

    @abstractmethod
    def open(self, tree: Op) -> object:
        """Start getting the workers ready for a resolved tree. It is sent to each of them once."""

    @abstractmethod
    def submit(self, tree: Op, request: Request, capacity: int, parts: int = 1) -> Pending:
        """Start on a request, as `parts` results of up to about `capacity` bytes, or one for each owner."""

    def await_workers(self, tree: Op) -> None:
        """Wait until every worker has the tree open. Raises if one can't."""
        self.open(tree)

    def compare_ranks(self, settings: RankSettings, waits: bool) -> bool:
        """Have them checked against the other ranks', if it can. False if it must be asked again later."""
        return True

    def close(self) -> None:  # noqa: B027
        """Free what it keeps. It is not used again."""


class Parts(NamedTuple):
    """Several requests as one. Each comes with the places of its rows in the whole."""

    parts: Sequence[tuple[Pending, Numbers]]

    def result(self, stop: threading.Event) -> list[Result]:
        if len(self.parts) == 1:
            return self.parts[0][0].result(stop)
        return [
            replace(result, positions=places if result.positions is None else places[result.positions])
            for pending, places in self.parts
            for result in pending.result(stop)
        ]

    def cancel(self) -> None:
        for pending, _ in self.parts:
            pending.cancel()
