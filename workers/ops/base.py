"""What every stage offers, and the first one, which is a reader."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from workers.columns.buffers import Allocate
from workers.columns.column import Column, Numbers
from workers.columns.random import Rows
from workers.common.errors import DataError, RowError
from workers.protocol.messages import Result
from workers.protocol.results import up_to_error
from workers.readers.base import Reader
from workers.readers.shard_cache import Claim
from workers.schema.schema import Schema


class Stage(Protocol):
    """Made for one request."""

    def claims(self, records: Numbers, near: Numbers) -> list[Claim]:
        """As `Reader.claim`, for every reader below it."""

    def read(self, rows: Rows, allocate: Allocate) -> Result:
        """Up to the first bad record."""

    def read_one(self, row: Rows) -> dict[str, Column | None]:
        """With None for a value that is missing and has no default."""

    def error_at(self, record: int, problem: str) -> DataError: ...


@dataclass(frozen=True)
class Reading:
    reader: Reader
    schema: Schema

    def claims(self, records: Numbers, near: Numbers) -> list[Claim]:
        return [claim] if (claim := self.reader.claim(self.schema, records, near)) else []

    def read(self, rows: Rows, allocate: Allocate) -> Result:
        return self.reader.read(self.schema, rows.records, allocate)

    def read_one(self, row: Rows) -> dict[str, Column | None]:
        return self.reader.read_one(self.schema, int(row.records[0]))

    def error_at(self, record: int, problem: str) -> DataError:
        return self.reader.error_at(record, problem)


class Transforming:
    """A stage that changes the records of one other."""

    def __init__(self, inner: Stage) -> None:
        self._inner = inner

    def claims(self, records: Numbers, near: Numbers) -> list[Claim]:
        return self._inner.claims(records, near)

    def error_at(self, record: int, problem: str) -> DataError:
        return self._inner.error_at(record, problem)

    def _placed(self, bad_row: RowError, rows: Rows) -> DataError:
        error = self.error_at(int(rows.records[bad_row.row]), bad_row.problem)
        error.field = bad_row.field
        return error

    def _up_to_error(
        self, make: Callable[[int], dict[str, Column]], rows: Rows, error: DataError | None
    ) -> Result:
        return up_to_error(make, len(rows), lambda bad_row: self._placed(bad_row, rows), error)
