"""`Dataset.concat`: records numbered through the children, one after another."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Column, Numbers, located, offsets_of
from workers.columns.random import Rows
from workers.common.errors import ConfigError, DataError
from workers.ops.base import DERIVED, Context, Names, Op, Resolver, digest_of, same_records_from
from workers.ops.repeats import Repeats, repeats_among, share_draws
from workers.ops.subset import Subset
from workers.orders.layout import Layout
from workers.orders.shuffle import grouped
from workers.orders.subset_layout import joined_layout
from workers.protocol.messages import Result
from workers.protocol.results import join
from workers.readers.shard_cache import Pin
from workers.schema.packed import alike, as_in, check_packed_alike
from workers.schema.schema import FieldSpec, Schema, common_schema


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(Op):
    """Children that are subsets of one dataset are read as one subset, so a thousand classes cost one read.

    groups: for each child, the number of the dataset that it is a subset of. Empty if no two share one.
    stored_spans: in a worker, each child's (first, end) among the stored records.
    repeats: in a worker, each child's records that an earlier one has too.
    """

    phase = "decode"

    groups: tuple[int, ...] = ()
    stored_spans: tuple[tuple[int, int], ...] = field(default=(), metadata=DERIVED)
    repeats: tuple[Repeats | None, ...] = field(default=(), metadata=DERIVED)

    def __str__(self) -> str:
        first, *others = self.children
        more = others[0] if len(others) == 1 else f"{len(others):,} more datasets"
        return f"{first}, with {more}" if others else str(first)

    def walk(self) -> Iterator[Op]:
        yield self
        for each in self._datasets:
            yield from each.walk()

    @functools.cached_property
    def _datasets(self) -> Sequence[Op]:
        """The distinct ones that its records are read from."""
        firsts = np.unique(self.groups, return_index=True)[1]
        return [_whole(self.children[number]) for number in firsts] or self.children

    @functools.cached_property
    def _equivalent(self) -> Op | None:
        """The tree to read in its place, if there is a simpler one."""
        if not self.groups:
            return self.children[0] if len(self.children) == 1 else None
        joined = Concat(children=tuple(self._datasets), schema=self.schema)
        records = [
            joined.bounds[group] + (child.records if isinstance(child, Subset) else np.arange(child.count))
            for child, group in zip(self.children, self.groups, strict=True)
        ]
        return Subset(children=(joined,), records=np.concatenate(records), schema=self.schema)

    @property
    def has_items(self) -> bool:
        return all(child.has_items for child in self.children)

    def source_of(self, name: str) -> Op | None:
        return same_records_from(self, name)

    def needs_schema_of(self, child: Op) -> bool:
        """An empty one has no say, since nothing can be inferred from it."""
        return _whole(child).count > 0 or (child is self.children[0] and self.count == 0)

    def described(self, resolver: Resolver) -> Op:
        first, *others = members = [each for each in self._datasets if each.count] or self._datasets[:1]
        schema = schema_of_all([(each, each.schema) for each in members])
        for other in others:
            _check_classes(first, other)
        return replace(self, schema=schema)

    @functools.cached_property
    def bounds(self) -> Numbers:
        """The number of each child's first record, then the count."""
        return offsets_of(np.array([child.count for child in self.children]))

    @property
    def stored_bounds(self) -> list[int]:
        """Likewise for the stored records of each distinct dataset."""
        return [0, *accumulate(each.layout.stored_count for each in self._datasets)]

    @property
    def count(self) -> int:
        return int(self.bounds[-1])

    @functools.cached_property
    def layout(self) -> Layout:
        if self._equivalent:
            return self._equivalent.layout
        return joined_layout([child.layout for child in self.children])

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest_of(" ".join(["concat", *(child.fingerprint for child in self.children)]))

    def child_records(self, records: Numbers) -> Iterator[tuple[Op, Numbers, Numbers]]:
        for number, rows in grouped(self.sources_of(records)):
            yield self.children[number], rows, records[rows] - self.bounds[number]

    def sources_of(self, records: Numbers) -> Numbers:
        return located(self.bounds, records)

    def classes(self) -> list[str]:
        """The longest list, since the others must begin as it does."""
        return max((each.classes() for each in self._datasets), key=len)

    def parts(self) -> list[Op]:
        members = [self._equivalent] if self._equivalent else self.children
        return [part for each in members for part in each.parts()]

    @functools.cached_property
    def _repeats(self) -> list[Repeats | None]:
        return repeats_among(self)

    @functools.cached_property
    def _has_overlapping_datasets(self) -> bool:
        """Which of their records come first then depends on the subsets, and not just on the datasets."""
        return share_draws(self._datasets)

    def for_workers(self, names: Names) -> Op:
        if self._equivalent and not self._has_overlapping_datasets:
            return self._equivalent.for_workers(names)
        kept, stored = [n for n, child in enumerate(self.children) if child.count] or [0], self.stored_bounds
        groups = self.groups or range(len(self.children))
        return Concat(
            children=tuple(self.children[number].for_workers(names) for number in kept),
            schema=self.schema.only(names),
            stored_spans=tuple((stored[groups[number]], stored[groups[number] + 1]) for number in kept),
            repeats=tuple(self._repeats[number] for number in kept),
        )

    def pin(self, records: Numbers, upcoming: Numbers, context: Context) -> list[Pin]:
        sources, pins = self.sources_of(records), []
        for number, (first, end) in enumerate(self.stored_spans):
            spans, own = upcoming.clip(first, end) - first, records[sources == number] - self.bounds[number]
            pins += self.children[number].pin(own, spans[spans[:, 0] < spans[:, 1]], context)
        return pins

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        sources, results = self.sources_of(rows.records), []
        numbers = np.unique(sources).tolist() or [0]
        for number in numbers:
            child, places = self.children[number], np.flatnonzero(sources == number)
            own = rows[places].renumbered(rows.records[places] - self.bounds[number])
            own = repeats.applied(own) if (repeats := self.repeats[number]) else own
            read = context.read(child, own, memory := allocate if len(numbers) == 1 else context.scratch)
            columns = as_common(read.columns, child.schema, self.schema, memory)
            results.append(replace(read, columns=columns, positions=None if len(numbers) == 1 else places))
        return join(results, allocate)

    def error_at(self, record: int, problem: str, context: Context) -> DataError:
        number = int(self.sources_of(np.array([record]))[0])
        return self.children[number].error_at(record - int(self.bounds[number]), problem, context)


