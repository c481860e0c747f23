"""`Loader(collate=)`: gives each step's records to a user's function. It is only ever a tree's root."""

import copy
import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Numbers
from workers.columns.random import Rows
from workers.common.errors import DataError, RowError
from workers.functions.calls import Calls
from workers.functions.code import Code
from workers.functions.items import ItemSource
from workers.ops.base import Context, Names, Op, Resolver, Transform
from workers.protocol.collated import CollatedWriter
from workers.protocol.messages import Result
from workers.protocol.steps import Steps


@dataclass(frozen=True, eq=False, kw_only=True)
class Collate(Transform):
    """`read` gives the child's records, and `finish` makes batches of them.

    `code` is the function, or an `ItemSource` that collates its own items.
    """

    runs_user_code = True

    code: Code

    def described(self, resolver: Resolver | None = None) -> Op:
        return replace(self, schema=self.child.schema)

    def for_workers(self, names: Names) -> Op:
        return replace(self, children=(self.child.for_records(),)).described()

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        return context.read(self.child, rows, context.scratch)

    def finish(self, result: Result, rows: Rows, allocate: Allocate, context: Context) -> Result:
        if (steps := context.request.steps) is None:  # the records were read only to see if they can be
            return replace(result, columns={}, items=None)
        writer, (groups, error) = CollatedWriter(allocate), _whole_steps(steps, result)
        firsts = rows[steps.bounds[: len(groups)]]

        def locate(bad_row: RowError) -> DataError:
            problem = f"for the batch that starts with this record, {bad_row.problem}"
            return self.error_at(int(firsts.records[bad_row.row]), problem, context)

        function, name = context.function(self.code), "the collate function"
        calls, done = Calls(function, name, firsts.keys("collate").tolist(), locate), 0
        with context.timing("transform"), calls.running(context.request.epoch) as instance:
            collate = instance.bound(context.request.epoch)
            if isinstance(instance.function, ItemSource):
                collate = functools.partial(instance.function.collate, lend=writer.lend)

            def add(group: Numbers, key: int) -> None:
                writer.add(collate(self._records(result, group, context), key), group)

            for added in calls.once_each(groups, add):
                done += len(added)
        rows_done = int(steps.bounds[done])
        return replace(
            result, columns=writer.columns(), rows=rows_done, error=calls.error or error, items=None
        )

    def _records(self, result: Result, rows: Numbers, context: Context) -> list[Any]:
        first, end = int(rows.min()), int(rows.max()) + 1
        records = self.child.records_in(result, range(first, end), context)
        if not result.skipped:
            return records
        # The function may change them, so a record that is repeated is a copy.
        places = (rows - first).tolist()
        return [
            copy.deepcopy(records[at]) if at in places[:n] else records[at] for n, at in enumerate(places)
        ]


def _whole_steps(steps: Steps, result: Result) -> tuple[list[Numbers], DataError | None]:
    """Each one's rows, up to the first step that can't be made."""
    bounds = steps.bounds[steps.bounds <= result.rows]
    if not result.skipped:
        return np.split(np.arange(bounds[-1]), bounds[1:])[:-1], result.error
    is_good = ~np.isin(np.arange(result.rows), list(result.skipped))
    has_record, groups = is_good | np.isin(np.arange(result.rows), list(result.substitutes)), list[Numbers]()
    for step, start in enumerate(bounds[:-1].tolist()):
        if len(rows := steps.rows(step, is_good, has_record)) == 0:
            return groups, result.skipped[start]
        groups.append(rows)
    return groups, result.error
