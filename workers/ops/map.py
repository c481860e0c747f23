"""Puts records through a user's function, one at a time or many at once."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Array, Column, gather, strings_column
from workers.columns.random import Rows
from workers.common.errors import DataError, RowError, UnreadableError
from workers.ops.base import Stage, Transforming
from workers.ops.recipes import Mapped
from workers.ops.user_code import UserFunction, has_torch, kept_generators, told
from workers.protocol.messages import Result
from workers.schema.conform import Stored, conform_all, conform_one
from workers.schema.python_values import as_array, stored_of, value_of
from workers.schema.schema import GEOMETRY, FieldSpec, Schema

PROBED = "result"

# Each value as an array, and whether it was given as a list.
Returned: TypeAlias = dict[str, tuple[Array | None, bool]]

_MOST_ROWS_PER_CALL = 1024


class _PassingError(RowError):
    """The machine's bad_row rather than the record's."""


class Applying(Transforming):
    def __init__(
        self,
        inner: Stage,
        recipe: Mapped,
        schema: Schema,
        function: Callable[[], UserFunction],
        scratch: Allocate,
    ) -> None:
        super().__init__(inner)
        self._recipe = recipe
        self._schema = schema
        self._get_function = function
        self._scratch = scratch

    def read(self, rows: Rows, allocate: Allocate) -> Result:
        read, results = self._inner.read(rows, self._scratch), list[Returned]()
        error = read.error
        try:
            with kept_generators():
                for result in self._results(read.columns, rows[: read.rows]):
                    results.append(result)
        except RowError as bad_row:
            error = self._placed(bad_row, rows)

        def make(count: int) -> dict[str, Column]:
            if self._recipe.is_probe:
                return {PROBED: strings_column([pickle.dumps(result) for result in results])}
            columns = conform_all(self._stored(results[:count], allocate), self._schema.fields, allocate)
            passed = (name + GEOMETRY for name in self._schema.pictures)
            return columns | {
                name: gather([read.columns[name]], np.arange(count), allocate) for name in passed
            }

        return self._up_to_error(make, rows[: len(results)], error)

    def read_one(self, row: Rows) -> dict[str, Column | None]:
        columns = self._inner.read_one(row)
        try:
            with kept_generators():
                results = list(self._results(columns, row))
            return conform_one(self._stored(results, fresh), self._schema.fields)
        except RowError as bad_row:
            raise self._placed(bad_row, row) from None

    def _placed(self, bad_row: RowError, rows: Rows) -> DataError:
        error = super()._placed(bad_row, rows)
        return UnreadableError(str(error)) if isinstance(bad_row, _PassingError) else error

    def _results(self, columns: Mapping[str, Column | None], rows: Rows) -> Iterator[Returned]:
        function, keys = self._get_function(), rows.keys(f"map {self._recipe.depth}").tolist()
        size = _MOST_ROWS_PER_CALL if self._recipe.is_batched else 1
        for start in range(0, len(keys), size):
            yield from self._called(function, columns, keys, range(start, min(start + size, len(keys))))

    def _called(
        self, function: UserFunction, columns: Mapping[str, Column | None], keys: list[int], span: range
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
        self, function: UserFunction, columns: Mapping[str, Column | None], keys: list[int], span: range
    ) -> list[Returned]:
        is_batched, had_torch = self._recipe.is_batched, has_torch()
        argument = {
            spec.name: _values(columns[spec.name], spec, span)
            if is_batched
            else value_of(columns[spec.name], spec, span.start)
            for spec in self._recipe.inner.schema.fields
        }
        try:
            returned = function(argument, keys[span.start : span.stop], is_batched)
        except Exception as error:
            kind = (
                _PassingError if isinstance(error, ConnectionError | TimeoutError | MemoryError) else RowError
            )
            raise kind(span.start, f"{function.name} raised {type(error).__name__}.\n{told(error)}") from None
        if has_torch() != had_torch:  # it imported torch, whose generator was then unseeded
            return self._attempt(function, columns, keys, span)
        if not isinstance(returned, Mapping) or not all(isinstance(name, str) for name in returned):
            raise RowError(
                span.start, f"{function.name} gave {returned!r:.80}. Return a dict of the record's fields."
            )
        results: list[Returned] = [{} for _ in span]
        for name, given in returned.items():
            values = given if is_batched else [given]
            try:
                if (
                    isinstance(values, str | bytes)
                    or not hasattr(values, "__len__")
                    or len(values) != len(span)
                ):
                    raise ValueError(f"is {given!r:.80}. Give a value for each row of the batch.")
                for result, value in zip(results, values, strict=True):
                    result[name] = (as_array(value), isinstance(value, list))
            except (ValueError, TypeError) as error:
                raise RowError(span.start, f"from {function.name}, it {error}", name) from None
        return results

    def _stored(self, results: list[Returned], allocate: Allocate) -> dict[str, Stored]:
        names, stored = {spec.name for spec in self._schema.fields}, {}
        for row, result in enumerate(results):
            for name in result.keys() - names:
                problem = (
                    "wasn't among the results sampled for the schema. Declare it in map's fields=, with a "
                    "default."
                )
                raise RowError(row, problem, name)
        for spec in self._schema.fields:
            arrays = [result.get(spec.name, (None, False))[0] for result in results]
            try:
                stored[spec.name] = stored_of(arrays, spec.stored, len(spec.shape), allocate)
            except RowError as bad_row:
                bad_row.field = spec.name
                raise
        return stored


def _values(column: Column | None, spec: FieldSpec, span: range) -> Any:
    """One array if the rows have one shape.

    Otherwise a list, since padding would depend on the neighbours.
    """
    if column is None or spec.is_string or spec.varies:
        return [value_of(column, spec, row) for row in span]
    shape: Any = spec.shape
    return (
        column.values[column.offsets[span.start] : column.offsets[span.stop]]
        .reshape(len(span), *shape)
        .copy()
    )
