"""What trainers and workers say to each other."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

import numpy as np

from workers.buffers import Memory, fresh
from workers.columns import Array, Column, Numbers
from workers.effort import Effort
from workers.errors import DataError
from workers.fields import Field, ItemType, Shape, length_options
from workers.health import Whereabouts
from workers.limits import Limits
from workers.padding import AxisRule, axis_rules

if TYPE_CHECKING:
    from workers.recipes import Recipe

# After a picture's name, it is that of the column with each row's crop, scale and flip.
GEOMETRY = "\0geometry"

NO_SPANS: Numbers = np.zeros((0, 2), np.int64)


class Opening(NamedTuple):
    """How to index a file. With no container, its bytes tell."""

    container: str | None
    limits: Limits


@dataclass(frozen=True, eq=False)
class Index:
    """What a container found in a file. Only it knows what `numbers` and `blob` mean."""

    numbers: Numbers
    shards: Numbers  # a row of records and bytes for each
    blob: Memory = field(default_factory=lambda: fresh(0))
    is_random: bool = True  # whether a record can be read without its neighbours
    largest: int = 0  # record, in bytes
    note: str = ""  # to warn the user of
    companion: tuple[str, str] | None = None  # the name and digest of a file beside it that it depends on

    @property
    def count(self) -> int:
        return int(self.shards[:, 0].sum())


@dataclass(frozen=True)
class FileSummary:
    """All that a trainer knows of an indexed file. An empty file has no container.

    `version`, unless it is 0, changes with the file and is the same from every node.
    """

    path: str
    size: int
    digest: bytes  # of sampled bytes
    count: int
    container: str
    shards: bytes = b""  # as the index has them
    compression: str = ""
    is_held: bool = False  # see `Layout`
    version: int = field(default=0, compare=False)
    note: str = field(default="", compare=False)

    @classmethod
    def of(cls, path: str, size: int, digest: bytes, container: str, index: Index) -> Self:
        return cls(path, size, digest, index.count, container, index.shards.tobytes(), note=index.note)


@dataclass(frozen=True)
class Catalog:
    """A dataset's files in order. Workers keep it under `key`, so it is sent once."""

    files: tuple[FileSummary, ...]
    container: str
    count: int
    fingerprint: str
    key: str
    limits: Limits
    is_held: bool


@dataclass(frozen=True)
class MessageType:
    """A user's protobuf message: its full name, and a serialised descriptor set that defines it."""

    name: str
    descriptors: bytes


@dataclass(frozen=True)
class SequenceNames:
    """Which names a sample of SequenceExamples has as feature lists, and which as context."""

    lists: tuple[str, ...]
    context: frozenset[str]
    format_name = "example"


@dataclass(frozen=True)
class JsonTypes:
    """The types of the keys to read, as json_types.py has them, and all the dotted names in the sample."""

    members: dict[str, Any]
    seen: tuple[str, ...]
    limits: Limits
    format_name = "json"


@dataclass(frozen=True)
class Members:
    """The fields in a WebDataset's sample, those to decode and to what, and those to read keys from."""

    seen: tuple[str, ...]
    decoded: dict[str, ItemType]
    objects: dict[str, JsonTypes]
    limits: Limits
    format_name = "members"


# A built-in decoder's name, or what a decoder is made from.
Payload: TypeAlias = str | MessageType | SequenceNames | JsonTypes | Members


@dataclass(frozen=True)
class Selection:
    """What the user asked to read: None for `payload` is to detect it, and for `fields` is all."""

    payload: Payload | None
    fields: dict[str, Field] | None


