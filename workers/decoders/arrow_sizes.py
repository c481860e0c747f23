"""How large Arrow's values are once decoded, found without decoding them.

A dictionary, a run or a view may repeat one large value any number of times, at a few bytes for each.
"""

from typing import Any

import numpy as np

from workers.columns.column import Array, Numbers
from workers.decoders.arrow_numbers import numbers, stored_as, validity
from workers.decoders.arrow_objects import union_members
from workers.decoders.arrow_types import is_list, is_string

_REPEATING = ("dictionary<", "run_end_encoded<", "_view", "dense_union<", ": null")


def may_expand(schema: Any) -> bool:
    """Whether its batches can be much larger than their buffers."""
    return any(word in str(field.type) for field in schema for word in _REPEATING)


def bytes_between(batch: Any, bounds: Numbers) -> Array:
    """Of the rows from each bound to the next. They are floats, which can't overflow."""
    return np.diff(sum((_before(column, bounds) for column in batch.columns), np.zeros(len(bounds))))


def _before(array: Any, places: Numbers) -> Array:
    """The bytes of the items before each place, plus some constant."""
    import pyarrow as pa

    kind = array.type
    if not len(array):
        return np.zeros(len(places))
    if isinstance(kind, pa.BaseExtensionType):
        return _before(array.storage, places)
    if pa.types.is_struct(kind):
        members = (_before(array.field(number), places) for number in range(kind.num_fields))
        return sum(members, np.zeros(len(places)))
    if pa.types.is_run_end_encoded(kind):
        ends = np.append(0, numbers(array.run_ends))
        totals = np.append(0, np.cumsum(np.diff(ends) * _each(array.values)[: len(ends) - 1]))
        return np.asarray(np.interp(places + array.offset, ends, totals))
    if (sizes := _scattered(array)) is not None:
        return np.append(0, np.cumsum(sizes, dtype=float))[places]
    if pa.types.is_fixed_size_list(kind):
        return _before(array.values, (places + array.offset) * kind.list_size)
    if is_list(kind) or (is_string(kind) and not pa.types.is_fixed_size_binary(kind)):
        width = "i8" if str(kind).startswith("large") else "i4"
        offsets = np.frombuffer(array.buffers()[1], width, array.offset + len(array) + 1)[
            array.offset + places
        ]
        return _before(array.values, offsets.astype(np.int64)) if is_list(kind) else offsets.astype(float)
    return places * (8.0 if pa.types.is_null(kind) else max(kind.bit_width / 8, 1.0))


def _scattered(array: Any) -> Array | None:
    """Each item's size, if items can lie anywhere."""
    import pyarrow as pa

    kind = array.type
    if pa.types.is_dictionary(kind):
        sizes = np.append(_each(array.dictionary), 0)[numbers(array.indices)]
    elif pa.types.is_union(kind):
        (children, items), sizes = union_members(array), np.zeros(len(array))
        for number in range(kind.num_fields):
            sizes[children == number] = _each(array.field(number))[items[children == number]]
        return sizes
    elif pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        starts, counts = numbers(array.offsets).astype(np.int64), numbers(array.sizes)
        sizes = _before(array.values, starts + counts) - _before(array.values, starts)
    elif str(kind) in ("string_view", "binary_view"):
        sizes = stored_as(array, np.dtype([("size", "i4"), ("place", "V12")]))["size"]
    else:
        return None
    return np.where(validity(array), sizes, 0) if array.null_count else np.asarray(sizes)


def _each(array: Any) -> Array:
    return np.diff(_before(array, np.arange(len(array) + 1)))
