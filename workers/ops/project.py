"""Asks a tree for some fields only, or for whole records. It is never part of a dataset."""

from dataclasses import dataclass

from workers.columns.buffers import Allocate
from workers.columns.random import Rows
from workers.ops.base import Context, Names, Op, Resolver, Transform
from workers.protocol.messages import Result


@dataclass(frozen=True, eq=False, kw_only=True)
class Project(Transform):
    names: tuple[str, ...] | None = None

    def described(self, resolver: Resolver) -> Op:
        return self

    def for_workers(self, names: Names) -> Op:
        return self.child.for_records(self.names)

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        return context.read(self.child, rows, allocate)
