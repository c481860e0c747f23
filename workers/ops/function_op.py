"""The base of the ops whose records are what a user's code returns."""

import functools
import pickle
from abc import abstractmethod
from dataclasses import dataclass, field, replace

from workers.columns.buffers import Allocate
from workers.columns.column import Column, strings_column
from workers.columns.random import Rows
from workers.common.errors import ConfigError, DataError, RowError
from workers.functions.calls import Calls
from workers.functions.code import Code
from workers.ops.base import DERIVED, Context, Op, Resolver
from workers.ops.probe import PROBE_SCHEMA, Probe, Probed
from workers.protocol.messages import Result
from workers.protocol.results import up_to_error
from workers.schema.conform import conform_all, conform_one
from workers.schema.field import Field
from workers.schema.returned import Returned
from workers.schema.sampled import Sample, infer_sampled
from workers.schema.schema import Schema


@dataclass(frozen=True, eq=False, kw_only=True)
class FunctionOp(Op):
    """Its schema is what is `declared`, and the rest is inferred by a probe."""

    phase = "transform"
    runs_user_code = True

    code: Code
    declared: dict[str, Field]
    version: str | None
    is_probe: bool = field(default=False, metadata=DERIVED)
    probed_shapes: str = field(default="", metadata=DERIVED)

    @abstractmethod
    def call(self, rows: Rows, returned: Returned, context: Context) -> Result:
        """Adds the results to `returned`. Its own has the error that ended them, and any extra columns."""

    def probe(self, resolver: Resolver, is_thorough: bool = False) -> tuple[Probe, Schema]:
        op = replace(self, schema=PROBE_SCHEMA, is_probe=True)
        probe = Probe(op, resolver, {} if is_thorough else self.declared)
        try:
            return probe, infer_sampled(probe.records, self.declared)
        except RowError as bad_row:
            raise ConfigError(f"From {self.code.name}, {bad_row.field!r} {bad_row.problem}") from None

    def has_drawn(self, context: Context) -> bool:
        function = context.function(self.code)
        return bool(function.drawn) or function.takes_draws

    def calls(self, rows: Rows, purpose: str, context: Context) -> Calls:
        locate = functools.partial(self.located, rows=rows, context=context)
        return Calls(context.function(self.code), self.code.name, rows.keys(purpose).tolist(), locate)

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        if self.is_probe:
            sample = Sample(self.code.name, self.declared)
            error, is_alone = self.call(rows, sample, context).error, bool(context.function(self.code).drawn)
            pickles = [pickle.dumps(Probed(record, is_alone)) for record in sample.records]
            return Result({"returned": strings_column(pickles)}, sample.rows, error)
        specs = self.schema.fields
        returned = Returned(self.code.name, specs, context.scratch.budget)
        called = self.call(rows, returned, context)

        def make(count: int) -> dict[str, Column]:
            conform = conform_one if context.request.allows_missing and count else conform_all
            extras = [spec.name for spec in self.schema.columns[len(specs) :] if spec.name in called.columns]
            columns = conform(returned.stored(count, allocate), specs, allocate)
            return columns | {name: called.columns[name].head(count) for name in extras}

        def locate(bad_row: RowError) -> DataError:
            return self.located(bad_row, rows, context)

        return up_to_error(make, returned.rows, locate, called.error)
