"""Arrow's numbers, times and decimals as NumPy arrays. pyarrow's own way imports pandas."""

from contextlib import suppress
from typing import Any

import numpy as np

from workers.columns.column import Array, Flags
from workers.decoders.arrow_types import unit_of

_FLOATS = {"halffloat": "f2", "float": "f4", "double": "f8"}
_INTERVALS = {
    "day_time_interval": np.dtype([("days", "i4"), ("milliseconds", "i4")]),
    "month_day_nano_interval": np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")]),
}
_AS_OBJECTS = "Give its Field dtype=object, which keeps it as a Decimal"


def validity(array: Any) -> Flags:
    import pyarrow as pa

    if not (array.null_count and pa.types.is_primitive(array.type) and array.buffers()[0]):
        return numbers(array.is_valid())
    skipped, first = divmod(array.offset, 8)
    bits = np.frombuffer(array.buffers()[0], np.uint8)[skipped:]
    return np.unpackbits(bits, count=first + len(array), bitorder="little")[first:].view(bool)


def numbers(array: Any) -> Array:
    """With 0 for a null. Times are their counts of the column's unit."""
    import pyarrow as pa

    if pa.types.is_boolean(array.type):
        return numbers(array.cast(pa.uint8())).view(bool)
    values = stored_numbers(array)
    return np.where(validity(array), values, values.dtype.type(0)) if array.null_count else values


def stored_numbers(array: Any) -> Array:
    kind, name = array.type, str(array.type)
    return stored_as(array, np.dtype(f"i{kind.byte_width}" if unit_of(kind) else _FLOATS.get(name, name)))


def stored_as(array: Any, dtype: np.dtype[Any]) -> Array:
    """The array's own memory, whatever that has in the places of nulls."""
    start = array.offset * dtype.itemsize if len(array) else 0
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), start)


def is_compound_interval(kind: Any) -> bool:
    return str(kind) in _INTERVALS


def interval_lists(array: Any) -> Any:
    """Each interval as a list of its months, days and nanoseconds."""
    import pyarrow as pa

    stored, parts = stored_as(array, _INTERVALS[str(array.type)]), np.zeros((len(array), 3), np.int64)
    parts[:, 1] = stored["days"]
    if str(array.type) == "day_time_interval":
        parts[:, 2] = stored["milliseconds"].astype(np.int64) * 10**6
    else:
        parts[:, 0], parts[:, 2] = stored["months"], stored["nanoseconds"]
    items = pa.Array.from_buffers(pa.int64(), parts.size, [None, pa.py_buffer(parts.reshape(-1))])
    return pa.Array.from_buffers(pa.list_(pa.int64(), 3), len(array), [_bitmap(array)], children=[items])


def decimals(array: Any, asked: str) -> tuple[Array, dict[int, str]]:
    """The numbers, and the problem with each that they would change. `asked` is as `Leaves` takes it."""
    import pyarrow as pa

    array = _at_least_128_bits(array)
    if asked in ("int64", "uint64") or array.type.scale <= 0:
        return _integers(array, "uint64" if asked == "uint64" else "int64")
    # Through text, since Arrow's own cast may miss the nearest float.
    floats = numbers(array.cast(pa.large_string()).cast(pa.float64()))
    problems = {}
    for item in np.flatnonzero(abs(floats) >= 2**53).tolist() if asked != "float64" else ():
        if int(value := array[item].as_py()) != int(floats[item]):
            problems[item] = (
                f"has {value}, whose whole part float64 would change. {_AS_OBJECTS}; or 'int64' if it is "
                "whole, or 'float64' to round it."
            )
    return floats, problems


def _integers(array: Any, name: str) -> tuple[Array, dict[int, str]]:
    import pyarrow as pa

    with suppress(pa.ArrowInvalid):
        return numbers(array.cast(name)), {}
    values, problems, limits = np.zeros(len(array), name), {}, np.iinfo(name)
    for item, value in enumerate(array.to_pylist()):
        if value is None:
            continue
        if value == int(value) and limits.min <= value <= limits.max:
            values[item] = int(value)
        else:
            fits = value == int(value) and 0 <= value < 2**64
            problems[item] = f"has {value}, which is no {name}. {_AS_OBJECTS}" + (
                ", or 'uint64'." if fits else "."
            )
    return values, problems


def _at_least_128_bits(array: Any) -> Any:
    """pyarrow's casts from the narrower decimals refuse sound values."""
    import pyarrow as pa

    if array.type.byte_width >= 16:
        return array
    low = stored_as(array, np.dtype(f"i{array.type.byte_width}")).astype(np.int64)
    words = np.stack([low, low >> 63], axis=1).reshape(-1)
    kind = pa.decimal128(array.type.precision, array.type.scale)
    return pa.Array.from_buffers(kind, len(array), [_bitmap(array), pa.py_buffer(words)])


def _bitmap(array: Any) -> Any:
    """Of the items that aren't null, from the array's first."""
    import pyarrow as pa

    return pa.py_buffer(np.packbits(validity(array), bitorder="little")) if array.null_count else None
