"""Arrow's values as Python's lists and dicts.

`to_pylist` would give a map as pairs, fail on some times, and give others as pandas' if that is installed.
"""

import itertools
from contextlib import suppress
from typing import Any

import numpy as np

from workers.columns.column import Array, offsets_of
from workers.decoders.arrow_numbers import interval_lists, is_compound_interval, numbers, validity
from workers.decoders.arrow_types import TENSOR, compute, decoded, is_encoded, is_list, unit_of
from workers.decoders.nested_names import Path


def python_values(array: Any, path: Path = ()) -> list[Any]:
    """For each item, all of it, or what `path` leads to through its structs."""
    import pyarrow as pa

    kind = array.type
    if getattr(kind, "extension_name", None) == TENSOR:
        return [each and _shaped(each, kind) for each in python_values(array.storage)]
    if isinstance(kind, pa.BaseExtensionType):
        return python_values(array.storage, path)
    if is_encoded(kind):
        return python_values(decoded(array), path)
    if is_compound_interval(kind):
        return python_values(interval_lists(array))
    if pa.types.is_union(kind):
        children = [python_values(array.field(number)) for number in range(kind.num_fields)]
        return [children[child][item] for child, item in zip(*union_members(array), strict=True)]
    if pa.types.is_map(kind):
        entries = python_values(array.cast(pa.list_(kind.field(0))), path)
        return entries if path else [None if each is None else _mapping(each) for each in entries]
    if is_list(kind):
        items = python_values(array.flatten(), path)
        bounds = offsets_of(numbers(compute().list_value_length(array))).tolist()
        return _with_nulls(array, [items[start:stop] for start, stop in itertools.pairwise(bounds)])
    if pa.types.is_struct(kind):
        if path:
            return python_values(array.flatten()[kind.get_field_index(path[0])], path[1:])
        names, members = [field.name for field in kind], map(python_values, array.flatten())
        rows = zip(*members, strict=True) if names else [()] * len(array)
        return _with_nulls(array, [dict(zip(names, row, strict=True)) for row in rows])
    if pa.types.is_floating(kind):
        return _with_nulls(array, numbers(array).tolist())
    return _times(array) if unit_of(kind) else list(array.to_pylist())


def union_members(array: Any) -> tuple[Array, Array]:
    """For each item, the number of the child that has it, and its place there."""
    if not len(array):
        return np.arange(0), np.arange(0)
    children, buffers = np.zeros(128, np.int64), array.buffers()
    children[list(array.type.type_codes)] = np.arange(array.type.num_fields)
    codes = np.frombuffer(buffers[1], np.int8, len(array), array.offset)
    if array.type.mode == "sparse":
        return children[codes], np.arange(len(array))
    return children[codes], np.frombuffer(buffers[2], np.int32, len(array), 4 * array.offset)


def _times(array: Any) -> list[Any]:
    """Python's, or NumPy's where those can't hold them."""
    unit = unit_of(array.type)
    assert unit is not None
    kind = "M8" if unit.kind == "dates" else "m8"
    times = _with_nulls(array, list(numbers(array).astype(np.int64).view(f"{kind}[{unit.name}]")))
    for item in range(len(array) if unit.name not in ("ns", "M") else 0):
        with suppress(OverflowError, ValueError):
            times[item] = array[item].as_py()
    return times


def _mapping(entries: list[dict[str, Any]]) -> Any:
    """A dict, unless that would lose a value or can't have such keys."""
    pairs = [list(entry.values()) for entry in entries]
    with suppress(TypeError):
        if len(mapping := dict(pairs)) == len(pairs):
            return mapping
    return pairs


def _shaped(items: list[Any], kind: Any) -> Any:
    return np.array(items, object).reshape(kind.shape).transpose(kind.permutation or None).tolist()


def _with_nulls(array: Any, values: list[Any]) -> list[Any]:
    for item in np.flatnonzero(~validity(array)).tolist() if array.null_count else ():
        values[item] = None
    return values