@dataclass(frozen=True)
class FieldSpec:
    """A field with nothing left to infer. `field` is the same as users see it."""

    name: str
    field: Field
    source: str
    stored: ItemType
    dtype: ItemType
    shape: Shape
    default: Column | None = None  # one row
    empty_if_absent: bool = False
    uses_stored_shape: bool = False
    step_size: int | None = None  # the items that each step of a feature list must have

    @property
    def varies(self) -> bool:
        return None in self.shape

    @functools.cached_property
    def axis_rules(self) -> tuple[AxisRule, ...]:
        return axis_rules(self.shape, length_options(self.field))

    @property
    def padded_shape(self) -> Shape:
        fixed = {rule.axis: rule.sizes[0] for rule in self.axis_rules if len(rule.sizes) == 1}
        return tuple(fixed.get(axis, size) for axis, size in enumerate(self.shape))

    @property
    def is_string(self) -> bool:
        return self.dtype is bytes or self.dtype is str

    @property
    def delivered_type(self) -> ItemType:
        """`dtype` may give the byte order to read, but batches are in this machine's."""
        return self.dtype.newbyteorder("=") if isinstance(self.dtype, np.dtype) else self.dtype

    @property
    def is_cast(self) -> bool:
        return self.stored is not bytes and self.stored != self.dtype


@dataclass(frozen=True)
class Schema:
    """How to decode a dataset's records. Workers keep what they derive from it under `key`."""

    payload: Payload
    fields: tuple[FieldSpec, ...]
    takes_all: bool  # so a value with no field is a loss, and an error
    row_bytes: float  # decoded, on average over the sample
    key: str
    recipe: "Recipe | None" = None  # unless the records are read as they are stored
    pictures: tuple[str, ...] = ()  # the fields that come with their geometry

    @property
    def columns(self) -> list[FieldSpec]:
        """All that a piece has."""
        floats, names = np.dtype("float32"), (name + GEOMETRY for name in self.pictures)
        return [*self.fields, *(FieldSpec(name, Field(), name, floats, floats, (8,)) for name in names)]


class Lease(NamedTuple):
    """Has a worker keep what a loader needs, until a later one from the same holder.

    `spans` are rows of (first record, end), soonest needed first; None ends the lease.
    """

    holder: str
    serial: int
    spans: Numbers | None


@dataclass(frozen=True)
class Request:
    """`crashers` are records not to touch, each with the problem to report in its place.

    `attachments` are the arrays and the users' functions that the schema names by their keys. `epochs` is one
    for all the records, or one for each.
    """

    catalog_key: str
    schema: Schema
    records: Array
    attachments: dict[str, Any] = field(default_factory=dict)
    skips_bad: bool = False
    crashers: dict[int, str] = field(default_factory=dict)
    lease: Lease | None = None
    epochs: int | Numbers = 0
    seed: int = 0
    cache_bytes: int = 0

    def with_attachments(self, values: Sequence[Any]) -> "Request":
        """They travel apart from it, in the order of their keys."""
        return replace(self, attachments=dict(zip(self.attachments, values, strict=True)))

    def part(self, rows: Numbers) -> "Request":
        epochs = self.epochs if isinstance(self.epochs, int) else self.epochs[rows]
        return replace(self, records=self.records[rows], epochs=epochs)


@dataclass
class Piece:
    """Decoded rows of a run.

    `error` is the first record that could not be read, and the rows end just before it. `positions`
    are the places in the run of the rows asked for; None stands for the whole run, in order.
    `skipped` has the rows that are blank in place of a bad record. `crashers` are those newly found.
    """

    columns: dict[str, Column]
    rows: int
    error: DataError | None = None
    positions: Numbers | None = None
    skipped: dict[int, DataError] = field(default_factory=dict)
    crashers: dict[int, str] = field(default_factory=dict)
    seconds: float = 0.0
    transport: str = "inline"
    worker: str = "trainer"
    effort: Effort = field(default_factory=Effort)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())


class Caller(NamedTuple):
    """Whose share of a worker's time a call comes out of."""

    job: str
    loader: str


@dataclass(frozen=True)
class Greeting:
    """A worker's answer to being given catalogs.

    `unindexed` numbers each one's files whose index it lacks.
    """

    where: Whereabouts
    unindexed: list[list[int]]


class UnknownCatalogError(Exception):
    """The worker has restarted, or dropped an idle catalog, and must be given it again."""
