"""Settles each field's type and shape from what the user said and a sample of the records."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from workers.columns.column import Column, Numbers, value_offsets
from workers.common.errors import ConfigError, closest, suggest
from workers.schema.conform import JAGGED, STEP_LENGTHS, UNKNOWN, Stored
from workers.schema.defaults import default_row, exactly
from workers.schema.field import (
    MAX_RANK,
    Field,
    ItemType,
    Shape,
    is_padded,
    length_options,
    type_name,
    with_padded_axes,
)
from workers.schema.objects import objects_column
from workers.schema.padding import axis_rules
from workers.schema.schema import FieldSpec, Payload, Schema
from workers.schema.units import common_unit

SAMPLE_RECORDS, _FEWEST_RECORDS, _SAMPLE_BYTES = 1024, 8, 32 << 20


def spread(count: int, total_bytes: int) -> Numbers:
    """The records to sample, in order."""
    size = max(_FEWEST_RECORDS, min(SAMPLE_RECORDS, _SAMPLE_BYTES * count // max(total_bytes, 1)))
    return np.sort(np.array(golden_places(count, size), np.int64))


def golden_places(count: int, size: int) -> list[int]:
    """Up to `size` of `count`: the last, the first, then golden-ratio steps, which fit no period."""
    fractions = np.arange(size - 1) * 0.6180339887498949 % 1.0
    places = [count - 1, *(fractions * count).astype(np.int64).tolist()]
    if count <= size:
        places += range(count)
    return list(dict.fromkeys(places)) if count else []


def with_step_lengths(fields: Mapping[str, Field], sample: Mapping[str, Stored]) -> dict[str, Field]:
    """The default fields: the lengths of lists within lists are among them where those have to be joined."""
    kept = {}
    for name, field in fields.items():
        if not (name.endswith(STEP_LENGTHS) and name.removesuffix(STEP_LENGTHS) in fields):
            kept[name] = field
        if _is_jagged(sample[name]) and name + STEP_LENGTHS in sample:
            kept[name + STEP_LENGTHS] = Field(name + STEP_LENGTHS, shape=(None,))
    return kept


def _is_jagged(stored: Stored) -> bool:
    if stored.steps is not None:
        return len(np.unique(stored.steps.values)) > 1
    return stored.dims is not None and bool((stored.dims.values == JAGGED).any())


def check_sources(fields: Mapping[str, Field], found: list[str], may_be_unseen: bool) -> None:
    """Refuse names that no sampled record has, unless they are plainly meant to be rare."""
    unused = set(found) - {field.source for field in fields.values()}
    for field in fields.values():
        assert field.source is not None
        if field.source in found:
            continue
        tolerates_absence = field.default is not None or field.ragged or None in (field.shape or ())
        is_declared = may_be_unseen and field.dtype is not None and tolerates_absence
        if is_declared and not any(_is_misspelling(field.source, name) for name in unused):
            continue
        message = f"The records have no field {field.source!r}. {suggest(field.source, found)}"
        if may_be_unseen:
            message += (
                " Only a sample was read: a rarer feature needs a Field with a dtype, and a default or "
                "shape=(None,). If its name is much like another's, list that one too."
            )
        raise ConfigError(message)


def _is_misspelling(name: str, other: str) -> bool:
    """Names in one group, as under image/ or meta., are alike only if the rest of them is."""
    if name.startswith(f"{other}."):
        return False
    while (group := re.match("[^/.]*[/.]", name)) and other.startswith(group[0]):
        name, other = name.removeprefix(group[0]), other.removeprefix(group[0])
    return closest(name, [other], cutoff=0.8) is not None


def infer_schema(
    payload: Payload, fields: Mapping[str, Field], sample: Mapping[str, Stored], takes_all: bool
) -> Schema:
    specs, row_bytes = [], 0.0
    for name, field in fields.items():
        assert field.source is not None
        stored = sample[field.source]
        try:
            is_object = stored.is_object or field.dtype is object
            spec = (_infer_object if is_object else _infer_field)(name, field, stored)
        except ConfigError as error:
            raise ConfigError(f"Field {name!r}: {error}") from None
        specs.append(spec)
        row_bytes += _row_bytes(spec, stored.column)
    return Schema(tuple(specs), row_bytes, payload, takes_all)


def _infer_object(name: str, field: Field, stored: Stored) -> FieldSpec:
    assert field.source is not None
    if not stored.is_object:
        raise ConfigError(
            "dtype=object is for the keys of JSON, the columns of Parquet and Arrow, and arrays of dicts. "
            "Leave out dtype. Stored bytes are never unpickled."
        )
    has_other_type = field.dtype is not None and field.dtype is not object
    if has_other_type or field.shape or field.unit or is_padded(field):
        raise ConfigError(
            "it holds Python objects, which come whole. Give it no more than a default, or name a value "
            f"within it, as in {field.source + '.KEY'!r}."
        )
    default = field.default if field.dtype is object else _with_lists(field.default)
    field = replace(field, dtype=object, shape=(), default=default)
    row = None if default is None else replace(objects_column([default]), valid=np.zeros(1, bool))
    return FieldSpec(name, field, str(field.source), object, object, (), row)


def _with_lists(default: Any) -> Any:
    """A Field with no dtype keeps its default's lists as tuples."""
    return list(map(_with_lists, default)) if isinstance(default, tuple) else default


