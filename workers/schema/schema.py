"""What a dataset's records hold: the fields asked for, and the schema that is inferred from them."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workers.columns.column import Column
from workers.common.errors import ConfigError, suggest
from workers.common.limits import Limits
from workers.schema.field import Field, ItemType, Shape, length_options, type_name
from workers.schema.padding import AxisRule, axis_rules
from workers.schema.units import Unit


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
    """What a sample of JSON objects shows, in the types of json_types.py.

    columns: the type of each dotted name to read.
    members: how the objects are expected to hold those, by key.
    seen: the dotted names in the sample.
    """

    columns: dict[str, Any]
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
    unit: Unit | None = None
    has_given_dtype: bool = False  # by the user, rather than by a sample
    has_given_unit: bool = False
    sampled_shape: Shape | None = None  # if it varies only because lists of objects always may
    payloads: frozenset[str] = frozenset([""])  # that it was stored in, which may order an image's axes
    is_file_part: bool = False  # an object that says where its bytes are, which only a codec sees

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
        """Whether its column holds byte strings, as that of objects does too. A batch has it as a list."""
        return not isinstance(self.dtype, np.dtype)

    @property
    def delivered_type(self) -> ItemType:
        """`dtype` may give the byte order to read, but batches are in this machine's."""
        return self.dtype.newbyteorder("=") if isinstance(self.dtype, np.dtype) else self.dtype

    @property
    def is_cast(self) -> bool:
        return self.stored is not bytes and self.stored != self.dtype


class Extra(NamedTuple):
    """An output that a codec gives for each row beside its value, as `Batch.extras` names it.

    `still_holds` is given some values before and after a map, and says whether the output describes them.
    """

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    still_holds: Callable[[Sequence[tuple[Any, Any]]], bool]

    def spec(self, field: str) -> FieldSpec:
        name = extra_column(field, self.name)
        return FieldSpec(name, Field(), name, self.dtype, self.dtype, self.shape)


def extra_column(field: str, extra: str) -> str:
    return f"{field}\0{extra}"


@dataclass(frozen=True, eq=False)
class Schema:
    """What a dataset's records hold. For files, `payload` says how to decode them."""

    fields: tuple[FieldSpec, ...]
    row_bytes: float  # decoded, on average over the sample
    payload: Payload = ""
    takes_all: bool = False  # so a value with no field is a loss, and an error
    decoded: Mapping[str, tuple[Extra, ...]] = field(default_factory=dict)  # the fields that a codec made
    note: str = ""  # to warn the user of

    def __getitem__(self, name: str) -> FieldSpec:
        specs = {spec.name: spec for spec in self.fields}
        if name not in specs:
            raise ConfigError(f"The dataset has no field {name!r}. {suggest(name, specs)}")
        return specs[name]

    @property
    def payload_name(self) -> str | MessageType:
        """As `format=` has it, unless it is a user's own message."""
        return self.payload if isinstance(self.payload, str | MessageType) else self.payload.format_name

    @property
    def columns(self) -> list[FieldSpec]:
        """All that a result has: the fields, then their extras."""
        return [*self.fields, *(extra.spec(name) for name, each in self.decoded.items() for extra in each)]

    def only(self, names: Collection[str] | None) -> "Schema":
        """With just these fields. None keeps all."""
        if names is None:
            return self
        fields = tuple(spec for spec in self.fields if spec.name in names)
        decoded = {name: extras for name, extras in self.decoded.items() if name in names}
        return Schema(fields, self.row_bytes, self.payload, False, decoded)


def common_schema(ours: Schema, theirs: Schema) -> Schema:
    """The one schema that datasets must share to be concatenated or mixed."""
    specs = {spec.name: spec for spec in theirs.fields}
    if odd := sorted({spec.name for spec in ours.fields} ^ specs.keys()):
        raise ConfigError(
            f"only one has {', '.join(map(repr, odd))}. Choose or rename the same ones in each with fields=."
        )
    return Schema(
        tuple(_common_spec(spec, specs[spec.name]) for spec in ours.fields),
        max(ours.row_bytes, theirs.row_bytes),
        decoded={name: extras for name, extras in ours.decoded.items() if theirs.decoded.get(name) == extras},
    )


def _common_spec(ours: FieldSpec, theirs: FieldSpec) -> FieldSpec:
    """An axis that varies in one varies in all, since the other's sample may only happen to be even."""
    types = [type_name(spec.delivered_type) for spec in (ours, theirs)]
    if types[0] != types[1]:
        raise ConfigError(
            f"{ours.name!r} is {types[0]} in one and {types[1]} in the other. Give both one dtype."
        )
    if ours.unit and theirs.unit and ours.unit.name != theirs.unit.name:
        raise ConfigError(
            f"{ours.name!r} has {ours.unit} in one and {theirs.unit} in the other. Give both one unit, as in "
            f"Field(unit={min(ours.unit, theirs.unit, key=lambda unit: unit.size).name!r})."
        )
    pairs = list(zip(ours.shape, theirs.shape, strict=False))
    if len(ours.shape) != len(theirs.shape) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        raise ConfigError(
            f"{ours.name!r} has shape {ours.shape} in one and {theirs.shape} in the other. Give both one "
            "shape, with None for an axis that differs."
        )
    padding = [
        repr((f.pad or 0, f.pad_side, f.ragged, length_options(f))) for f in (ours.field, theirs.field)
    ]
    if padding[0] != padding[1]:
        raise ConfigError(
            f"{ours.name!r} is padded as {ours.field} in one and {theirs.field} in the other. Pad both alike."
        )
    shape = tuple(None if None in pair else pair[0] for pair in pairs)
    default = theirs.default if ours.default is None else ours.default
    field, unit = replace(ours.field, shape=shape), ours.unit or theirs.unit
    payloads = ours.payloads | theirs.payloads
    return replace(ours, shape=shape, field=field, default=default, unit=unit, payloads=payloads)
