"""Checks the arguments of `Dataset`'s methods."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from loader.interop.arrays import as_numbers, as_numpy
from workers import ops
from workers.columns.column import Array, first_true
from workers.common.arguments import is_integer
from workers.common.errors import ConfigError, RangeError
from workers.ops.base import Op
from workers.schema.field import Field


def checked_function(method: str, given: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(given):
        raise ConfigError(
            f"{method} was given {given!r:.80}. Give a function, or a class whose instances are one."
        )
    return given


def version_text(given: object) -> str | None:
    if not (given is None or is_integer(given) or (isinstance(given, str) and given)):
        raise ConfigError(f"version is {given!r:.80}. Give some text or a whole number, such as 'gpt2-1'.")
    return None if given is None else str(given)


def declared_fields(fields: Mapping[str, Field] | None) -> dict[str, Field]:
    is_sound = isinstance(fields, Mapping) and all(
        isinstance(field, Field) and field.source in (None, name) for name, field in fields.items()
    )
    if fields is not None and not is_sound:
        raise ConfigError("fields must be a dict from the name of each result to a Field with no source.")
    return {name: replace(field, source=name) for name, field in (fields or {}).items()}


def record_number(index: Any, get_count: Callable[[], int]) -> int:
    if not is_integer(index):
        advice = f"data.column({index!r})" if isinstance(index, str) else "data[0] or data[:3]"
        raise ConfigError(f"A dataset is indexed by record number, not {index!r}. Use {advice}.")
    if not -(count := get_count()) <= index < count:
        raise RangeError(f"There is no record {index}: the dataset has {count:,}, numbered from 0.")
    return int(index) % count


def selected_indices(given: Any) -> Array:
    try:
        indices = np.array(as_numpy(list(given) if hasattr(given, "__next__") else given))
    except ValueError:
        indices = np.array(None)
    if indices.ndim != 1 or (len(indices) and indices.dtype.kind not in "biu"):
        raise ConfigError(
            f"select was given {given!r:.60}. Give a list or array of record numbers, a slice, or a boolean "
            "for each record."
        )
    return indices


def split_sizes(sizes: Any, seed: int) -> tuple[float | None, ...]:
    def is_size(size: object) -> bool:
        most = math.inf if is_integer(size) else 1
        return isinstance(size, numbers.Real) and not isinstance(size, bool) and 0 <= float(size) <= most

    listed = sizes.tolist() if isinstance(sizes, np.ndarray) else sizes
    is_list = isinstance(listed, list | tuple) and len(listed) > 0
    if not is_list or listed.count(None) > 1 or not all(size is None or is_size(size) for size in listed):
        raise ConfigError(
            f"split was given {sizes!r:.60}. Give a share or a number of records for each part, as in "
            "[0.9, 0.1]. One may be None, for the rest."
        )
    if not is_integer(seed):
        raise ConfigError(f"seed is {seed!r}. Give a whole number, the same on all ranks.")
    return tuple(listed)


def record_weights(given: Any) -> Array:
    weights = as_numbers(given)
    if weights is None or weights.ndim != 1 or weights.dtype.kind == "c":
        raise ConfigError(
            f"sample was given {given!r:.60}. Give a list or array with a weight for each record."
        )
    weights = weights.astype("<f8")
    if (record := first_true(~((weights >= 0) & np.isfinite(weights)))) is not None:
        raise ConfigError(f"weights has {weights[record]} for record {record}. Give a number, 0 or more.")
    if not weights.any():
        raise ConfigError("weights are all 0. Give at least one record a weight above 0.")
    scaled: Array = weights / weights.max()  # so that their sum can't overflow
    return scaled


def counted(method: str, op: Op) -> Op:
    if op.is_stream:
        remedy = "Use mix instead" if method == "concat" else f"Use {method} first, and then stream"
        raise ConfigError(f"{method} was given a stream, whose records have no numbers. {remedy}.")
    return op


def still_records(method: str, op: Op) -> Op:
    """For an op of a stream that changes the number of records."""
    below = op
    while not isinstance(below, ops.Stream):
        if isinstance(below, ops.Mix | ops.Pack):
            what = "mix" if isinstance(below, ops.Mix) else "pack"
            raise ConfigError(
                f"{method} comes after a stream's {what}, whose rows are final. Use {method} first."
            )
        below = below.children[0]
    return op


def unsampled(method: str, op: Op) -> Op:
    if any(isinstance(each, ops.NamedMix) and each.later for each in counted(method, op).walk()):
        raise ConfigError(
            f"{method} was given a mix whose weights change. Use {method} on its sources instead."
        )
    if op.is_sampled:
        remedy = (
            "Concatenate the datasets and sample them together" if method == "mix" else f"Use {method} first"
        )
        raise ConfigError(f"{method} was given a sample, whose weights would be lost. {remedy}.")
    return op


def unmixed(method: str, op: Op) -> Op:
    if unsampled(method, op).is_mixed:
        remedy = "Sample a concat instead" if method == "sample" else f"Use {method} first, and then mix"
        raise ConfigError(f"{method} was given a mix, whose weights would be lost. {remedy}.")
    return op
