"""What trainers and workers say to each other."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from workers.columns.column import Array, Column, Numbers
from workers.common.errors import DataError, UnreadableError
from workers.common.limits import Limits
from workers.io.stores.errors import ThrottledError
from workers.protocol.blocks import Block, Dropped
from workers.protocol.catalog import FileSummary
from workers.protocol.output import Output
from workers.protocol.status import Usage, WorkerLocation
from workers.protocol.steps import Steps

NO_SPANS: Numbers = np.zeros((0, 2), np.int64)


@dataclass(frozen=True)
class Request:
    """Asks for some records of a tree that the worker has open.

    epochs: those that the records' random draws are keyed by: one for all, or one for each.
    allows_missing: for one record, as `data[i]` reads it. A value that it lacks is left out of the result.
    most_bytes: the memory that reading may ask for. Past that it stops, and the result `is_over_budget`.
    crashers: records not to touch, each with the problem to report in its place.
    upcoming: rows of (first, end) of the stored records that the loader will ask for next, soonest first.
        Their shards stay pinned until a request for the same `owner` with a higher `serial` names others.
    epoch: the loader's, for functions that ask for it.
    replaces_bad: a bad record that is skipped has another in its place.
    steps: for a tree that collates, which rows go together.
    given: for such a tree or a stream's, the records, if they have been read already.
    is_local: its shards are of the trainer's own lanes, so their owners are on its node if that has workers.
    asks_if_random: the result is to say whether it `has_drawn`.
    ahead: as `upcoming`, for files that are read at random, and may be quicker to read in sequence first.
    block: for a tree that reads a stream, in place of records. Its only record is then its lane.
    """

    records: Array
    epochs: int | Numbers = 0
    seed: int = 0
    skips_bad: bool = False
    allows_missing: bool = False
    cache_bytes: int = 0
    most_bytes: float = math.inf
    crashers: dict[int, str] = field(default_factory=dict)
    upcoming: Numbers | None = None
    owner: int = 0
    serial: int = 0
    epoch: int = 0
    replaces_bad: bool = False
    steps: Steps | None = None
    given: "Result | None" = None
    is_local: bool = False
    asks_if_random: bool = False
    ahead: Numbers | None = None
    block: Block | None = None

    def part(self, rows: Numbers | slice) -> "Request":
        epochs = self.epochs if isinstance(self.epochs, int) else self.epochs[rows]
        share = max(len(records := self.records[rows]), 1) / max(len(self.records), 1)
        part = replace(self, records=records, epochs=epochs, most_bytes=share * self.most_bytes)
        return part if len(records) == len(self.records) else replace(part, steps=None, given=None)


@dataclass
class Result:
    """Decoded rows of a chunk.

    `error` is the first record that could not be read, and the rows end just before it. `positions`
    are the places in the chunk of the rows asked for; None stands for the whole chunk, in order.
    `skipped` has the rows that are blank in place of a bad record. `crashers` are those newly found.
    `spent` is the memory that reading asked for. A result that `is_over_budget` has no rows or columns.

    `substitutes` has the record in each skipped row that isn't blank. `items` are the records of a tree that
    was asked for those, in place of columns. `output` is what the user's code printed and warned of.
    `dropped` has the bad records of a stream's block, which have no rows.
    """

    columns: dict[str, Column]
    rows: int
    error: DataError | None = None
    positions: Numbers | None = None
    skipped: dict[int, DataError] = field(default_factory=dict)
    crashers: dict[int, str] = field(default_factory=dict)
    spent: int = 0
    is_over_budget: bool = False
    has_drawn: bool = False
    seconds: float = 0.0
    transport: str = "inline"
    worker: str = "trainer"
    usage: Usage = field(default_factory=Usage)
    substitutes: dict[int, int] = field(default_factory=dict)
    items: list[Any] | None = None
    output: Output | None = None
    dropped: list[Dropped] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())


class Caller(NamedTuple):
    """Whose share of a worker's time a call comes out of."""

    job: str
    loader: str


class Opened(NamedTuple):
    """A worker's answer to being sent trees. It opens them only if it lacks no file's index."""

    where: WorkerLocation
    unindexed: list[FileSummary]
    limits: Limits


class UnknownTreeError(Exception):
    """The worker has restarted, or has not heard from the loader for long, and needs its trees again."""


def is_unreadable(answer: object) -> bool:
    """Whether an error, a result or a list of results says that the system failed to read a file."""
    if isinstance(answer, list):
        return any(map(is_unreadable, answer))
    error = answer.error if isinstance(answer, Result) else answer
    # A store that is throttling has been tried for all the time there is.
    return isinstance(error, UnreadableError) and not isinstance(error, ThrottledError)
