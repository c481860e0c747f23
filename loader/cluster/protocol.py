"""What trainers and a service's manager say to each other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loader import import_check
from workers.common.errors import ConfigError, WorkerError
from workers.protocol.status import WorkerLocation


class RankSettings(NamedTuple):
    """What the ranks of a job must agree on for their batches to fit together."""

    job: str
    data: str
    shuffle: bool
    seed: int | None
    shuffle_window: int | None
    batch_size: int
    last_batch: str
    world_size: int
    batching: str | None = None
    lengths: str | None = None
    map_versions: str | None = None
    lanes: int = 1


@dataclass(frozen=True)
class LoaderReport:
    name: str
    job: str | None
    rank: int | None
    world_size: int | None
    files: str
    batches: int
    rank_settings: RankSettings | None
    figures: dict[str, Any] = field(default_factory=dict)  # for `loader status`
    key: str = ""
    worker_seconds: float = 0.0


@dataclass(frozen=True)
class Heartbeat:
    """One trainer process's open loaders. `known_settings` has those of its closed ones too."""

    trainer: WorkerLocation
    loaders: list[LoaderReport]
    known_settings: frozenset[RankSettings]
    workers: int
    timeout: float | None
    revision: str | None  # of the worker list that the trainer has
    is_outside: bool = False


@dataclass(frozen=True)
class Replacement:
    """A worker that died or stalled. `stack` is where it was stuck, if that is known."""

    time: float
    worker: int
    host: str
    pid: int
    reason: str
    stack: str | None = None

    def describe(self, worker_name: Callable[[int], str] = "worker{}".format) -> str:
        who = f"{worker_name(self.worker)} (pid {self.pid} on {self.host})"
        headline = f"{who} was replaced: it {self.reason}"
        return f"{headline}, at:\n{self.stack.rstrip()}" if self.stack else headline


REMOVED = ""  # in place of the node of a worker whose number is out of use


class Endpoint(NamedTuple):
    """Where a node serves outside trainers. The head has no `address`, since they have their own for it."""

    address: str | None
    workers: int


@dataclass(frozen=True)
class WorkerList:
    """Each worker's node by number, or None while it isn't running. `problem` is why none can be."""

    revision: str
    nodes: list[str | None]
    replaced: list[Replacement]
    problem: str
    endpoints: list[Endpoint] = field(default_factory=list)


@dataclass(frozen=True)
class Reply:
    """`worker_list` is None if it hasn't changed. `is_in_doubt`: a rank that disagrees may have gone."""

    worker_list: WorkerList | None
    conflicts: dict[RankSettings, str]
    is_in_doubt: bool
    seconds_to_next: float


class UnansweredError(WorkerError):
    """A part of the service is starting, restarting or out of reach."""


class NoServiceError(ConfigError):
    """It has not been started, or has been stopped."""


def failure_to_start(problem: str) -> WorkerError:
    advice = "Check that every node has shardloader."
    if hiding := import_check.in_working_folder():
        advice = f"Ray has them import from this folder, where {hiding} Rename it, or start elsewhere."
    return WorkerError(f"The workers don't start. {advice}\n{problem}")
