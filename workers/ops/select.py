"""Some of a dataset's records, under new numbers."""

from dataclasses import dataclass, replace

from workers.columns.buffers import Allocate
from workers.columns.column import Column, Numbers
from workers.columns.random import Rows
from workers.common.errors import DataError
from workers.ops.base import Stage
from workers.protocol.messages import Result
from workers.readers.shard_cache import Claim


@dataclass(frozen=True)
class Selecting:
    inner: Stage
    picks: Numbers

    def claims(self, records: Numbers, near: Numbers) -> list[Claim]:
        return self.inner.claims(self.picks[records], near)

    def read(self, rows: Rows, allocate: Allocate) -> Result:
        return self.inner.read(replace(rows, records=self.picks[rows.records]), allocate)

    def read_one(self, row: Rows) -> dict[str, Column | None]:
        return self.inner.read_one(replace(row, records=self.picks[row.records]))

    def error_at(self, record: int, problem: str) -> DataError:
        return self.inner.error_at(int(self.picks[record]), problem)
