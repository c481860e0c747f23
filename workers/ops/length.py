"""The length of one field, in place of the record. A scan reads it, and it is never part of a dataset."""

from dataclasses import dataclass, replace

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import even_column
from workers.columns.random import Rows
from workers.ops.base import Context, Names, Op, Resolver, Transform
from workers.protocol.messages import Result
from workers.schema.field import Field
from workers.schema.schema import FieldSpec, Schema


@dataclass(frozen=True, eq=False, kw_only=True)
class Length(Transform):
    name: str
    axis: int

    def described(self, resolver: Resolver | None = None) -> Op:
        spec = FieldSpec(self.name, Field(), self.name, np.dtype(np.int64), np.dtype(np.int64), ())
        return replace(self, schema=Schema((spec,), self.child.schema.row_bytes))

    def for_workers(self, names: Names) -> Op:
        return replace(self, children=(self.child.for_workers([self.name]),))

    def cache_terms(self) -> object:
        return self.axis

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        read = context.read(self.child, rows, context.scratch)
        lengths = read.columns[self.name].lengths(self.child.schema[self.name].shape, self.axis)
        return Result({self.name: even_column(lengths, 1)}, read.rows, read.error)
