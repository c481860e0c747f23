"""What a worker says of itself: where it is, and how it is getting on."""

from dataclasses import dataclass, field
from typing import NamedTuple

from workers.effort import Effort


class Whereabouts(NamedTuple):
    node_id: str
    host: str
    pid: int

    def __str__(self) -> str:
        return f"pid {self.pid} on {self.host}"


@dataclass(frozen=True)
class Activity:
    """A call that has been running for a while. `path` is the file that it is opening or scanning."""

    method: str
    path: str | None
    stack: str
    cpu_seconds: float


@dataclass(frozen=True)
class Pulse:
    """A worker's sign of life, which it gives even in the middle of a call."""

    where: Whereabouts
    calls_finished: int
    calls_waiting: int
    activity: Activity | None
    effort: Effort = field(default_factory=Effort)