def _infer_field(name: str, field: Field, stored: Stored) -> FieldSpec:
    assert field.source is not None
    column = stored.column
    stored_type: ItemType = column.values.dtype if column.string_offsets is None else bytes
    if field.base:
        if stored_type is not bytes:
            raise ConfigError(f"it holds {stored_type} numbers, and base is for text. Leave out base.")
        as_numbers = replace(
            stored,
            column=replace(column, values=np.zeros(column.offsets[-1]), string_offsets=None),
            is_text=False,
        )
        spec = _infer_field(name, replace(field, base=None), as_numbers)
        return replace(spec, stored=bytes, field=replace(spec.field, base=field.base))
    dtype = (str if stored.is_text else stored_type) if field.dtype is None else field.dtype
    if isinstance(stored_type, np.dtype) and not isinstance(dtype, np.dtype):
        raise ConfigError(f"it holds {stored_type} numbers, not {type_name(dtype)}. Give a numeric dtype.")

    if stored.is_text and isinstance(dtype, np.dtype) and dtype != np.uint8:
        advice = "Leave out dtype, or give 'uint8' for its UTF-8 bytes."
        raise ConfigError(f"it holds text, not {dtype}. {advice}")

    if field.unit and not isinstance(stored_type, np.dtype):
        raise ConfigError("it holds text or bytes, which are never read as times. Leave out unit.")

    # Shapes count strings, and say nothing of the numbers that their bytes are read as.
    if stored_type is bytes and isinstance(dtype, np.dtype):
        stored = replace(stored, dims=None)
    stated = _common_stated_shape(stored)
    shape = field.shape
    step_size = sampled_shape = None
    if stored.steps is not None:
        is_counted = (stored_type is bytes) != isinstance(dtype, np.dtype)
        shape, step_size = _shape_of_steps(shape, stored.steps) if is_counted else (shape or (None,), None)
    elif shape is None and _is_jagged(stored):
        shape = (None,)
    elif shape is None and stated is not None:
        shape = tuple(None if axis in stored.free_axes else size for axis, size in enumerate(stated))
        is_freed = shape != stated and None not in stated and not is_padded(field)
        sampled_shape = stated if is_freed else None
    elif shape is None:
        shape = _common_count(column, dtype)
        # A default is broadcast to a fixed shape, and stands in for an empty list only there.
        if shape and not isinstance(dtype, np.dtype) and field.default is None:
            shape = (None,)
    if field.shape is None:
        shape = with_padded_axes(shape, field)
    has_stated_rank = len(stated or ()) == len(shape) > 0
    has_stated_shape = stored.dims is not None and (len(stored.dims) == 0 or has_stated_rank)
    spec = FieldSpec(
        name,
        replace(field, dtype=dtype, shape=shape),
        field.source,
        stored_type,
        dtype,
        shape,
        empty_if_absent=field.ragged or None in (field.shape or ()),
        uses_stored_shape=has_stated_shape and shape != (None,),  # which takes any shape, flattened
        step_size=step_size,
        unit=stored.unit or common_unit((), field.unit),
        has_given_dtype=field.dtype is not None,
        has_given_unit=field.unit is not None,
        sampled_shape=sampled_shape,
    )
    _check_shape(spec)
    _check_padding(spec)
    return spec if field.default is None else replace(spec, default=default_row(field.default, spec))


