"""`Dataset.zip`: record i is record i of each child, side by side."""

import functools
from dataclasses import dataclass, field, replace

from workers.columns.buffers import Allocate
from workers.columns.column import Array, Column, Numbers
from workers.columns.random import Rows
from workers.common.errors import ConfigError, DataError
from workers.ops.base import DERIVED, Context, Names, Op, Resolver, digest_of
from workers.ops.repeats import Repeats, repeats_among
from workers.orders.layout import Layout
from workers.orders.subset_layout import SubsetLayout
from workers.protocol.messages import NO_SPANS, Result
from workers.readers.shard_cache import Pin
from workers.schema.schema import Extra, FieldSpec, Schema, extra_column


@dataclass(frozen=True, eq=False, kw_only=True)
class Zip(Op):
    """A child with a name lends it to its only field, or has its fields put under it.

    renames: for each child, its fields' names here.
    is_spanned: for each child, whether spans of the zip's stored records are spans of its own.
    repeats: in a worker, each child's records that an earlier one has too.
    """

    names: tuple[str | None, ...]
    renames: tuple[dict[str, str], ...] = field(default=(), metadata=DERIVED)
    is_spanned: tuple[bool, ...] = field(default=(), metadata=DERIVED)
    repeats: tuple[Repeats | None, ...] = field(default=(), metadata=DERIVED)

    def __str__(self) -> str:
        return " zipped with ".join(map(str, self.children))

    def counted(self, resolver: Resolver) -> Op:
        first, *others = self.children
        for other in others:
            if other.count != first.count:
                raise DataError(
                    f"Datasets are zipped by position, but {first} has {first.count:,} records and {other} "
                    f"has {other.count:,}. Check that they belong together."
                )
        return self

    def described(self, resolver: Resolver) -> Op:
        schemas = [child.schema for child in self.children]
        renames = tuple(map(_renames, self.names, schemas))
        specs: dict[str, FieldSpec] = {}
        decoded: dict[str, tuple[Extra, ...]] = {}
        for schema, renamed in zip(schemas, renames, strict=True):
            for spec in schema.fields:
                if (name := renamed[spec.name]) in specs:
                    raise ConfigError(
                        f"Two of the zipped datasets have a field {name!r}. Name them, as in "
                        "Dataset.zip(image=images, label=labels), or rename it with fields=."
                    )
                specs[name] = replace(spec, name=name)
            decoded |= {renamed[name]: extras for name, extras in schema.decoded.items()}
        has_subsets = any(isinstance(child.layout, SubsetLayout) for child in self.children)
        is_spanned = tuple(not has_subsets or child is self._largest for child in self.children)
        schema = Schema(tuple(specs.values()), sum(each.row_bytes for each in schemas), decoded=decoded)
        return replace(self, schema=schema, renames=renames, is_spanned=is_spanned)

    @property
    def count(self) -> int:
        return self.children[0].count

    @functools.cached_property
    def layout(self) -> Layout:
        return replace(self._largest.layout, is_cached=any(child.layout.is_cached for child in self.children))

    @property
    def _largest(self) -> Op:
        """Whose shards it takes for its own, since a window should spare fetching those again above all."""
        return max(sorted(self.children, key=lambda c: c.fingerprint), key=lambda child: child.layout.nbytes)

    @property
    def fingerprint(self) -> str:
        return digest_of(" ".join(["zip", *sorted(child.fingerprint for child in self.children)]))

    def folders_of(self, name: str, records: Numbers) -> Array:
        for child, renamed in zip(self.children, self.renames, strict=True):
            for old in [old for old, new in renamed.items() if new == name]:
                return child.folders_of(old, records)
        # A map has made the field, perhaps from any of them.
        first, *others = (child.folders_of(name, records) for child in self.children)
        for other in others:
            first[first != other] = None
        return first

    @functools.cached_property
    def _repeats(self) -> list[Repeats | None]:
        return repeats_among(self)

    def for_workers(self, names: Names) -> Op:
        needs = [
            None if names is None else [old for old in each if each[old] in names] for each in self.renames
        ]
        kept = [number for number, own in enumerate(needs) if own != []]
        return replace(
            self,
            children=tuple(self.children[number].for_workers(needs[number]) for number in kept),
            schema=self.schema.only(names),
            renames=tuple(self.renames[number] for number in kept),
            is_spanned=tuple(self.is_spanned[number] for number in kept),
            repeats=tuple(self._repeats[number] for number in kept),
        )

    def cache_terms(self) -> object:
        suffixes = ("", "\0geometry")  # as the keys of released caches have them
        return [{old + s: new + s for old, new in each.items() for s in suffixes} for each in self.renames]

    def pin(self, records: Numbers, upcoming: Numbers, context: Context) -> list[Pin]:
        spans = (upcoming if is_spanned else NO_SPANS for is_spanned in self.is_spanned)
        pairs = zip(self.children, spans, strict=True)
        return [pin for child, own in pairs for pin in child.pin(records, own, context)]

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        columns: dict[str, Column] = {}
        error = None
        for child, renamed, repeats in zip(self.children, self.renames, self.repeats, strict=True):
            result = context.read(child, repeats.applied(rows) if repeats else rows, allocate)
            rows, error = rows[: result.rows], result.error or error
            names = renamed | {
                extra_column(name, extra.name): extra_column(renamed[name], extra.name)
                for name, extras in child.schema.decoded.items()
                for extra in extras
            }
            columns |= {names[name]: column for name, column in result.columns.items()}
        return Result({name: column.head(len(rows)) for name, column in columns.items()}, len(rows), error)

    def error_at(self, record: int, problem: str, context: Context) -> DataError:
        return self.children[0].error_at(record, problem, context)


def _renames(given: str | None, schema: Schema) -> dict[str, str]:
    if given is not None and len(schema.fields) == 1:
        return {schema.fields[0].name: given}
    return {spec.name: spec.name if given is None else f"{given}.{spec.name}" for spec in schema.fields}
