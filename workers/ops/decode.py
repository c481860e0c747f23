"""Decodes the fields that were declared with a codec, such as `Image`."""

import hashlib
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from workers.codecs import codec_for
from workers.codecs.base import CachedRows, Codec, Declaration, Decoded
from workers.codecs.cache import DecodedCache
from workers.columns.buffers import Allocate
from workers.columns.column import Column, Numbers, value_offsets
from workers.columns.random import Rows
from workers.common.errors import DataError, FileError, RowError
from workers.common.limits import Limits
from workers.functions.calls import Calls
from workers.functions.code import Code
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
    dataset: str = field(default="", metadata=DERIVED)
    depth: int = field(default=0, metadata=DERIVED)

    @property
    def phase(self) -> str:  # type: ignore[override]
        return next((codec.phase for codec in self.codecs.values()), "decode")

    @property
    def runs_user_code(self) -> bool:  # type: ignore[override]
        return any(codec_for(each).runs_user_code(each) for each in self.declared.values())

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
        dataset = ascii([op.fingerprint for op in self.walk() if not op.children])
        return replace(self, schema=schema, codecs=codecs, cache_key=key, dataset=dataset, depth=depth)

    def draws(self) -> list[str]:
        return [ascii((name, self.child.schema[name].source)) for name in self.codecs]

    def for_workers(self, names: Names) -> Op:
        if names is None or self.codecs.keys() & set(names):
            return super().for_workers(None)
        child = self.child.for_workers(names)
        return replace(self, children=(child,), schema=self.schema.only(names), declared={}, codecs={})

    def has_drawn(self, context: Context) -> bool:
        return any(codec.is_random for codec in self.codecs.values())

    def cache_terms(self) -> object:
        return self.codecs or [{spec.name: spec.name for spec in self.child.schema.fields}]

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        read = context.read(self.child, rows, context.scratch)

        def make(count: int) -> dict[str, Column]:
            stored = {name: column.head(count) for name, column in read.columns.items()}
            return stored | _Decoding(self, stored, rows[:count], context).columns(allocate)

        return up_to_error(make, read.rows, lambda bad_row: self.located(bad_row, rows, context), read.error)


@dataclass(frozen=True)
class _Decoding:
    """Of one request's rows. It is the codecs' `DecodeContext`."""

    op: Decode
    stored: dict[str, Column]
    rows: Rows
    context: Context

    def columns(self, allocate: Allocate) -> dict[str, Column]:
        groups: dict[object, list[Codec]] = {}
        for codec in (codec for name, codec in self.op.codecs.items() if name in self.stored):
            groups.setdefault(codec.shares or codec, []).append(codec)
        rows = self.rows.repeated(np.array([self.op.depth]), "decode") if self.op.depth else self.rows
        found: dict[str, Decoded] = {}
        for codecs in groups.values():
            try:
                decoded = codecs[0].decode_together(codecs, self.stored, rows, allocate, self)
            except RowError as bad_row:
                bad_row.field = bad_row.field or codecs[0].spec.name
                raise
            found.update(zip((codec.spec.name for codec in codecs), decoded, strict=True))
        columns: dict[str, Column] = {}
        for name, (column, extras) in ((name, found[name]) for name in self.op.codecs if name in found):
            columns |= {name: column} | {extra_column(name, extra): each for extra, each in extras.items()}
        return columns

    @property
    def dataset(self) -> str:
        return self.op.dataset

    def cached(self, name: str) -> CachedRows | None:
        op, stored, context = self.op, self.stored[name], self.context
        # A function may give other bytes in each epoch, and a file that a record names may be written.
        may_change = not isinstance(op.child, ReaderLeaf)
        budget, width = context.request.cache_bytes, len(op.codecs)
        if not budget or (may_change and stored.string_offsets is None):
            return None
        key, count = f"{op.cache_key}-{budget}", op.count * width * (1 + may_change)
        if not (cache := context.keep(key, lambda: DecodedCache.open(key, count, budget))):
            return None
        slots = self.rows.records * width + list(op.codecs).index(name)
        return CachedRows(
            cache, cache.slots_for(slots, _digests(stored)) if may_change else slots, context.usage
        )

    def call(
        self,
        code: Code,
        rows: Rows,
        purpose: str,
        argument: Callable[[int], Any],
        check: Callable[[Any], Any],
    ) -> list[Any]:
        def locate(bad_row: RowError) -> DataError:
            return self.op.located(bad_row, rows, self.context)

        epoch, results = self.context.request.epoch, []
        calls = Calls(self.context.function(code), code.name, rows.keys(purpose).tolist(), locate)
        with calls.running(epoch) as instance:
            function = instance.bound(epoch)
            for some in calls.each(
                lambda span: list(map(argument, span)), lambda *given: check(function(*given))
            ):
                results += some
        if calls.error:
            raise FileError(len(results), calls.error)
        return results


def _name_of(op: Op) -> str:
    """The same in the loaders that may share a cache."""
    if isinstance(op, ReaderLeaf):  # whose values aren't checked, and only files are named alike everywhere
        return op.catalog.key if isinstance(op, Files) else secrets.token_hex(8)
    functions = [each.code.name for each in op.walk() if isinstance(each, FunctionOp)]
    return ascii((op.fingerprint, functions, [each.cache_terms() for each in op.walk() if each.children]))


def _digests(stored: Column) -> Numbers:
    bounds, checksums = value_offsets(stored), np.empty(len(stored), np.int64)
    kernels.checksum_halves(stored.values, bounds[:-1], np.diff(bounds), checksums)
    return checksums ^ np.diff(bounds) << 1
