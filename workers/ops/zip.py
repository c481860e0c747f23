"""Several datasets' records side by side."""

from dataclasses import dataclass

from workers.columns.buffers import Allocate
from workers.columns.column import Column, Numbers
from workers.columns.random import Rows
from workers.common.errors import DataError
from workers.ops.base import Stage
from workers.protocol.messages import NO_SPANS, Result
from workers.readers.shard_cache import Claim


@dataclass(frozen=True)
class Zipping:
    members: list[tuple[Stage, dict[str, str]]]
    lead: str | None

    def claims(self, records: Numbers, near: Numbers) -> list[Claim]:
        return [
            claim
            for stage, names in self.members
            for claim in stage.claims(records, near if self.lead in (None, *names.values()) else NO_SPANS)
        ]

    def read(self, rows: Rows, allocate: Allocate) -> Result:
        columns: dict[str, Column] = {}
        error = None
        for stage, names in self.members:
            result = stage.read(rows, allocate)
            rows, error = rows[: result.rows], result.error or error
            columns |= {names[name]: column for name, column in result.columns.items()}
        return Result({name: column.head(len(rows)) for name, column in columns.items()}, len(rows), error)

    def read_one(self, row: Rows) -> dict[str, Column | None]:
        return {
            names[name]: column
            for stage, names in self.members
            for name, column in stage.read_one(row).items()
        }

    def error_at(self, record: int, problem: str) -> DataError:
        return self.members[0][0].error_at(record, problem)
