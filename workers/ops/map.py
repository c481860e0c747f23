"""`Dataset.map` and `map_batches`: puts records through a user's function."""

import functools
import pickle
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Column, strings_column
from workers.columns.random import Rows
from workers.common.errors import ConfigError, DataError, RowError, UnreadableError
from workers.functions.base import UserFunction, user_traceback
from workers.functions.code import Code
from workers.functions.running import Running
from workers.ops.base import DERIVED, Context, Names, Op, Resolver, Transform
from workers.ops.map_probe import Probe, Probed
from workers.protocol.messages import Result
from workers.protocol.results import up_to_error
from workers.schema.conform import conform_all, conform_one
from workers.schema.field import Field
from workers.schema.python_values import as_array, value_of
from workers.schema.returned import Returned, infer_returned, returned_bytes, stored_returned
from workers.schema.schema import FieldSpec, Schema

_MOST_ROWS_PER_CALL = 1024

# Before its schema is known, a map gives what the function returned, pickled.
_PICKLED = Schema((FieldSpec("returned", Field(), "returned", bytes, bytes, ()),), 0.0)


class _PassingError(RowError):
    """An error of the machine rather than of the record."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(Transform):
    """`inputs` are the fields that the function needs. `depth` counts the maps before it, for its draws."""

    phase = "transform"
    runs_user_code = True

    code: Code
    is_batched: bool
    declared: dict[str, Field]
    version: str | None
    inputs: tuple[str, ...] | None = None
    depth: int = field(default=0, metadata=DERIVED)
    is_probe: bool = field(default=False, metadata=DERIVED)
    probed_shapes: str = field(default="", metadata=DERIVED)

    def described(self, resolver: Resolver) -> Op:
        numbered = replace(self, depth=sum(isinstance(op, Map) for op in self.child.walk()))
        probe = Probe(replace(numbered, schema=_PICKLED, is_probe=True), resolver)
        try:
            schema = infer_returned(probe.returned, self.declared)
        except RowError as bad_row:
            raise ConfigError(f"From {self.code.name}, {bad_row.field!r} {bad_row.problem}") from None
        if self.may_mix_rows:
            probe.check_rows_apart(self.code.name)
        return replace(numbered, schema=probe.with_what_lasts(schema), probed_shapes=probe.shapes_digest())

    @property
    def may_mix_rows(self) -> bool:
        return self.is_batched

    def draws(self) -> list[str]:
        stored = {str(spec.source) for op in self.walk() if not op.children for spec in op.schema.fields}
        return [ascii((self.depth, sorted(stored)))]

    def classes(self) -> list[str]:
        return []

    def for_workers(self, names: Names) -> Op:
        return replace(self, children=(self.child.for_workers(self.inputs),))

    def cache_terms(self) -> object:
        return self.version and f"{self.code.name} {self.version}"

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        read, returned = context.read(self.child, rows, context.scratch), list[Returned]()
        function, error, specs = context.function(self.code), read.error, self.schema.fields
        located = functools.partial(self.located, rows=rows, context=context)
        keys = rows[: read.rows].keys(f"map {self.depth}").tolist()
        size, span = _MOST_ROWS_PER_CALL if self.is_batched else 1, range(0)

        def describe() -> str:
            if not span:
                return f"{self.code.name} is still being set up"
            others = f" and {len(span) - 1:,} more" if len(span) > 1 else ""
            place = str(located(RowError(span.start, ""))).removesuffix(": ")
            return f"{self.code.name} is still working on {place}{others}"

        try:
            with Running(describe) as running, function.running():
                for start in range(0, read.rows, size):
                    span, running.called_at = range(start, min(start + size, read.rows)), time.monotonic()
                    for record in self._called(function, read.columns, keys, span):
                        context.scratch.budget.spend(returned_bytes(record))
                        returned.append(record)
        except RowError as bad_row:
            error = located(bad_row)

        def make(count: int) -> dict[str, Column]:
            if self.is_probe:
                probed = (Probed(each, function.draws_in_batches) for each in returned)
                return {"returned": strings_column(list(map(pickle.dumps, probed)))}
            conform = conform_one if context.request.allows_missing and count else conform_all
            extras = [spec.name for spec in self.schema.columns[len(specs) :] if spec.name in read.columns]
            columns = conform(stored_returned(returned[:count], specs, allocate), specs, allocate)
            return columns | {name: read.columns[name].head(count) for name in extras}

        return up_to_error(make, len(returned), located, error)

    def located(self, bad_row: RowError, rows: Rows, context: Context) -> DataError:
        error = super().located(bad_row, rows, context)
        return UnreadableError(str(error)) if isinstance(bad_row, _PassingError) else error

    def _called(
        self, function: UserFunction, columns: Mapping[str, Column], keys: list[int], span: range
    ) -> Iterator[Returned]:
        """Rows are halved until a failure is one row's, or until their draws can't depend on each other."""
        if len(span) == 1:
            yield from self._attempt(function, columns, keys, span)
            return
        if not function.draws_in_batches:
            try:
                results = self._attempt(function, columns, keys, span)
                function.draws_in_batches = function.has_drawn(keys[span.start])
            except RowError:
                results = []
            if results and not function.draws_in_batches:
                yield from results
                return
        for half in (span[: len(span) // 2], span[len(span) // 2 :]):
            yield from self._called(function, columns, keys, half)

    def _attempt(
        self, function: UserFunction, columns: Mapping[str, Column], keys: list[int], span: range
    ) -> list[Returned]:
        name, take = self.code.name, _values if self.is_batched else _value
        argument = {spec.name: take(columns.get(spec.name), spec, span) for spec in self.child.schema.fields}
        try:
            given = function(argument, keys[span.start : span.stop], self.is_batched)
        except Exception as error:
            may_pass = isinstance(error, ConnectionError | TimeoutError | MemoryError)
            problem = f"{name} raised {type(error).__name__}.\n{user_traceback(error)}"
            raise (_PassingError if may_pass else RowError)(span.start, problem) from None
        if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
            raise RowError(span.start, f"{name} gave {given!r:.80}. Return a dict of the record's fields.")
        returned: list[Returned] = [{} for _ in span]
        for key, value in given.items():
            values = value if self.is_batched else [value]
            try:
                is_sized = hasattr(values, "__len__") and not isinstance(values, str | bytes)
                if not is_sized or len(values) != len(span):
                    raise ValueError(f"is {value!r:.80}. Give a value for each row of the batch.")
                for record, each in zip(returned, values, strict=True):
                    record[key] = (as_array(each), isinstance(each, list))
            except (ValueError, TypeError) as error:
                raise RowError(span.start, f"from {name}, it {error}", key) from None
        return returned


def _value(column: Column | None, spec: FieldSpec, span: range) -> Any:
    return value_of(column, spec, span.start)


def _values(column: Column | None, spec: FieldSpec, span: range) -> Any:
    """One array if the rows have one shape. Otherwise a list, since padding would depend on the others."""
    if column is None or spec.is_string or spec.varies:
        rows = [value_of(column, spec, row) for row in span]
        is_even = spec.sampled_shape and all(np.shape(row) == spec.sampled_shape for row in rows)
        return np.stack(rows) if is_even and not spec.is_string else rows
    shape: Any = spec.shape
    values = column.values[column.offsets[span.start] : column.offsets[span.stop]]
    return values.reshape(len(span), *shape).copy()
