"""What trainers and workers say to each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from workers.columns.column import Array, Column, Numbers
from workers.common.errors import DataError, UnreadableError
from workers.protocol.status import Location, Usage
from workers.schema.schema import Schema

NO_SPANS: Numbers = np.zeros((0, 2), np.int64)


class Lease(NamedTuple):
    """Has a worker keep what a loader needs, until a later one from the same holder.

    `spans` are rows of (first record, end), soonest needed first; None ends the lease.
    """

    holder: str
    serial: int
    spans: Numbers | None


@dataclass(frozen=True)
class Request:
    """`crashers` are records not to touch, each with the problem to report in its place.

    `attachments` are the arrays and the users' functions that the schema names by their keys. `epochs` is one
    for all the records, or one for each.
    """

    catalog_key: str
    schema: Schema
    records: Array
    attachments: dict[str, Any] = field(default_factory=dict)
    skips_bad: bool = False
    crashers: dict[int, str] = field(default_factory=dict)
    lease: Lease | None = None
    epochs: int | Numbers = 0
    seed: int = 0
    cache_bytes: int = 0

    def with_attachments(self, values: Sequence[Any]) -> "Request":
        """They travel apart from it, in the order of their keys."""
        return replace(self, attachments=dict(zip(self.attachments, values, strict=True)))

    def part(self, rows: Numbers) -> "Request":
        epochs = self.epochs if isinstance(self.epochs, int) else self.epochs[rows]
        return replace(self, records=self.records[rows], epochs=epochs)


@dataclass
class Result:
    """Decoded rows of a chunk.

    `error` is the first record that could not be read, and the rows end just before it. `positions`
    are the places in the chunk of the rows asked for; None stands for the whole chunk, in order.
    `skipped` has the rows that are blank in place of a bad record. `crashers` are those newly found.
    """

    columns: dict[str, Column]
    rows: int
    error: DataError | None = None
    positions: Numbers | None = None
    skipped: dict[int, DataError] = field(default_factory=dict)
    crashers: dict[int, str] = field(default_factory=dict)
    seconds: float = 0.0
    transport: str = "inline"
    worker: str = "trainer"
    usage: Usage = field(default_factory=Usage)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())


class Caller(NamedTuple):
    """Whose share of a worker's time a call comes out of."""

    job: str
    loader: str


@dataclass(frozen=True)
class Greeting:
    """A worker's answer to being given catalogs.

    `unindexed` numbers each one's files whose index it lacks.
    """

    where: Location
    unindexed: list[list[int]]


class UnknownCatalogError(Exception):
    """The worker has restarted, or dropped an idle catalog, and must be given it again."""


def is_unreadable(answer: object) -> bool:
    """Whether an error, a result or a list of results says that the system failed to read a file."""
    if isinstance(answer, list):
        return any(map(is_unreadable, answer))
    return isinstance(answer.error if isinstance(answer, Result) else answer, UnreadableError)
