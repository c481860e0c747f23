"""Sources that read only some of another's fields, or only one's length."""

import secrets
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from loader.datasets.base import GetExecutor, Source
from loader.datasets.derived import DerivedSource
from workers.common.errors import ConfigError, suggest
from workers.ops.recipes import Joined, Measured, Origin, Pictured, Selected, Zipped
from workers.schema.field import Field
from workers.schema.schema import GEOMETRY, FieldSpec, Schema


class NarrowedSource(DerivedSource):
    """What a user's function makes is still made whole, and only then narrowed."""

    def __init__(self, inner: Source, names: Collection[str]) -> None:
        super().__init__(inner)
        self._names = names

    def origin(self) -> Origin:
        return Origin(self._inner.origin().key, self.schema())

    def _derived_schema(self, inner: Schema, get_executor: GetExecutor) -> Schema:
        for name in self._names:
            spec_of(inner, name)
        return _narrowed(self._inner.origin(), self._names).schema


class MeasuredSource(DerivedSource):
    def __init__(self, inner: Source, name: str, axis: int) -> None:
        super().__init__(NarrowedSource(inner, [name]))
        self._name = name
        self._axis = axis

    def _derived_schema(self, inner: Schema, get_executor: GetExecutor) -> Schema:
        integers = np.dtype(np.int64)
        spec = FieldSpec(self._name, Field(), self._name, integers, integers, ())
        recipe = Measured(self._inner.origin(), self._name, self._axis)
        return Schema("lengths", (spec,), False, inner.row_bytes, secrets.token_hex(8), recipe)


def spec_of(schema: Schema, name: str) -> FieldSpec:
    specs = {spec.name: spec for spec in schema.fields}
    if name not in specs:
        raise ConfigError(f"The dataset has no field {name!r}. {suggest(name, specs)}")
    return specs[name]


def _narrowed(origin: Origin, names: Collection[str]) -> Origin:
    """It has at least these fields."""
    key, schema = origin
    match recipe := schema.recipe:
        case None:
            pass
        case Pictured() if not recipe.pictures.keys() & set(names):
            inner = _narrowed(recipe.inner, names)
            # Under a recipe of its own, since its key belongs to the source below.
            recipe = Zipped(((inner, {spec.name: spec.name for spec in inner.schema.fields}),))
        case Selected():
            recipe = replace(recipe, inner=_narrowed(recipe.inner, names))
        case Joined():
            recipe = replace(recipe, members=tuple(_narrowed(member, names) for member in recipe.members))
        case Zipped():
            members = []
            for member, renamed in recipe.members:
                if own := [name for name, new in renamed.items() if new in names and GEOMETRY not in name]:
                    members.append((_narrowed(member, own), renamed))
            recipe = replace(recipe, members=tuple(members))
        case _:
            return origin
    specs = tuple(spec for spec in schema.fields if spec.name in names)
    pictures = tuple(name for name in schema.pictures if name in names)
    return Origin(
        key,
        replace(
            schema, fields=specs, takes_all=False, key=secrets.token_hex(8), recipe=recipe, pictures=pictures
        ),
    )
