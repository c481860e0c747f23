"""Records that have been read already, as the leaf beneath one of a stream's ops. It is in no dataset."""

import functools
from dataclasses import dataclass, field, replace

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Array, Column, Numbers
from workers.columns.random import Rows
from workers.common.errors import DataError
from workers.io import folders
from workers.ops.base import Context, Names, Op, Resolver
from workers.ops.leaf import Leaf
from workers.orders.layout import Layout
from workers.protocol.blocks import ORIGINS, origins_in, rows_taken
from workers.protocol.messages import Result
from workers.readers.shard_cache import Pin


@dataclass(frozen=True, eq=False, kw_only=True)
class Given(Leaf):
    """A record goes by the key in its origin. `paths`, or else the `counted` source, say where it is from."""

    columns: dict[str, Column] = field(default_factory=dict)
    paths: dict[int, str] = field(default_factory=dict)
    counted_source: Op | None = None

    def __str__(self) -> str:
        return "the stream"

    def described(self, resolver: Resolver) -> Op:
        return self

    @property
    def count(self) -> int:
        return len(self.columns[ORIGINS]) if self.columns else 0

    @property
    def layout(self) -> Layout:
        """It counts as cached, since the trainer has to have its records before a worker can."""
        return Layout(np.array([0, self.count]), np.zeros(1, np.int64), is_cached=not self.columns)

    @property
    def fingerprint(self) -> str:
        return "given"

    def contents_key(self) -> str:
        return self.fingerprint

    def for_workers(self, names: Names) -> Op:
        return replace(self, schema=self.schema.only(names))

    def pin(self, records: Numbers, upcoming: Numbers, context: Context) -> list[Pin]:
        return []

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        wanted = {spec.name: self.columns[spec.name] for spec in self.schema.columns}
        return Result(rows_taken([wanted], self._rows_of(rows.records), allocate), len(rows))

    def error_at(self, record: int, problem: str, context: Context) -> DataError:
        if not self.columns:
            return DataError(f"at row {record:,} of the stream, {problem}")
        _, file, own = origins_in(self.columns)[self._rows_of(np.array([record]))[0]].tolist()
        if self.counted_source:
            return self.counted_source.error_at(own, problem, context)
        return DataError(problem, path=self.paths.get(file), record=own)

    def folders_of(self, name: str, records: Numbers) -> Array:
        _, files, own = origins_in(self.columns)[self._rows_of(records)].T
        if self.counted_source:
            return self.counted_source.folders_of(name, own)
        parents = {file: folders.parent(path) for file, path in self.paths.items()}
        return np.fromiter(map(parents.get, files.tolist()), object, len(files))

    @functools.cached_property
    def _by_key(self) -> tuple[Numbers, Numbers]:
        order = np.argsort(keys := origins_in(self.columns)[:, 0])
        return order, keys[order]

    def _rows_of(self, keys: Numbers) -> Numbers:
        order, ascending = self._by_key
        rows: Numbers = order[np.searchsorted(ascending, keys)]
        return rows


def over(op: Op, columns: dict[str, Column], paths: dict[int, str]) -> Op:
    """A chain of ops above a `Given`, with these records in that."""
    if isinstance(op, Given):
        return replace(op, columns=columns, paths=paths)
    return replace(op, children=(over(op.children[0], columns, paths),))
