"""Datasets end to end, and the one schema that they must share."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loader.datasets.base import GetExecutor, Source, digest_of
from workers.columns.column import offsets_of
from workers.common.errors import ConfigError
from workers.ops.recipes import Joined
from workers.orders.layout import Layout
from workers.orders.subset_layout import joined_layout
from workers.schema.field import length_options, type_name
from workers.schema.schema import FieldSpec, Schema


class ConcatSource(Source):
    def __init__(self, members: Sequence[Source]) -> None:
        super().__init__()
        self.inners = members
        self._schema: Schema | None = None
        self._layout: Layout | None = None

    def __str__(self) -> str:
        first, *others = self.inners
        return f"{first}, with {others[0] if len(others) == 1 else f'{len(others):,} more datasets'}"

    def count(self, get_executor: GetExecutor = None) -> int:
        return sum(member.count(get_executor) for member in self.inners)

    def schema(self, get_executor: GetExecutor = None) -> Schema:
        if self._schema is None:
            # An empty one has no say, since nothing can be inferred from it.
            members = [member for member in self.inners if member.count(get_executor)] or self.inners[:1]
            schemas = [member.schema(get_executor) for member in members]
            specs = {spec.name: spec for spec in schemas[0].fields}
            for member, schema in zip(members[1:], schemas[1:], strict=True):
                try:
                    specs = _common(specs, {spec.name: spec for spec in schema.fields})
                    _check_classes(members[0].classes(), member.classes())
                except ConfigError as error:
                    raise ConfigError(f"The fields of {members[0]} and {member} disagree: {error}") from None
            self._schema = Schema(
                "concat",
                tuple(specs.values()),
                False,
                max(schema.row_bytes for schema in schemas),
                secrets.token_hex(8),
                self._recipe(members),
                tuple(name for name in specs if all(name in schema.pictures for schema in schemas)),
            )
        return self._schema

    def fingerprint(self) -> str:
        return digest_of(" ".join(["concat", *(member.fingerprint() for member in self.inners)]))

    def layout(self) -> Layout:
        if self._layout is None:
            self._layout = joined_layout([member.layout() for member in self.inners])
        return self._layout

    def classes(self) -> list[str]:
        """The longest list, since the others must begin as it does."""
        return max((member.classes() for member in self.inners), key=len)

    def parts(self) -> list[Source]:
        return [part for member in self.inners for part in member.parts()]

    def _recipe(self, members: Sequence[Source]) -> Joined:
        stored = offsets_of(np.array([member.layout().stored_count for member in self.inners])).tolist()
        spans = [
            tuple(stored[place : place + 2]) for place, each in enumerate(self.inners) if each in members
        ]
        counts = offsets_of(np.array([member.count() for member in members])).tolist()
        return Joined(tuple(member.origin() for member in members), tuple(counts), tuple(spans))


def _common(ours: dict[str, FieldSpec], theirs: dict[str, FieldSpec]) -> dict[str, FieldSpec]:
    if odd := sorted(ours.keys() ^ theirs.keys()):
        raise ConfigError(
            f"only one has {', '.join(map(repr, odd))}. Choose or rename the same ones in each with fields=."
        )
    return {name: _common_spec(ours[name], theirs[name]) for name in ours}


def _common_spec(ours: FieldSpec, theirs: FieldSpec) -> FieldSpec:
    """An axis that varies in one varies in all, since the other's sample may only happen to be even."""
    types = [type_name(spec.delivered_type) for spec in (ours, theirs)]
    if types[0] != types[1]:
        raise ConfigError(
            f"{ours.name!r} is {types[0]} in one and {types[1]} in the other. Give both one dtype."
        )
    pairs = list(zip(ours.shape, theirs.shape, strict=False))
    if len(ours.shape) != len(theirs.shape) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        raise ConfigError(
            f"{ours.name!r} has shape {ours.shape} in one and {theirs.shape} in the other. Give both one "
            "shape, with None for an axis that differs."
        )
    padding = [repr((s.field.pad or 0, s.field.pad_side, length_options(s.field))) for s in (ours, theirs)]
    if padding[0] != padding[1]:
        raise ConfigError(
            f"{ours.name!r} is padded as {ours.field} in one and {theirs.field} in the other. Pad both alike."
        )
    shape = tuple(None if None in pair else pair[0] for pair in pairs)
    default = theirs.default if ours.default is None else ours.default
    return replace(ours, shape=shape, field=replace(ours.field, shape=shape), default=default)


def _check_classes(ours: list[str], theirs: list[str]) -> None:
    for label, names in enumerate(zip(ours, theirs, strict=False)):
        if names[0] != names[1]:
            raise ConfigError(
                f"label {label} is class {names[0]!r} in one and {names[1]!r} in the other. Give both the "
                "same class folders, empty if need be, or renumber one's labels with map."
            )
