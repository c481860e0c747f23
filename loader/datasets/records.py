"""Reads a dataset's records in this process, for `data[i]`, a loop and `data.column`."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from loader.datasets.resolve import resolve
from loader.executors.inline import InlineExecutor
from workers.ops.base import Op
from workers.ops.project import Project
from workers.pickling.values import with_own_classes
from workers.protocol.location import Location
from workers.protocol.messages import Request, Result
from workers.schema.python_values import rows_in, value_of

_RECORDS_AHEAD, _BYTES_AHEAD, _MOST_BYTES_AHEAD = 1024, 4 << 20, 64 << 20
_SECONDS_AHEAD = 0.05


class RecordReader:
    """It keeps the files open. With a `name`, it reads only that field."""

    def __init__(self, tree: Op, executor: InlineExecutor, name: str | None = None) -> None:
        self._tree = resolve(tree, executor, with_schema=name is not None or not tree.has_items)
        self._executor = executor
        self._specs = self._tree.schema.fields if name is None else (self._tree.schema[name],)
        self._asked = Project(children=(self._tree,), names=None if name is None else (name,))

    def record(self, number: int) -> Any:
        result = self._executor.read(self._asked, Request(np.array([number]), allows_missing=True))
        if result.error:
            raise result.error
        return self._record_in(result, 0)

    def locate(self, number: int) -> list[Location]:
        return self._executor.open(self._asked).locate(number)

    def records(self, numbers: range) -> Iterator[Any]:
        for result in self._results(numbers, _RECORDS_AHEAD):
            if isinstance(result, int):
                yield self.record(result)
            else:
                yield from (self._record_in(result, row) for row in range(result.rows))

    def column(self) -> Any:
        (spec,), numbers = self._specs, range(self._tree.count)
        if not (spec.is_string or spec.varies):
            column = np.empty((len(numbers), *(size or 0 for size in spec.shape)), spec.delivered_type)
            done, most = 0, max(1, _BYTES_AHEAD // max(column[:1].nbytes, 1))
            for result in self._results(numbers, most):
                if isinstance(result, int):
                    break  # which is a missing value, or raises below
                column[done : done + result.rows] = rows_in(
                    result.columns[spec.name], spec, range(result.rows)
                )
                done += result.rows
            else:
                return column
        return [record[spec.name] for record in self.records(numbers)]

    def _results(self, numbers: range, most: int) -> Iterator[Result | int]:
        """A number is that of a record with an error. It may only lack a value, which is None when alone."""
        ahead = 1
        while numbers:
            some, budget = numbers[:ahead], _MOST_BYTES_AHEAD if ahead > 1 else math.inf
            request = Request(np.arange(some.start, some.stop, some.step), most_bytes=budget)
            result = self._executor.read(self._asked, request)
            if result.rows:
                yield result
            # Items are of unknown size, and may each take long.
            by_time = _SECONDS_AHEAD / max(result.seconds, 1e-9) if result.items else math.inf
            fitting = max(1, int(result.rows * min(_BYTES_AHEAD / max(result.spent, 1), by_time)))
            numbers, ahead = numbers[result.rows :], min(2 * ahead, most, fitting)
            if result.error:
                yield numbers[0]
                numbers, ahead = numbers[1:], result.rows + 1

    def _record_in(self, result: Result, row: int) -> Any:
        if result.items is not None:
            return with_own_classes(result.items[row])
        return {spec.name: value_of(result.columns.get(spec.name), spec, row) for spec in self._specs}
