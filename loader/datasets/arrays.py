"""Checks the arrays that `Dataset.from_arrays` is given, and makes a table of them."""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from loader.datasets.file_arrays import file_array_of
from loader.interop.arrays import as_numpy, nested_values
from workers.columns.column import Array, offsets_of, value_offsets
from workers.common.dtypes import is_number_type
from workers.common.errors import ConfigError
from workers.readers.arrays import ArrayTable, StoredArray
from workers.readers.file_arrays import FileArray
from workers.schema.casts import cast_into
from workers.schema.field import Shape
from workers.schema.infer import common_shape
from workers.schema.objects import objects_column


def table_of(arrays: Mapping[str, Any]) -> ArrayTable:
    if not arrays or not all(isinstance(name, str) for name in arrays):
        raise ConfigError("arrays must be one array, or a dict from names to one or more arrays.")
    rows = {name: file_array_of(value) or _rows(name, value) for name, value in arrays.items()}
    counts = {name: each.count if isinstance(each, FileArray) else len(each) for name, each in rows.items()}
    first, *others = rows
    for name in others:
        if counts[name] != counts[first]:
            raise ConfigError(
                f"{name!r} has {counts[name]:,} rows, but {first!r} has {counts[first]:,}. Give "
                "arrays of one length, with a row for each record along axis 0."
            )
    return ArrayTable(counts[first], {name: _stored(name, rows[name]) for name in rows})


def _rows(name: str, value: Any) -> Array | list[Any]:
    """An array of numbers, strings or rows whose shapes differ; or a list of values to keep whole."""
    try:
        if (whole := nested_values(value)) is not None:
            return whole
        array = as_numpy(value)
    except ValueError as error:
        if isinstance(error, ConfigError) or not isinstance(value, list | tuple):
            raise ConfigError(f"{name!r} can't be used. {error}") from None
        return np.fromiter(value, object, len(value))
    if array.ndim == 0:
        is_sparse = hasattr(value, "toarray")
        advice = "Make it dense, as with .toarray()." if is_sparse else "Give a row for each record."
        raise ConfigError(f"{name!r} is a {type(value).__name__}, not an array with rows. {advice}")
    return array.astype(object) if array.dtype.kind in "SUT" else array


def _stored(name: str, rows: Array | list[Any] | FileArray) -> StoredArray | FileArray:
    if isinstance(rows, FileArray):
        return rows
    if isinstance(rows, list):
        return _objects(name, rows)
    if rows.dtype != object:
        return StoredArray(*_as_bytes(name, rows), rows.shape[1:])
    items = rows.reshape(-1).tolist()
    for kind in (str, bytes):
        if all(isinstance(item, kind) for item in items):
            return _strings(name, items, kind, rows.shape[1:])
    if (null := _null_among_text(items)) is not None:
        raise ConfigError(
            f"{name!r} has a null in row {null}, among text. Replace those, as with .fillna('')."
        )
    if any(map(_has_dict, items)):
        return _objects(name, rows.tolist())
    if rows.ndim == 1 and all(map(_is_list_of_objects, items)):
        strings = [string for item in items for string in item]
        for kind in (str, bytes) if strings else ():
            if all(isinstance(string, kind) for string in strings):
                shapes = np.array([[len(item)] for item in items], np.int64)
                return replace(_strings(name, strings, kind, (None,)), shapes=shapes)
    return _ragged(name, rows.tolist())


def _null_among_text(items: list[Any]) -> int | None:
    """A data frame has NaN for one."""
    nulls = (
        row for row, item in enumerate(items) if item is None or (isinstance(item, float) and item != item)
    )
    is_text = any(isinstance(item, str) for item in items) and not any(map(_has_dict, items))
    return next(nulls, None) if is_text else None


def _has_dict(value: Any) -> bool:
    """Going by the first item of each list, so that long lists of numbers cost nothing."""
    if _is_list_of_objects(value):
        return _has_dict(next((item for item in value if item is not None), None))
    return isinstance(value, dict)


def _is_list_of_objects(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "OSUT"
    return isinstance(value, list | tuple)


def _objects(name: str, values: list[Any]) -> StoredArray:
    try:
        column = objects_column(values)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise ConfigError(f"{name!r} has an object that can't be pickled: {error}. Leave that out.") from None
    return StoredArray(object, column.values, (), value_offsets(column))


def _strings(name: str, items: list[Any], kind: type[str] | type[bytes], shape: Shape) -> StoredArray:
    strings = _encoded(name, items) if kind is str else items
    offsets = offsets_of(np.array(list(map(len, strings)), np.int64))
    return StoredArray(kind, np.frombuffer(b"".join(strings), np.uint8), shape, offsets)


def _encoded(name: str, texts: list[str]) -> list[bytes]:
    try:
        return [text.encode() for text in texts]
    except UnicodeEncodeError as error:
        raise ConfigError(f"{name!r} has {error.object!r:.60}, which UTF-8 can't hold. Give bytes.") from None


def _ragged(name: str, items: list[Any]) -> StoredArray:
    rows: list[Array] = []
    for number, item in enumerate(items):
        try:
            rows.append(as_numpy(item))
            is_like_first = is_number_type(rows[-1].dtype) and rows[-1].ndim == rows[0].ndim
        except ValueError:
            is_like_first = False
        if not is_like_first:
            raise ConfigError(
                f"{name!r} has {item!r:.60} in row {number}. Its rows must be all text, all bytes, all "
                "lists of either, all arrays of numbers with as many axes, or dicts."
            )
    shapes = np.array([row.shape for row in rows], np.int64).reshape(len(rows), -1)
    # An empty list has no type of its own.
    filled = [row.reshape(-1) for row in rows if row.size] or [rows[0].reshape(-1)]
    joined = np.concatenate(filled)
    for row in filled:
        if row.dtype != joined.dtype and cast_into(np.empty(len(row), joined.dtype), row) is not None:
            raise ConfigError(
                f"{name!r} has rows of {row.dtype} that {joined.dtype} can't hold. Give all one type."
            )
    dtype, values = _as_bytes(name, joined)
    offsets = offsets_of(shapes.prod(axis=1)) * dtype.itemsize
    return StoredArray(dtype, values, common_shape(shapes), offsets, shapes)


def _as_bytes(name: str, array: Array) -> tuple[np.dtype[Any], Array]:
    if not is_number_type(array.dtype):
        raise ConfigError(f"{name!r} has dtype {array.dtype}. Give numbers, booleans, text or bytes.")
    native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return native.dtype, native.reshape(-1).view(np.uint8)
