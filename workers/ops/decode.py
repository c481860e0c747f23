"""Decodes the fields that were declared with a codec, such as `Image`."""

import hashlib
import secrets
from dataclasses import dataclass, field, replace

from workers.codecs import codec_for
from workers.codecs.base import CachedRows, Codec, Declaration
from workers.codecs.cache import DecodedCache
from workers.columns.buffers import Allocate
from workers.columns.column import Column
from workers.columns.random import Rows
from workers.common.errors import RowError
from workers.common.limits import Limits
from workers.ops.base import DERIVED, Context, Names, Op, Resolver, Transform
from workers.ops.files import Files
from workers.protocol.messages import Result
from workers.protocol.results import up_to_error
from workers.schema.schema import Schema, extra_column


@dataclass(frozen=True, eq=False, kw_only=True)
class Decode(Transform):
    """The child has each field's stored value under the field's own name."""

    declared: dict[str, Declaration]
    limits: Limits
    codecs: dict[str, Codec] = field(default_factory=dict, metadata=DERIVED)
    cache_key: str = field(default="", metadata=DERIVED)

    @property
    def phase(self) -> str:  # type: ignore[override]
        return next((codec.phase for codec in self.codecs.values()), "decode")

    def described(self, resolver: Resolver) -> Op:
        stored = self.child.schema
        codecs = {
            spec.name: codec_for(self.declared[spec.name])(spec.name, self.declared, stored, self.limits)
            for spec in stored.fields
            if spec.name in self.declared
        }
        row_bytes = sum(codec.row_bytes for codec in codecs.values())
        if len(codecs) < len(stored.fields):
            row_bytes += min(stored.row_bytes, row_bytes / 8)  # a guess, which the first chunks correct
        specs = tuple(codecs[spec.name].spec if spec.name in codecs else spec for spec in stored.fields)
        schema = Schema(specs, row_bytes, decoded={name: codec.extras for name, codec in codecs.items()})
        # Only files are named alike in every process, so other data is never taken for another loader's.
        data = self.child.catalog.key if isinstance(self.child, Files) else secrets.token_hex(8)
        identity = ascii((data, stored.payload_name, [spec.field for spec in stored.fields], codecs))
        key = hashlib.blake2b(identity.encode(), digest_size=12).hexdigest()
        return replace(self, schema=schema, codecs=codecs, cache_key=key)

    def draws(self) -> list[str]:
        return [ascii((name, self.child.schema[name].source)) for name in self.codecs]

    def for_workers(self, names: Names) -> Op:
        if names is None or self.codecs.keys() & set(names):
            return super().for_workers(None)
        child = self.child.for_workers(names)
        return replace(self, children=(child,), schema=self.schema.only(names), codecs={})

    def cache_terms(self) -> object:
        return self.codecs or [{spec.name: spec.name for spec in self.child.schema.fields}]

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        read = context.read(self.child, rows, context.scratch)

        def make(count: int) -> dict[str, Column]:
            columns = {name: column.head(count) for name, column in read.columns.items()}
            for name in [name for name in self.codecs if name in columns]:
                columns |= self._decoded(name, columns[name], rows[:count], allocate, context)
            return columns

        return up_to_error(make, read.rows, lambda bad_row: self.located(bad_row, rows, context), read.error)

    def _decoded(
        self, name: str, stored: Column, rows: Rows, allocate: Allocate, context: Context
    ) -> dict[str, Column]:
        cached = self._cached(name, rows, context)
        try:
            column, extras = self.codecs[name].decode(stored, rows, allocate, cached)
        except RowError as bad_row:
            bad_row.field = name
            raise
        return {name: column} | {extra_column(name, extra): values for extra, values in extras.items()}

    def _cached(self, name: str, rows: Rows, context: Context) -> CachedRows | None:
        budget, width = context.request.cache_bytes, len(self.codecs)
        key = f"{self.cache_key}-{budget}"
        cache = budget and context.keep(key, lambda: DecodedCache.open(key, self.count * width, budget))
        slots = rows.records * width + list(self.codecs).index(name)
        return CachedRows(cache, slots, context.usage) if cache else None
