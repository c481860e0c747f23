"""`Dataset.pack`: rows of one length, each made of several records."""

import functools
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Column, Numbers, first_true, located, offsets_of
from workers.columns.random import Rows
from workers.common.errors import DataError, RowError
from workers.ops.base import DERIVED, Context, Names, Op, Resolver, digest_of
from workers.ops.length import Length
from workers.orders.layout import Layout
from workers.orders.packing import Method, cut_rows, fit_rows
from workers.protocol.messages import Result
from workers.readers.shard_cache import Pin
from workers.schema.packed import Segments, packable_specs, packed_columns, packed_schema, plain_spec
from workers.schema.schema import FieldSpec

# Best fit chooses among whole shards, so that a row needs few of them, but among this many records or more.
_LEAST_FITTED = 1024


@dataclass(frozen=True, eq=False, kw_only=True)
class Pack(Op):
    """Once it is counted, `rows` are made of the child's records, which have these `lengths`."""

    phase = "decode"
    joins_records = True

    name: str
    length: int
    method: Method
    companions: tuple[str, ...] | None
    rows: Segments = field(default=cut_rows(np.arange(0), 1), metadata=DERIVED)
    lengths: Numbers = field(default_factory=lambda: np.arange(0), metadata=DERIVED)

    def __str__(self) -> str:
        return f"packed {self.child}"

    @property
    def child(self) -> Op:
        return self.children[0]

    @property
    def specs(self) -> list[FieldSpec]:
        """Of the child's fields that it packs."""
        return packable_specs(self.child.schema, self.name, self.companions)

    @property
    def counts_by_schema(self) -> bool:
        return True

    def counted(self, resolver: Resolver) -> Op:
        if not self.child.count:
            return self
        parts = [
            Length(children=(part,), name=self.specs[0].name) for part in self.child.parts() if part.count
        ]
        lengths = np.concatenate([resolver.scan(part.described(), False) for part in parts]).astype(np.int64)
        layout = self.child.layout
        records = layout.records_at(np.arange(layout.count))
        if self.method == "concat":
            rows = cut_rows(lengths[records], self.length)
        elif (record := first_true(lengths > self.length)) is not None:
            raise resolver.error_at(self.child, record, self.name, self._too_long(lengths[record]))
        else:
            rows = _fitted(lengths[records], self.length, layout.bounds)
        return replace(self, rows=rows._replace(reads=records[rows.reads]), lengths=lengths)

    def described(self, resolver: Resolver | None = None) -> Op:
        specs = [
            plain_spec(spec.name, np.dtype(spec.delivered_type), (self.length, *spec.shape[1:]))
            for spec in self.specs
        ]
        return replace(self, schema=packed_schema(specs), companions=tuple(spec.name for spec in specs))

    @property
    def count(self) -> int:
        return self.rows.rows

    @functools.cached_property
    def _shards(self) -> tuple[Numbers, Numbers]:
        """The child's that its own stand for, and the rows that begin in each."""
        homes = self.child.layout.shards_of(self.rows.reads[self.rows.bounds[:-1]])
        return np.unique(homes, return_counts=True)

    @functools.cached_property
    def layout(self) -> Layout:
        (shards, counts), layout = self._shards, self.child.layout
        return Layout(offsets_of(counts), layout.sizes[shards], layout.is_cached)

    @functools.cached_property
    def fingerprint(self) -> str:
        lengths = hashlib.blake2b(self.lengths.data, digest_size=16).hexdigest()
        return digest_of(f"pack {self.child.fingerprint} {self.cache_terms()} {lengths}")

    def cache_terms(self) -> object:
        return self.name, self.length, self.method

    def child_records(self, records: Numbers) -> Iterator[tuple[Op, Numbers, Numbers]]:
        rows = self.rows.taken(records)
        yield self.child, np.repeat(np.arange(len(records)), np.diff(rows.bounds)), rows.reads

    def for_workers(self, names: Names) -> Op:
        return replace(self, children=(self.child.for_workers(self.companions),))

    def pin(self, records: Numbers, upcoming: Numbers, context: Context) -> list[Pin]:
        spans = self.child.layout.spans_of(self._shards[0][self.layout.overlapping(upcoming)])
        return self.child.pin(self.rows.taken(records).reads, spans, context)

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        segments = self.rows.taken(rows.records)
        needed = Rows(segments.reads, np.repeat(rows.epochs, np.diff(segments.bounds)), rows.seed)
        # A record that goes on in the next row is read once for both.
        is_new = (np.diff(needed.records, prepend=-1) != 0) | (np.diff(needed.epochs, prepend=0) != 0)
        needed, segments = needed[np.flatnonzero(is_new)], segments._replace(reads=np.cumsum(is_new) - 1)
        read = context.read(self.child, needed, context.scratch)
        sound, error = read.rows, read.error
        if bad_row := self.first_unfit(read.columns, self.lengths[needed.records[:sound]]):
            sound, error = bad_row.row, self.child.located(bad_row, needed, context)
        count = int(located(segments.bounds, np.searchsorted(segments.reads, [sound]))[0])
        columns = packed_columns(
            read.columns, self.specs, segments.taken(np.arange(count)), self.length, allocate
        )
        return Result(columns, count, error)

    def first_unfit(self, columns: dict[str, Column], planned: Numbers) -> RowError | None:
        """The first record that can't be packed as one of its planned length."""
        errors = []
        for spec in self.specs:
            found = columns[spec.name].lengths(spec.shape, 0)[: len(planned)]
            if (row := first_true(found != planned)) is not None:
                errors.append(
                    RowError(row, self._other_length(spec.name, found[row], planned[row]), spec.name)
                )
        if self.method == "best_fit" and (row := first_true(planned > self.length)) is not None:
            errors.append(RowError(row, self._too_long(planned[row]), self.name))
        return min(errors, key=lambda error: error.row, default=None)

    def _other_length(self, name: str, found: int, planned: int) -> str:
        if name != self.name:
            remedy = "so they can't be packed alongside. Name those that can in companions=."
            return f"has {found:,} items, but {self.name!r} has {planned:,}, {remedy}"
        return (
            f"has {found:,} items, but had {planned:,} when the rows were counted. If a map makes it, give "
            "that a new version=; or if its lengths are random, call stream before pack."
        )

    def _too_long(self, size: int) -> str:
        return (
            f"has {size:,} items, but a packed row holds {self.length:,}. Raise length, cut records with "
            f"method='concat', or give its Field max_length={self.length} and truncate=True."
        )

    def error_at(self, record: int, problem: str, context: Context) -> DataError:
        return self.child.error_at(int(self.rows.reads[self.rows.bounds[record]]), problem, context)


def _fitted(lengths: Numbers, length: int, shard_bounds: Numbers) -> Segments:
    edges = shard_bounds[np.searchsorted(shard_bounds, np.arange(0, len(lengths), _LEAST_FITTED))]
    windows = list(itertools.pairwise(np.union1d(edges, [len(lengths)]).tolist()))
    parts = [fit_rows(lengths[start:stop], length) for start, stop in windows]
    reads = np.concatenate([part.reads + start for part, (start, _) in zip(parts, windows, strict=True)])
    bounds = offsets_of(np.concatenate([np.diff(part.bounds) for part in parts]))
    return Segments(bounds, reads, np.zeros_like(reads), lengths[reads])
