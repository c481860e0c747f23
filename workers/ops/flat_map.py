"""`Dataset.flat_map`: any number of records for each of a stream's."""

import itertools
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Column, even_column, located, offsets_of, strings_column
from workers.columns.random import Rows
from workers.common.errors import ConfigError, RowError
from workers.ops.base import Context, Names, Op, Resolver, Transform
from workers.ops.function_op import FunctionOp
from workers.ops.probe import PROBE_SCHEMA
from workers.protocol.messages import Result
from workers.protocol.results import up_to_error
from workers.schema.conform import conform_all
from workers.schema.returned import Returned
from workers.schema.sampled import Sample, infer_sampled

# A result has a row for each record that was read. This column says how many the others have for it.
COUNTS = "\0counts"


@dataclass(frozen=True, eq=False, kw_only=True)
class FlatMap(FunctionOp, Transform):
    def described(self, resolver: Resolver) -> Op:
        result = resolver.read(replace(self, schema=PROBE_SCHEMA, is_probe=True), np.arange(self.count))
        pickles = result.columns["returned"].byte_strings()
        records = [record for each in pickles if each for record in pickle.loads(each)]
        if error := result.error or (not records and next(iter(result.skipped.values()), None)):
            raise error
        if not (records or self.declared):
            raise ConfigError(f"{self.code.name} gave nothing for the first records. Declare its fields=.")
        try:
            return replace(self, schema=infer_sampled(records, self.declared))
        except RowError as bad_row:
            raise ConfigError(f"From {self.code.name}, {bad_row.field!r} {bad_row.problem}") from None

    def for_workers(self, names: Names) -> Op:
        return self

    def call(self, rows: Rows, returned: Returned, context: Context) -> Result:
        read, counts = context.read(self.child, rows, context.scratch), list[int]()

        def arguments(span: range) -> list[Any]:
            """Copies, since the function may change them and be called again."""
            own = context.read(self.child, rows[span.start : span.stop], context.scratch)
            return self.child.records_in(own, range(len(span)), context)

        calls = self.calls(rows[: read.rows], "flat_map", context)
        with calls.running(context.request.epoch) as instance:
            function = instance.bound(context.request.epoch)

            def on_record(record: Any, key: int) -> list[Any]:
                given = function(record, key)
                if not isinstance(given, Iterable) or isinstance(given, Mapping | str | bytes):
                    raise RowError(
                        0, f"{self.code.name} gave {given!r:.80}. Return or yield a dict for each record."
                    )
                return list(map(returned.copy_of_record, given))

            for lists in calls.each(arguments, on_record):
                counts += map(len, lists)
                returned.add_records([record for each in lists for record in each])
        return Result(
            {COUNTS: even_column(np.array(counts, np.int64), 1)}, len(counts), calls.error or read.error
        )

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        name, specs = self.code.name, self.schema.fields
        returned = (
            Sample(name, self.declared) if self.is_probe else Returned(name, specs, context.scratch.budget)
        )
        called = self.call(rows, returned, context)
        bounds = offsets_of(called.columns[COUNTS].values)
        if isinstance(returned, Sample):
            records = returned.records
            pickles = [pickle.dumps(records[start:stop]) for start, stop in itertools.pairwise(bounds)]
            return replace(called, columns={"returned": strings_column(pickles)})

        def make(count: int) -> dict[str, Column]:
            try:
                columns = conform_all(returned.stored(int(bounds[count]), allocate), specs, allocate)
            except RowError as bad_row:
                bad_row.row = int(located(bounds, np.array([bad_row.row]))[0])
                raise
            return columns | {COUNTS: called.columns[COUNTS].head(count)}

        return up_to_error(
            make, called.rows, lambda bad_row: self.located(bad_row, rows, context), called.error
        )
