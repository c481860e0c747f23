"""How a dataset's records are made from other datasets', as it is told to the workers."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from workers.codecs.images.image import Image
from workers.codecs.images.ops import ImageOp
from workers.codecs.images.probe import Form
from workers.columns.column import Numbers
from workers.common.limits import Limits
from workers.schema.schema import Schema


class Origin(NamedTuple):
    """`key` is its catalog's, or that of its arrays among a request's attachments."""

    key: str
    schema: Schema


@dataclass(frozen=True)
class Zipped:
    members: tuple[tuple[Origin, dict[str, str]], ...]  # each with its columns' new names
    # Where some are subsets, a lease's spans suit just one member. This is a column of that one.
    lead: str | None = None


@dataclass(frozen=True, eq=False)
class Picks:
    """A subset's records, which go with each request as an attachment."""

    key: str
    records: Numbers


@dataclass(frozen=True)
class Selected:
    inner: Origin
    picks_key: str


@dataclass(frozen=True)
class Joined:
    """`bounds` number each member's first record, then the count. `stored_spans` do so for leases."""

    members: tuple[Origin, ...]
    bounds: tuple[int, ...]
    stored_spans: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Measured:
    inner: Origin
    name: str
    axis: int


class Picture(NamedTuple):
    image: Image
    ops: tuple[ImageOp, ...]  # its own, or those of the one that it is like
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
    version: str | None = None


Recipe: TypeAlias = Zipped | Selected | Joined | Measured | Pictured | Mapped


def origins_below(origin: Origin) -> list[Origin]:
    recipe = origin.schema.recipe
    if isinstance(recipe, Zipped):
        return [member for member, _ in recipe.members]
    if isinstance(recipe, Joined):
        return list(recipe.members)
    return [] if recipe is None else [recipe.inner]


def keys_below(origin: Origin) -> list[str]:
    """Of the catalogs and arrays that its records come from."""
    return [key for each in origins_below(origin) for key in keys_below(each)] or [origin.key]


def picture_stages(origin: Origin) -> int:
    return isinstance(origin.schema.recipe, Pictured) + sum(map(picture_stages, origins_below(origin)))