def groups_of(children: Sequence[Op]) -> tuple[int, ...]:
    """For a new `Concat`. Resolving copies the ops, after which it can't be told which were the same."""
    numbers: dict[Op, int] = {}
    groups = tuple(numbers.setdefault(_whole(child), len(numbers)) for child in children)
    return groups if len(numbers) < len(children) else ()


def schema_of_all(members: Sequence[tuple[object, Schema]]) -> Schema:
    """Each comes with what to call it in an error."""
    (first, schema), *others = members
    for other, theirs in others:
        try:
            check_packed_alike(schema, theirs)
            schema = common_schema(alike(schema, theirs), alike(theirs, schema))
        except ConfigError as error:
            raise ConfigError(f"The fields of {first} and {other} disagree: {error}") from None
    return schema


def _whole(op: Op) -> Op:
    return op.child if isinstance(op, Subset) else op


def as_common(
    columns: dict[str, Column], own: Schema, common: Schema, allocate: Allocate
) -> dict[str, Column]:
    """One child's columns, as the schema of all has them."""
    columns = as_in(common, columns, allocate)
    return {s.name: _as_common(columns[s.name], s, own) for s in common.columns if s.name in columns}


def _as_common(column: Column, spec: FieldSpec, own: Schema) -> Column:
    """With the shapes and flags that it lacks if only another child's field varies or has a default."""
    shapes, valid = column.shapes, None
    if spec.varies and shapes is None:
        shapes = np.tile(np.array(own[spec.name].shape, np.int64), (len(column), 1))
    if spec.default is not None:
        valid = np.ones(len(column), bool) if column.valid is None else column.valid
    return replace(column, shapes=shapes, valid=valid)


def _check_classes(first: Op, other: Op) -> None:
    for label, names in enumerate(zip(first.classes(), other.classes(), strict=False)):
        if names[0] != names[1]:
            raise ConfigError(
                f"The fields of {first} and {other} disagree: label {label} is class {names[0]!r} in one and "
                f"{names[1]!r} in the other. Give both the same class folders, empty if need be, or renumber "
                "one's labels with map."
            )
