"""`Loader(collate=)`: gives each step's records to a user's function. It is only ever a tree's root."""

import copy
import functools
import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workers.columns.buffers import Allocate, Counted, fresh
from workers.columns.column import Numbers
from workers.columns.random import Rows
from workers.common.errors import DataError, RowError
from workers.functions.calls import Calls
from workers.functions.code import Code
from workers.functions.items import ItemSource
from workers.ops.base import Context, Names, Op, Read, Resolver, Transform
from workers.protocol.collated import CollatedWriter
from workers.protocol.messages import Result
from workers.protocol.steps import Steps

# Items are collated while they are still in the CPU's cache, and before the garbage collector finds them.
_ITEMS_AT_ONCE = 512


@dataclass(frozen=True, eq=False, kw_only=True)
class Collate(Transform):
    """`read` gives the child's records, and `answer` makes batches of them.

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

    def answer(self, read: Read, rows: Rows, allocate: Allocate, context: Context) -> Result:
        if (steps := context.request.steps) is None:  # the records are read only to see if they can be
            return replace(read(rows, fresh), columns={}, items=None)
        writer, answer = (
            CollatedWriter(Counted(allocate, context.scratch.budget), self.code.is_live),
            Result({}, 0),
        )
        for bounds in self._slices(steps.bounds):
            start, own = int(bounds[0]), rows[bounds[0] : bounds[-1]]
            result = context.request.given or read(own, fresh)
            answer.skipped |= {start + row: error for row, error in result.skipped.items()}
            answer.substitutes |= {start + row: record for row, record in result.substitutes.items()}
            groups, error = _whole_steps(steps._replace(bounds=bounds - start), result)
            firsts = rows[bounds[: len(groups)]]
            answer.error = self._collate(result, groups, start, firsts, writer, context) or error
            if answer.error:
                break
        return replace(
            answer, columns=writer.columns(), items=writer.kept, rows=int(steps.bounds[len(writer)])
        )

    def _slices(self, bounds: Numbers) -> list[Numbers]:
        """The bounds of the steps that are read together."""
        each = max(_ITEMS_AT_ONCE // int(bounds[1]), 1) if self.child.has_items else len(bounds)
        return [bounds[first : first + each + 1] for first in range(0, len(bounds) - 1, each)]

    def _collate(
        self,
        result: Result,
        groups: list[Numbers],
        start: int,
        firsts: Rows,
        writer: CollatedWriter,
        context: Context,
    ) -> DataError | None:
        """Each group has a step's rows of the result, which begins at row `start` of the request."""

        def locate(bad_row: RowError) -> DataError:
            problem = f"for the batch that starts with this record, {bad_row.problem}"
            return self.error_at(int(firsts.records[bad_row.row]), problem, context)

        calls = Calls(
            context.function(self.code), "the collate function", firsts.keys("collate").tolist(), locate
        )
        with context.timing("transform"), calls.running(context.request.epoch) as instance:
            collate, is_plain = instance.bound(context.request.epoch), False
            if isinstance(source := instance.function, ItemSource):
                collate, is_plain = (
                    functools.partial(source.collate, lend=writer.lend),
                    source.collates_plainly,
                )

            def add(group: Numbers, key: int) -> None:
                writer.add(collate(self._records(result, group, context), key), start + group, is_plain)

            calls.once_each(groups, add, may_draw=not is_plain)
        return calls.error

    def _records(self, result: Result, rows: Numbers, context: Context) -> list[Any]:
        if not result.skipped:
            return self.child.records_in(result, range(rows.item(0), rows.item(-1) + 1), context)
        first = int(rows.min())
        records = self.child.records_in(result, range(first, int(rows.max()) + 1), context)
        # The function may change them, so a record that is repeated is a copy.
        places = (rows - first).tolist()
        return [
            copy.deepcopy(records[at]) if at in places[:n] else records[at] for n, at in enumerate(places)
        ]


def _whole_steps(steps: Steps, result: Result) -> tuple[list[Numbers], DataError | None]:
    """Each one's rows, up to the first step that can't be made."""
    bounds = steps.bounds[steps.bounds <= result.rows]
    if not result.skipped:
        return list(itertools.starmap(np.arange, itertools.pairwise(bounds.tolist()))), result.error
    is_good = ~np.isin(np.arange(result.rows), list(result.skipped))
    has_record, groups = is_good | np.isin(np.arange(result.rows), list(result.substitutes)), list[Numbers]()
    for step, start in enumerate(bounds[:-1].tolist()):
        if len(rows := steps.rows(step, is_good, has_record)) == 0:
            return groups, result.skipped[start]
        groups.append(rows)
    return groups, result.error
