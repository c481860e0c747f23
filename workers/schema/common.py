"""The one schema that datasets must share to be concatenated or mixed."""

from dataclasses import replace

from workers.common.errors import ConfigError
from workers.schema.field import length_options, type_name
from workers.schema.schema import FieldSpec, Schema


def common_schema(ours: Schema, theirs: Schema) -> Schema:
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
