"""`Dataset.map` and `map_batches`: puts records through a user's function."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from workers.columns.buffers import fresh
from workers.columns.column import Array
from workers.columns.random import Rows
from workers.functions.calls import Arguments
from workers.ops.base import DERIVED, Context, Names, Op, Resolver, Transform
from workers.ops.function_op import FunctionOp
from workers.protocol.messages import Result
from workers.schema.python_values import rows_in, values_in
from workers.schema.returned import Returned
from workers.schema.schema import FieldSpec


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(FunctionOp, Transform):
    """`inputs` are the fields that the function needs. `depth` counts the maps before it, for its draws."""

    is_batched: bool = False
    inputs: tuple[str, ...] | None = None
    concurrency: int = 1
    depth: int = field(default=0, metadata=DERIVED)

    @property
    def threads(self) -> int:
        return self.concurrency

    @property
    def takes_items(self) -> bool:
        return self.child.has_items and not self.is_batched

    @property
    def may_mix_rows(self) -> bool:
        return self.is_batched

    def needs_schema_of(self, child: Op) -> bool:
        return not self.takes_items

    def described(self, resolver: Resolver) -> Op:
        numbered = replace(self, depth=sum(isinstance(op, Map) for op in self.child.walk()))
        given = self.child.schema.only(self.declared)
        probe, schema = numbered.probe(
            resolver, bool(given.decoded) or any(spec.unit for spec in given.fields)
        )
        if self.may_mix_rows:
            probe.check_rows_apart(self.code.name)
        return replace(numbered, schema=probe.with_kept_outputs(schema), probed_shapes=probe.shapes_digest())

    def draws(self) -> list[str]:
        stored = {str(spec.source) for op in self.walk() if not op.children for spec in op.schema.fields}
        return [ascii((self.depth, [] if self.takes_items else sorted(stored)))]

    def classes(self) -> list[str]:
        return []

    def source_of(self, name: str) -> Op | None:
        return self.child.source_of(name) or super().source_of(name)

    def for_workers(self, names: Names) -> Op:
        child = self.child.for_records() if self.takes_items else self.child.for_workers(self.inputs)
        return replace(self, children=(child,))

    def cache_terms(self) -> object:
        return self.version and f"{self.code.name} {self.version}"

    def call(self, rows: Rows, returned: Returned, context: Context) -> Result:
        read = context.read(self.child, rows, context.scratch)
        arguments = self._arguments(rows, read, returned, context)
        calls = self.calls(rows[: read.rows], f"map {self.depth}", context)
        with calls.running(context.request.epoch) as instance:
            context.function(self.code).takes_draws = instance.takes_draws
            function, copy = instance.bound(context.request.epoch), returned.copy_of_record

            def on_record(record: Any, key: int) -> Any:
                return copy(function(record, key))

            def on_rows(given: Any, keys: list[int]) -> Any:
                inputs = {name: given[name] for name in returned.inputs}
                return returned.copy_of_rows(function(given, keys), len(keys), inputs)

            if self.is_batched:
                for group in calls.together(arguments, on_rows):
                    returned.add_rows(group)
            else:
                for records in calls.each(arguments, on_record, self.concurrency):
                    returned.add_records(records)
        return replace(read, error=calls.error or read.error)

    def _arguments(self, rows: Rows, read: Result, returned: Returned, context: Context) -> Arguments:
        """Rows that were handed out before are read again, since the function may have changed them."""
        specs = () if self.takes_items or not self.is_batched else self.child.schema.fields
        wholes, handed_out = _whole_columns(read, specs), 0
        returned.expect(wholes)

        def arguments(span: range) -> Any:
            nonlocal handed_out
            result, arrays, is_new = read, wholes, span.start >= handed_out
            handed_out = max(handed_out, span.stop)
            if not is_new:
                result, span = context.read(self.child, rows[span.start : span.stop], fresh), range(len(span))
                if result.error:
                    raise result.error
                arrays = _whole_columns(result, specs)
                returned.expect({})
            if not specs:
                return self.child.records_in(result, span, context)
            part = slice(span.start, span.stop)
            return {
                s.name: arrays[s.name][part] if s.name in arrays else _listed(result, s, span) for s in specs
            }

        return arguments


def _whole_columns(result: Result, specs: Sequence[FieldSpec]) -> dict[str, Array]:
    """Those whose rows have one shape."""
    even = (spec for spec in specs if spec.name in result.columns and not (spec.is_string or spec.varies))
    return {spec.name: rows_in(result.columns[spec.name], spec, range(result.rows)) for spec in even}


def _listed(result: Result, spec: FieldSpec, span: range) -> Any:
    """Not padded, since that would depend on the other rows."""
    rows = values_in(result.columns.get(spec.name), spec, span)
    is_even = spec.sampled_shape and all(np.shape(row) == spec.sampled_shape for row in rows)
    return np.stack(rows) if is_even and not spec.is_string else rows
