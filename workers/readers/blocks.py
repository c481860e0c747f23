"""A table's rows in memory, and picking a schema's columns out of them."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from workers.columns.buffers import Allocate, Memory
from workers.columns.column import Numbers, located
from workers.schema.common_types import asked_as, by_source
from workers.schema.conform import Stored
from workers.schema.row_major import RowMajor, take_together
from workers.schema.schema import FieldSpec, Schema
from workers.schema.take import ABSENT, Part, Target, take
from workers.schema.units import Unit


class Wanted(NamedTuple):
    """The columns to load: `names`, each with what it is asked for as, and perhaps the default ones."""

    names: frozenset[tuple[str, str]]
    with_defaults: bool


DEFAULTS = Wanted(frozenset(), True)


class Block(NamedTuple):
    """Adjacent rows of one file, from its row `first`. `parts` are the wanted columns that the file has."""

    first: int
    parts: dict[str, Part]
    moved: RowMajor | None = None

    @property
    def nbytes(self) -> int:
        places, size = (self.moved.places, self.moved.nbytes) if self.moved else ({}, 0)
        return size + sum(part.nbytes for name, part in self.parts.items() if name not in places)


class Rows(NamedTuple):
    """`names` are all of the file's columns, and `defaults` those that are read if fields= names none.

    `units` are those that the file states for its times.
    """

    blocks: list[Block]
    names: Collection[str]
    defaults: Collection[str]
    units: Mapping[str, Unit]

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self.blocks)

    def has_values(self, name: str) -> bool:
        """Of a default column. One that wasn't loaded is taken to."""
        return any(name not in block.parts or not block.parts[name].is_all_null for block in self.blocks)


# Rows in the records' order, each with the record number at which its file starts.
Loaded: TypeAlias = list[tuple[int, Rows]]


def blocks_of(loaded: Loaded, records: Numbers) -> tuple[list[Block], Numbers, Numbers]:
    """All the blocks, which of them has each record, and its row there."""
    blocks = [block for _, rows in loaded for block in rows.blocks]
    firsts = np.array([start + block.first for start, rows in loaded for block in rows.blocks], np.int64)
    sources = located(firsts, records)
    return blocks, sources, records - firsts[sources]


class Reading:
    """How one schema's columns are loaded and taken."""

    def __init__(self, schema: Schema) -> None:
        specs = by_source(schema.fields)
        self.targets = {source: _target(each) for source, each in specs.items()}
        self._given = {source: _given_target(each) for source, each in specs.items()}
        self._shaped = {spec.source for spec in schema.fields if spec.uses_stored_shape}
        self._together = {name: each for name, each in self.targets.items() if name not in self._shaped}
        defaults = {source: _default(each) for source, each in specs.items()}
        self._defaults = {source: each for source, each in defaults.items() if each is not None}
        names = frozenset((source, _asked(each)) for source, each in specs.items())
        self.wanted = Wanted(names, schema.takes_all)

    def taken(self, loaded: Loaded, records: Numbers, allocate: Allocate) -> dict[str, Stored]:
        blocks, sources, rows = blocks_of(loaded, records)
        together = take_together(
            [block.moved for block in blocks], sources, rows, self._together, self._defaults, allocate
        )

        def take_alone(name: str) -> Stored:
            parts, target = [block.parts.get(name, ABSENT) for block in blocks], self.targets[name]
            # A file that the sample missed may have values that fit the user's type, and not the sample's.
            if (given := self._given[name]) and any(_is_other(part, target) for part in parts):
                target = given
            return take(name, parts, sources, rows, target, allocate, with_dims=name in self._shaped)

        return {name: together.get(name) or take_alone(name) for name in self.targets}


def _default(specs: Sequence[FieldSpec]) -> Memory | None:
    """Its bytes, if the source's only field is one number of the stored type, with a default."""
    spec, *others = specs
    if others or spec.default is None or spec.shape or spec.is_string or spec.field.base:
        return None
    return (
        spec.default.values.view(np.uint8) if spec.default.values.dtype == spec.stored == spec.dtype else None
    )


def _is_other(part: Part, target: Target) -> bool:
    return not part.is_all_null and (part.item_type != target.item_type or part.unit != target.unit)


def _target(specs: Sequence[FieldSpec]) -> Target:
    spec = specs[0]
    is_given = all(each.has_given_dtype and not each.is_cast for each in specs)
    return Target(spec.stored, spec.unit, is_given, spec.has_given_unit)


def _given_target(specs: Sequence[FieldSpec]) -> Target | None:
    """With the type that the user casts the stored numbers to, if there is one."""
    spec = specs[0]
    if spec.is_cast and all(each.has_given_dtype and each.dtype == spec.dtype for each in specs):
        return Target(spec.delivered_type, spec.unit, True, spec.has_given_unit)
    return None


def _asked(specs: Sequence[FieldSpec]) -> str:
    if specs[0].stored is object:
        return "object"
    return asked_as([spec.dtype if spec.has_given_dtype else None for spec in specs])
