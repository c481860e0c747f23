"""Several datasets' records, one dataset after another."""

from dataclasses import replace

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Column, Numbers, located
from workers.columns.random import Rows
from workers.common.errors import DataError
from workers.ops.base import Stage
from workers.ops.recipes import Joined
from workers.protocol.messages import Result
from workers.protocol.results import join
from workers.readers.shard_cache import Claim
from workers.schema.schema import FieldSpec, Schema


class Joining:
    def __init__(self, members: list[Stage], recipe: Joined, schema: Schema, scratch: Allocate) -> None:
        self._members = members
        self._recipe = recipe
        self._bounds = np.array(recipe.bounds)
        self._specs = schema.columns
        self._scratch = scratch

    def claims(self, records: Numbers, near: Numbers) -> list[Claim]:
        homes, claims = located(self._bounds, records), []
        for number, (first, end) in enumerate(self._recipe.stored_spans):
            spans = near.clip(first, end) - first
            own = records[homes == number] - self._bounds[number]
            claims += self._members[number].claims(own, spans[spans[:, 0] < spans[:, 1]])
        return claims

    def read(self, rows: Rows, allocate: Allocate) -> Result:
        homes, results = located(self._bounds, rows.records), []
        numbers = np.unique(homes).tolist() or [0]
        for number in numbers:
            places = np.flatnonzero(homes == number)
            own = Rows(rows.records[places] - self._bounds[number], rows.epochs[places], rows.seed)
            result = self._members[number].read(own, allocate if len(numbers) == 1 else self._scratch)
            columns = {
                spec.name: self._as_common(result.columns[spec.name], spec, number) for spec in self._specs
            }
            results.append(replace(result, columns=columns, positions=None if len(numbers) == 1 else places))
        return join(results, allocate)

    def read_one(self, row: Rows) -> dict[str, Column | None]:
        number = int(located(self._bounds, row.records)[0])
        columns = self._members[number].read_one(replace(row, records=row.records - self._bounds[number]))
        for spec in self._specs:
            if (column := columns.get(spec.name)) is not None:
                columns[spec.name] = self._as_common(column, spec, number)
        return columns

    def error_at(self, record: int, problem: str) -> DataError:
        number = int(located(self._bounds, np.array([record]))[0])
        return self._members[number].error_at(record - int(self._bounds[number]), problem)

    def _as_common(self, column: Column, spec: FieldSpec, member: int) -> Column:
        """With the shapes and flags that it lacks if only another member's field varies or has a default."""
        shapes, valid = column.shapes, None
        if spec.varies and shapes is None:
            (own,) = (
                each.shape for each in self._recipe.members[member].schema.fields if each.name == spec.name
            )
            shapes = np.tile(np.array(own, np.int64), (len(column), 1))
        if spec.default is not None:
            valid = np.ones(len(column), bool) if column.valid is None else column.valid
        return replace(column, shapes=shapes, valid=valid)
