"""What a worker says of itself: where it is, and how it is getting on."""

import resource
from dataclasses import dataclass, field, fields
from typing import NamedTuple

# In which a worker is occupied with a request, as `Usage` names them.
PHASES = ("read", "decode", "pictures", "transform", "transport")


@dataclass(slots=True)
class Usage:
    """Of one request, or many. docs/tuning.md says what each means."""

    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    pictures_seconds: float = 0.0
    transform_seconds: float = 0.0
    transport_seconds: float = 0.0
    queued_seconds: float = 0.0
    cache_hits: int = 0
    cache_misses: int = 0
    shard_hits: int = 0
    shard_misses: int = 0

    def add(self, other: "Usage") -> None:
        for name in _NAMES:
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def charge(self, phase: str, seconds: float) -> None:
        setattr(self, f"{phase}_seconds", self.seconds(phase) + seconds)

    def seconds(self, phase: str) -> float:
        seconds: float = getattr(self, f"{phase}_seconds")
        return seconds

    @property
    def busy_seconds(self) -> float:
        return sum(map(self.seconds, PHASES))


_NAMES = [each.name for each in fields(Usage)]


def storage_reads() -> int:
    """It grows whenever this process has to wait for a disk."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt


class WorkerLocation(NamedTuple):
    node_id: str
    host: str
    pid: int

    def __str__(self) -> str:
        return f"pid {self.pid} on {self.host}"


class UserCall(NamedTuple):
    """A call to a user's function that has not returned."""

    text: str
    seconds: float

    def __str__(self) -> str:
        return f"{self.text} after {self.seconds:.0f} s"


@dataclass(frozen=True)
class Activity:
    """A call that has been running for a while. `path` is the file that it is opening or scanning."""

    method: str
    path: str | None
    stack: str
    cpu_seconds: float
    user_call: UserCall | None = None


@dataclass(frozen=True)
class Status:
    """A worker's sign of life, which it gives even in the middle of a call."""

    where: WorkerLocation
    calls_finished: int
    calls_waiting: int
    activity: Activity | None
    usage: Usage = field(default_factory=Usage)
    excess_growth: int = 0  # the bytes that users' code has added to its memory, once they are too many
    time: float = 0.0  # by its own clock
    cpu_seconds: float = 0.0
    rows: int = 0  # that it has read
