"""Decodes the fields that were declared with a codec, such as `Image`."""

import hashlib
import itertools
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from workers.codecs import codec_for
from workers.codecs.base import CachedRows, Codec, Declaration
from workers.codecs.cache import DecodedCache
from workers.columns.buffers import Allocate
from workers.columns.column import Column, Numbers
from workers.columns.random import Rows
from workers.common.errors import RowError
from workers.common.limits import Limits
from workers.native import kernels
from workers.ops.base import DERIVED, Context, Names, Op, Resolver, Transform
from workers.ops.files import Files
from workers.ops.function_op import FunctionOp
from workers.ops.leaf import ReaderLeaf
from workers.protocol.messages import Result
from workers.protocol.results import up_to_error
from workers.schema.schema import Schema, extra_column


@dataclass(frozen=True, eq=False, kw_only=True)
class Decode(Transform):
    """The child has each field's stored value under the field's own name.

    `depth` counts the decodes before it, for its draws.
    """

    declared: dict[str, Declaration]
    limits: Limits
    codecs: dict[str, Codec] = field(default_factory=dict, metadata=DERIVED)
    cache_key: str = field(default="", metadata=DERIVED)
    depth: int = field(default=0, metadata=DERIVED)

    @property
    def phase(self) -> str:  # type: ignore[override]
        return next((codec.phase for codec in self.codecs.values()), "decode")

    @property
    def may_crash(self) -> bool:
        return super().may_crash or any(codec_for(each).may_crash for each in self.declared.values())

    @property
    def threads(self) -> int:
        return self.child.threads

    def passes_on(self, names: Collection[str]) -> bool:
        return self.declared.keys().isdisjoint(names)

    def described(self, resolver: Resolver) -> Op:
        stored = self.child.schema
        codecs = {
            name: codec_for(each)(name, self.declared, stored, self.limits)
            for name, each in self.declared.items()
        }
        row_bytes = sum(codec.row_bytes for codec in codecs.values())
        if len(codecs) < len(stored.fields):
            row_bytes += min(stored.row_bytes, row_bytes / 8)  # a guess, which the first chunks correct
        specs = tuple(codecs[spec.name].spec if spec.name in codecs else spec for spec in stored.fields)
        decoded = {**stored.decoded, **{name: codec.extras for name, codec in codecs.items()}}
        schema, data = Schema(specs, row_bytes, decoded=decoded), _name_of(self.child)
        identity = ascii((data, stored.payload_name, [spec.field for spec in stored.fields], codecs))
        key = hashlib.blake2b(identity.encode(), digest_size=12).hexdigest()
        depth = sum(isinstance(op, Decode) for op in self.child.walk())
        return replace(self, schema=schema, codecs=codecs, cache_key=key, depth=depth)

    def draws(self) -> list[str]:
        return [ascii((name, self.child.schema[name].source)) for name in self.codecs]

    def for_workers(self, names: Names) -> Op:
        if names is None or self.codecs.keys() & set(names):
            return super().for_workers(None)
        child = self.child.for_workers(names)
        return replace(self, children=(child,), schema=self.schema.only(names), codecs={})

    def has_drawn(self, context: Context) -> bool:
        return any(codec.is_random for codec in self.codecs.values())

    def cache_terms(self) -> object:
        return self.codecs or [{spec.name: spec.name for spec in self.child.schema.fields}]

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        read = context.read(self.child, rows, context.scratch)

        def make(count: int) -> dict[str, Column]:
            stored = {name: column.head(count) for name, column in read.columns.items()}
            columns = dict(stored)
            for name in [name for name in self.codecs if name in stored]:
                columns |= self._decoded(name, stored, rows[:count], allocate, context)
            return columns

        return up_to_error(make, read.rows, lambda bad_row: self.located(bad_row, rows, context), read.error)

    def _decoded(
        self, name: str, stored: dict[str, Column], rows: Rows, allocate: Allocate, context: Context
    ) -> dict[str, Column]:
        cached = self._cached(name, stored[name], rows, context) if self.codecs[name].is_cached else None
        rows = rows.repeated(np.array([self.depth]), "decode") if self.depth else rows
        try:
            column, extras = self.codecs[name].decode(stored, rows, allocate, cached)
        except RowError as bad_row:
            bad_row.field = name
            raise
        return {name: column} | {extra_column(name, extra): values for extra, values in extras.items()}

    def _cached(self, name: str, stored: Column, rows: Rows, context: Context) -> CachedRows | None:
        # A function may give other bytes in each epoch, and a file that a record names may be written.
        may_change = not isinstance(self.child, ReaderLeaf)
        budget, width = context.request.cache_bytes, len(self.codecs)
        if not budget or (may_change and stored.string_offsets is None):
            return None
        key, count = f"{self.cache_key}-{budget}", self.count * width * (1 + may_change)
        if not (cache := context.keep(key, lambda: DecodedCache.open(key, count, budget))):
            return None
        slots = rows.records * width + list(self.codecs).index(name)
        return CachedRows(
            cache, cache.slots_for(slots, _digests(stored)) if may_change else slots, context.usage
        )


def _name_of(op: Op) -> str:
    """The same in the loaders that may share a cache."""
    if isinstance(op, ReaderLeaf):  # whose values aren't checked, and only files are named alike everywhere
        return op.catalog.key if isinstance(op, Files) else secrets.token_hex(8)
    functions = [each.code.name for each in op.walk() if isinstance(each, FunctionOp)]
    return ascii((op.fingerprint, functions, [each.cache_terms() for each in op.walk() if each.children]))


def _digests(stored: Column) -> Numbers:
    """64 bits, from a CRC of each half. A hash would take a third of a cached image's time."""
    assert stored.string_offsets is not None
    bounds = stored.string_offsets[stored.offsets]
    cuts = np.repeat(bounds, 2)[:-1]
    cuts[1::2] += np.diff(bounds) // 2
    sums = [kernels.crc32c(stored.values[start:stop]) for start, stop in itertools.pairwise(cuts.tolist())]
    digests: Numbers = np.array(sums, np.uint32).view(np.int64) ^ np.diff(bounds) << 1
    return digests
