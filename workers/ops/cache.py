"""`Dataset.cache`: keeps its child's results on disk."""

from dataclasses import dataclass, field, replace

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Numbers
from workers.columns.random import Rows
from workers.columns.row_bytes import ColumnKind, as_columns, as_rows
from workers.common.disk_caches import RESULTS
from workers.common.errors import ConfigError
from workers.io.keyed_cache import KeyedCache
from workers.ops.base import DERIVED, Context, Names, Op, Resolver, Transform, digest_of
from workers.ops.lineage import has_unversioned_code, lineage_of, origins_of
from workers.protocol.messages import Result
from workers.readers.shard_cache import Pin
from workers.schema.schema import FieldSpec


@dataclass(frozen=True, eq=False, kw_only=True)
class Cache(Transform):
    phase = "read"

    lineage: str = field(default="", metadata=DERIVED)

    def described(self, resolver: Resolver) -> Op:
        if has_unversioned_code(read := self.child.for_workers(None)):
            raise ConfigError(
                "cache needs to know which code made its results. Give a version to each map or "
                "from_indexable before it, as in data.map(tokenize, version='gpt2-1')."
            )
        for spec in (spec for spec in self.child.schema.fields if spec.dtype is object):
            raise ConfigError(
                f"cache can't keep {spec.name!r}, which holds Python objects. Leave it out before cache."
            )
        kinds = [(spec.name, _kind(spec)) for spec in self.child.schema.columns]
        return replace(self, schema=self.child.schema, lineage=digest_of(ascii((lineage_of(read), kinds))))

    def source_of(self, name: str) -> Op | None:
        source = self.child.source_of(name)
        return self if source is self.child else source

    def for_workers(self, names: Names) -> Op:
        """A row is kept with all its fields."""
        return replace(self, children=(self.child.for_workers(None),))

    def pin(self, records: Numbers, upcoming: Numbers, context: Context) -> list[Pin]:
        """None if all of these are kept, since then the next are likely to be."""
        keys = self._keys(records)
        are_kept = bool(keys) and self._kept.load(keys).keys() == set(keys)
        return [] if are_kept else self.child.pin(records, upcoming, context)

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        keys, specs = self._keys(rows.records), self.schema.columns
        found = self._kept.load(keys)
        context.scratch.budget.spend(sum(map(len, found.values())))
        missed = np.flatnonzero([key not in found for key in keys])
        count, error = len(rows), None
        if len(missed) or not count:
            read = context.read(self.child, rows[missed], context.scratch if found else allocate)
            if any(op.has_drawn(context) for op in self.child.walk()):
                raise ConfigError(
                    "cache comes after something that is random or takes the epoch, whose results would "
                    "be the same in every epoch. Call cache before that."
                )
            # A record that is read alone may lack values.
            is_whole = all(
                spec.name in read.columns and read.columns[spec.name].gaps is None for spec in specs
            )
            new_keys, made = [keys[row] for row in missed[: read.rows]], []
            if read.rows and is_whole:
                self._kept.store(new_keys, made := as_rows([read.columns[each.name] for each in specs]))
            if not found:  # in the same order of columns as when they are found
                places = {spec.name: place for place, spec in enumerate(specs)}
                ordered = sorted(read.columns.items(), key=lambda each: places.get(each[0], len(places)))
                return replace(read, columns=dict(ordered))
            found |= zip(new_keys, made, strict=True)
            count, error = (int(missed[read.rows]), read.error) if read.error else (count, None)
        columns = as_columns([found[key] for key in keys[:count]], list(map(_kind, specs)), allocate)
        return Result({spec.name: column for spec, column in zip(specs, columns, strict=True)}, count, error)

    @property
    def _kept(self) -> KeyedCache:
        return KeyedCache(RESULTS, self.lineage)

    def _keys(self, records: Numbers) -> list[bytes]:
        keys: list[bytes] = origins_of(self.child, records).astype("<u8").view("V16").reshape(-1).tolist()
        return keys


def _kind(spec: FieldSpec) -> ColumnKind:
    dtype = spec.delivered_type if isinstance(spec.delivered_type, np.dtype) else None
    return ColumnKind(dtype, len(spec.shape) if spec.varies else None, spec.default is not None)