def _shape_of_steps(given: Shape | None, steps: Column) -> tuple[Shape, int | None]:
    """A feature list's shape, and the items in each step unless they are joined whatever their sizes."""
    if given is not None:
        return given, math.prod(size or 0 for size in given[1:]) if len(given) > 1 else None
    sizes = np.unique(steps.values).tolist()
    if len(sizes) != 1 or sizes == [0]:
        return (None,), None
    return (None,) if sizes == [1] else (None, sizes[0]), sizes[0]


def _common_count(column: Column, dtype: ItemType) -> Shape:
    counts = column.counts
    if column.string_offsets is not None and isinstance(dtype, np.dtype):
        counts = np.diff(value_offsets(column)) // dtype.itemsize
    seen = np.unique(counts if column.valid is None else counts[column.valid]).tolist()
    if seen in ([], [1]):
        return ()
    return (seen[0],) if len(seen) == 1 and seen[0] else (None,)


def _common_stated_shape(stored: Stored) -> Shape | None:
    dims, valid = stored.dims, stored.column.valid
    if dims is None or len(dims) == 0:
        return None
    ranks = dims.counts[valid] if valid is not None and valid.any() else dims.counts
    if stored.has_lists and stored.column.offsets[-1]:
        ranks = dims.counts[stored.column.counts > 0]
    rank = int(np.bincount(ranks).argmax())
    if not 0 < rank <= MAX_RANK:
        return None
    shapes = dims.values[dims.offsets[:-1][dims.counts == rank, None] + np.arange(rank)]
    shape = common_shape(shapes)
    # Lists that the sample has only empty are hardly so by design.
    return tuple(size or None for size in shape) if stored.has_lists else shape


def common_shape(shapes: Numbers) -> Shape:
    """From a shape in each row, with None for an axis on which they differ."""
    axes = (set(sizes.tolist()) - {UNKNOWN} for sizes in shapes.T)
    return tuple(sizes.pop() if len(sizes) == 1 and JAGGED not in sizes else None for sizes in axes)


def _check_shape(spec: FieldSpec) -> None:
    if spec.is_string and len(spec.shape) > 1 and not (spec.uses_stored_shape or spec.step_size):
        raise ConfigError(
            f"it holds bytes, so shape {spec.shape} needs a dtype to read them as, such as dtype='uint8'."
        )
    if spec.varies and not spec.uses_stored_shape and (spec.shape.count(None) > 1 or 0 in spec.shape):
        raise ConfigError(
            f"the records hold flat lists, whose length can't settle shape {spec.shape}. "
            "Give all the axes but one a size above 0."
        )


def _check_padding(spec: FieldSpec) -> None:
    field = spec.field
    given = [*["pad"] * (field.pad is not None), *["ragged"] * field.ragged, *length_options(field)]
    if isinstance(spec.dtype, np.dtype):
        if field.ragged and (spec.shape[:1] != (None,) or None in spec.shape[1:]):
            raise ConfigError(
                f"it is ragged, but has shape {spec.shape}. Give it one in which just the first axis varies."
            )
        axis_rules(spec.shape, length_options(field))
        if field.pad is not None:
            exactly(field.pad, spec.dtype, "pad")
    elif given:
        raise ConfigError(f"bytes and text come as lists, unpadded. Leave out {given[0]}, or give a dtype.")


def _row_bytes(spec: FieldSpec, column: Column) -> float:
    size = float(column.nbytes)
    if isinstance(spec.dtype, np.dtype) and column.string_offsets is None:
        size += len(column.values) * (spec.dtype.itemsize - column.values.itemsize)
    return size / max(len(column), 1) + (spec.default.values.nbytes if spec.default else 0)
