"""`Dataset.from_files`: a record for each file."""

import functools
import os
from dataclasses import dataclass, field, replace

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Array, Column, Numbers, first_true, offsets_of
from workers.columns.random import Rows
from workers.common.errors import DataError, RowError
from workers.common.limits import Limits
from workers.io import folders
from workers.io.files import current_stamp, threads_for
from workers.io.listed_files import listed_size, names_column, read_listed
from workers.io.stores.base import Url
from workers.ops.base import Context, Op, Resolver, digest_of
from workers.ops.leaf import Leaf
from workers.orders.layout import Layout, cut
from workers.protocol.messages import Result
from workers.protocol.results import up_to_error
from workers.readers.shard_cache import Pin
from workers.schema.field import Field
from workers.schema.schema import FieldSpec, Schema

_SPECS = tuple(
    FieldSpec(name, Field(name, dtype=kind, shape=()), name, kind, kind, ())
    for name, kind in (("path", str), ("data", bytes))
)


@dataclass(frozen=True, eq=False, kw_only=True)
class WholeFiles(Leaf):
    """`sizes` are found when it is counted."""

    phase = "read"

    paths: tuple[str, ...]
    limits: Limits
    sizes: Numbers = field(default_factory=lambda: np.arange(0))

    def __str__(self) -> str:
        others = len(self.paths) - 1
        return f"the whole of {self.paths[0]!r}" + (f" and {others:,} more" if others else "")

    @property
    def threads(self) -> int:
        return threads_for(self.paths[:1])

    def counted(self, resolver: Resolver) -> Op:
        return (
            self if len(self.sizes) else replace(self, sizes=np.fromiter(map(listed_size, self.paths), "<i8"))
        )

    def described(self, resolver: Resolver) -> Op:
        return replace(self, schema=Schema(_SPECS, float(self.sizes.mean()) + len(self.paths[0])))

    @property
    def count(self) -> int:
        return len(self.paths)

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout.of(cut(offsets_of(self.sizes)))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the names below the folder that they share, so that the folder may move."""
        keys = list(map(folders.key_of, self.paths))
        start = os.path.commonprefix(keys).rfind("/") + 1  # noqa: RUF071 (it is cut at a slash)
        return digest_of(ascii(("whole files", [key[start:] for key in keys], self.sizes.tolist())))

    def contents_key(self) -> str:
        stamps = [(path, isinstance(path, Url) or current_stamp(path)) for path in self.paths]
        return digest_of(ascii((self.fingerprint, stamps)))

    def folders_of(self, name: str, records: Numbers) -> Array:
        return np.fromiter((folders.parent(self.paths[n]) for n in records.tolist()), object, len(records))

    def pin(self, records: Numbers, upcoming: Numbers, context: Context) -> list[Pin]:
        return []

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        def make(count: int) -> dict[str, Column]:
            records = rows.records[:count]
            return {spec.name: self._column(spec.name, records, allocate) for spec in self.schema.fields}

        return up_to_error(make, len(rows), lambda bad_row: self.located(bad_row, rows, context))

    def _column(self, name: str, records: Numbers, allocate: Allocate) -> Column:
        paths, sizes = [self.paths[record] for record in records.tolist()], self.sizes[records]
        if name == "path":
            return names_column(paths)
        if (row := first_true(sizes > self.limits.record_size)) is not None:
            raise RowError(row, f"has {sizes[row]:,} bytes, {self.limits.exceeded('record_size')}")
        return read_listed(paths, sizes.tolist(), allocate)

    def error_at(self, record: int, problem: str, context: Context) -> DataError:
        return DataError(problem, path=self.paths[record], record=0)
