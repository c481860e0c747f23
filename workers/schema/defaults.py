"""The values that stand in for missing ones."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from workers.columns.column import Array, Column, strings_column
from workers.common.errors import ConfigError
from workers.schema.casts import cast_into
from workers.schema.field import type_name
from workers.schema.schema import FieldSpec, Schema


def with_default(schema: Schema, default: float | str | None) -> Schema:
    """For each field that has none and can hold it. Where it is a number, text and bytes get empty ones."""

    def given(spec: FieldSpec) -> FieldSpec:
        value = "" if spec.is_string and not isinstance(default, str) else default
        if spec.default is None and spec.dtype is not object and not spec.empty_if_absent:
            with suppress(ConfigError):  # a null there is still an error, which asks for a default
                return replace(
                    spec, field=replace(spec.field, default=value), default=default_row(value, spec)
                )
        return spec

    return schema if default is None else replace(schema, fields=tuple(map(given, schema.fields)))


def default_row(default: Any, spec: FieldSpec) -> Column:
    if isinstance(spec.dtype, np.dtype):
        items = exactly(default, spec.dtype, "default")
    else:
        items = np.array(default, dtype=object)
        if not all(isinstance(item, bytes | str) for item in items.flat):
            raise ConfigError(f"its default is {default!r}, but it holds {type_name(spec.dtype)}. Give that.")
    if items.size == 0 and spec.varies:
        items = items.reshape([size or 0 for size in spec.shape])
    given = (1,) * (len(spec.shape) - items.ndim) + items.shape
    shape = [other if size is None else size for size, other in zip(spec.shape, given, strict=False)]
    try:
        flat = np.broadcast_to(items, shape).flatten()
    except (ValueError, MemoryError):
        raise ConfigError(
            f"its default has shape {items.shape}, but its values have {spec.shape}. Give one value, or "
            "values of that shape."
        ) from None

    row = Column(flat, np.array([0, flat.size], np.int64))
    if spec.is_string:
        strings = [item.encode() if isinstance(item, str) else item for item in flat]
        row = replace(strings_column(strings), offsets=row.offsets)
    return replace(row, shapes=np.array([shape], np.int64) if spec.varies else None, valid=np.zeros(1, bool))


def exactly(value: Any, dtype: np.dtype[Any], role: str) -> Array:
    try:
        given = np.asarray(value)
    except ValueError:
        given = np.asarray(None)
    out = np.empty(given.shape, dtype.newbyteorder("="))
    if given.dtype.kind not in "biufc" or cast_into(out.reshape(-1), given.reshape(-1)) is not None:
        advice = f"Change the {role} or the dtype."
        raise ConfigError(f"its {role} is {value!r}, which {dtype} can't hold. {advice}")
    return out
