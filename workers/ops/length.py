"""One whole number that batching goes by, in place of the record. A scan reads it, and no dataset has it."""

import hashlib
import itertools
from dataclasses import dataclass, replace

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Column, Numbers, even_column, first_true, value_offsets
from workers.columns.random import Rows
from workers.common.errors import RowError
from workers.ops.base import Context, Names, Op, Resolver, Transform
from workers.protocol.messages import Result
from workers.protocol.results import up_to_error
from workers.schema.field import Field
from workers.schema.schema import FieldSpec, Schema


@dataclass(frozen=True, eq=False, kw_only=True)
class Length(Transform):
    """A field's size along an axis."""

    name: str
    axis: int = 0

    def described(self, resolver: Resolver | None = None) -> Op:
        spec = FieldSpec(self.name, Field(), self.name, np.dtype(np.int64), np.dtype(np.int64), ())
        return replace(self, schema=Schema((spec,), self.child.schema.row_bytes))

    def for_workers(self, names: Names) -> Op:
        return replace(self, children=(self.child.for_workers([self.name]),))

    def cache_terms(self) -> object:
        return self.axis

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        read = context.read(self.child, rows, context.scratch)

        def make(count: int) -> dict[str, Column]:
            column, spec = read.columns[self.name].head(count), self.child.schema[self.name]
            return {self.name: even_column(self.numbers(column, spec), 1)}

        return up_to_error(make, read.rows, lambda bad_row: self.located(bad_row, rows, context), read.error)

    def numbers(self, column: Column, spec: FieldSpec) -> Numbers:
        return column.lengths(spec.shape, self.axis)


class StatedLength(Length):
    """A field's own value, rounded up to a whole number of its `scale_of`."""

    def cache_terms(self) -> object:
        return "stated"

    def numbers(self, column: Column, spec: FieldSpec) -> Numbers:
        scaled = column.values.astype(np.float64) * scale_of(spec)
        if (row := first_true(~((scaled >= 0) & (scaled < 2**52)))) is not None:
            raise RowError(row, f"is {column.values[row]}, which is no length. Mend or filter it.", self.name)
        rounded: Numbers = np.ceil(scaled.round(2)).astype(np.int64)  # as float32 has 0.1 a little too large
        return rounded


class GroupKey(Length):
    """A digest of a field's value."""

    def cache_terms(self) -> object:
        return "group"

    def numbers(self, column: Column, spec: FieldSpec) -> Numbers:
        return group_keys(column)


def scale_of(spec: FieldSpec) -> int:
    """Lengths are planned as whole numbers, so fractions are counted in thousandths."""
    return 1 if np.dtype(spec.dtype).kind in "biu" else 1000


def group_keys(column: Column) -> Numbers:
    """From 1, and equal for rows with equal values."""
    data, bounds = column.values.tobytes(), (value_offsets(column) * column.values.itemsize).tolist()
    values = [data[start:stop] for start, stop in itertools.pairwise(bounds)]
    keys = {each: 1 + int.from_bytes(hashlib.blake2b(each, digest_size=7).digest()) for each in set(values)}
    return np.array([keys[each] for each in values], np.int64)
