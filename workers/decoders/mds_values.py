"""The encodings of MDS's columns."""

import json
import struct
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from workers.columns.column import Array, Column, offsets_of, strings_column
from workers.schema.objects import objects_column
from workers.schema.take import ABSENT, Part, constant, row_bytes_of, strings_part

_STRINGS: dict[str, type[str] | type[bytes]] = {"str": str, "bytes": bytes, "jpeg": bytes, "png": bytes}
_NUMBERS = {f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (8, 16, 32, 64)} - {"float8"}


class UnknownEncodingError(Exception):
    pass


def part_of(encoding: str, values: Column) -> Part:
    """`values` has each row's bytes. A value that can't be decoded makes only its own row a bad one."""
    name, *details = encoding.split(":")
    if name in _STRINGS:
        return strings_part(values, _STRINGS[name])
    name = "int64" if name == "int" else name
    if name in _NUMBERS and len(values.values) == len(values) * np.dtype(name).itemsize:
        return Part(
            np.dtype(name), row_bytes_of(values.values.view(name), 1), constant(np.zeros(0, np.int64))
        )
    if name == "ndarray":
        return _arrays_part(*_each(values, encoding, lambda data: _ndarray(data, *details)))
    if name not in _DECODERS:
        raise UnknownEncodingError
    decode, make_part = _DECODERS[name]
    return make_part(*_each(values, encoding, decode))


def _each(values: Column, encoding: str, decode: Callable[[bytes], Any]) -> tuple[list[Any], dict[int, str]]:
    decoded, problems = list[Any](), {}
    for row, data in enumerate(values.byte_strings()):
        try:
            decoded.append(decode(data))
        except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError, struct.error) as error:
            decoded.append(None)
            problems[row] = f"can't be read as {encoding}: {error}. Write the shard again."
    return decoded, problems


def _ndarray(data: bytes, dtype: str = "", shape: str = "") -> Array:
    if not dtype:  # its width in bits, plus 1 if it is signed or 2 if it is floating
        dtype, data = f"{('uint', 'int', 'float')[data[0] % 8]}{data[0] // 8 * 8}", data[1:]
    if dtype not in _NUMBERS:
        raise ValueError(f"{dtype} is no type of number")
    if shape:
        return np.frombuffer(data, dtype).reshape([int(size) for size in shape.split(",")])
    sizes = np.frombuffer(data, f"<u{2 ** (data[0] % 4)}", data[0] // 4, 1)
    return np.frombuffer(data, dtype, offset=1 + sizes.nbytes).reshape(sizes.tolist())


def _pixels(data: bytes) -> Array:
    from PIL import Image

    width, height, length = struct.unpack_from("<3I", data)
    if width * height > 8 * len(data):
        raise ValueError("it has fewer pixels than it says")
    return np.asarray(Image.frombytes(data[12 : 12 + length].decode(), (width, height), data[12 + length :]))


def _items(data: bytes) -> list[bytes]:
    (count,) = struct.unpack_from("<I", data)
    offsets = (offsets_of(np.frombuffer(data, "<u4", count, 4)) + 4 + 4 * count).tolist()
    if offsets[-1] != len(data):
        raise ValueError("the sizes of its items don't add up")
    return list(map(data.__getitem__, map(slice, offsets, offsets[1:])))


def _arrays_part(arrays: list[Any], problems: dict[int, str]) -> Part:
    sound = [array for array in arrays if array is not None]
    if not sound:
        return replace(ABSENT, problems=problems)
    arrays = [sound[0].reshape(-1)[:0] if array is None else array for array in arrays]
    values = np.concatenate([array.reshape(-1) for array in arrays])
    for row, array in enumerate(arrays):
        if array.dtype != values.dtype and not np.array_equal(
            array.astype(values.dtype).astype(array.dtype), array
        ):
            problems[row] = (
                f"is {array.dtype}, which the {values.dtype} of other rows can't hold. Write one type."
            )
    sizes = np.array([size for array in arrays for size in array.shape], np.int64)
    dims = row_bytes_of(sizes, offsets_of([array.ndim for array in arrays]))
    rows = row_bytes_of(values, offsets_of([array.size for array in arrays]))
    return Part(values.dtype, rows, dims, problems=problems)


def _files_part(lists: list[Any], problems: dict[int, str]) -> Part:
    counts = np.array([len(each or ()) for each in lists], np.int64)
    column = replace(
        strings_column([file for each in lists for file in each or ()]), offsets=offsets_of(counts)
    )
    part = strings_part(column, bytes)
    return replace(part, dims=row_bytes_of(counts, 1), free_axes=frozenset([0]), problems=problems)


def _objects_part(values: list[Any], problems: dict[int, str]) -> Part:
    return replace(strings_part(objects_column(values), object), problems=problems)


_DECODERS: dict[str, tuple[Callable[[bytes], Any], Callable[[list[Any], dict[int, str]], Part]]] = {
    "json": (json.loads, _objects_part),
    "str_int": (int, _objects_part),
    "str_decimal": (lambda data: Decimal(data.decode()), _objects_part),
    "str_float": (lambda data: np.array(float(data)), _arrays_part),
    "pil": (_pixels, _arrays_part),
    "jpeg_array": (_items, _files_part),
    "jpegarray": (_items, _files_part),
    "list[jpeg]": (lambda data: _items(data[4:]), _files_part),
    "list[png]": (lambda data: _items(data[4:]), _files_part),
    "list[pil]": (lambda data: list(map(_pixels, _items(data[4:]))), _objects_part),
}
