"""How a dataset's records are made from other datasets', as it is told to the workers."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from workers.images.image import Image
from workers.images.ops import Op
from workers.images.sources import Form
from workers.limits import Limits
from workers.messages import Schema


class Origin(NamedTuple):
    """`key` is its catalog's, or that of its arrays among a request's attachments."""

    key: str
    schema: Schema


@dataclass(frozen=True)
class Zipped:
    members: tuple[tuple[Origin, dict[str, str]], ...]  # each with its columns' new names


class Picture(NamedTuple):
    image: Image
    ops: tuple[Op, ...]  # its own, or those of the one that it is like
    draws_of: str
    form: Form


@dataclass(frozen=True)
class Pictured:
    inner: Origin
    pictures: dict[str, Picture]
    limits: Limits
    count: int
    cache_key: str


@dataclass(frozen=True)
class Mapped:
    """`depth` counts the maps before it.

    A probe gives each result pickled, for the schema to be found from.
    """

    inner: Origin
    code_key: str
    is_batched: bool
    depth: int
    is_probe: bool = False


Recipe: TypeAlias = Zipped | Pictured | Mapped


def keys_below(origin: Origin) -> list[str]:
    """Of the catalogs and arrays that its records come from."""
    recipe = origin.schema.recipe
    if isinstance(recipe, Zipped):
        return [key for member, _ in recipe.members for key in keys_below(member)]
    return [origin.key] if recipe is None else keys_below(recipe.inner)


def picture_stages(schema: Schema) -> int:
    recipe = schema.recipe
    if isinstance(recipe, Zipped):
        return sum(picture_stages(member.schema) for member, _ in recipe.members)
    return 0 if recipe is None else isinstance(recipe, Pictured) + picture_stages(recipe.inner.schema)
