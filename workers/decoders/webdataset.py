"""A WebDataset sample's members.

They stay bytes unless a Field asks for what their extension says they hold.
"""

import codecs
import io
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from workers.columns.buffers import fresh
from workers.columns.column import Array, Column, gather, numbers_column, offsets_of, strings_column
from workers.common.errors import ConfigError, RowError
from workers.common.limits import Limits
from workers.decoders.alternatives import alternatives, first_present
from workers.decoders.base import FolderOf, Program, Sampler
from workers.decoders.json_objects import JsonDecoder, json_types_in
from workers.decoders.npy import npy_array
from workers.io.compression import CompressionError, decompressed
from workers.native import kernels
from workers.schema.casts import cast_row
from workers.schema.conform import Stored
from workers.schema.field import Field, ItemType
from workers.schema.schema import Members

_KEY = "__key__"
_JSON_KEY = r"((?:[^;]*?\.)?json(?:\.gz)?)\.(?!gz$)[^;]+"
_DECIMALS = ("cls", "cls2", "index", "inx", "id")


def members(sample: Sampler, fields: list[Field], limits: Limits) -> Members:
    names = map(_text, sample(kernels.MembersDecoder([]))[1].byte_strings())
    seen = [name for name in dict.fromkeys(names) if name != _KEY]

    def sampled(name: str) -> list[bytes]:
        found = []
        for each in sample(kernels.MembersDecoder([name]))[2].byte_strings():
            with suppress(ValueError):
                found.append(_unzipped(each, name, limits))
        return found

    decoded: dict[str, ItemType] = {}
    within: dict[str, list[Field]] = {}
    for field in fields:
        source = str(field.source)
        holders = [name for name in seen if _extension(name) == "json" and source.startswith(f"{name}.")]
        if not holders and field.dtype is not bytes and (key := re.fullmatch(_JSON_KEY, source)):
            holders = [key[1]]  # a member that the sample missed
        _check_alternatives(field, seen)
        if holders and source not in seen:
            within.setdefault(holders[0], []).append(replace(field, source=source[len(holders[0]) + 1 :]))
        elif _asks_for_contents(field):
            if any(other.source == source and not _asks_for_contents(other) for other in fields):
                advice = "Keep one of the two ways."
                raise ConfigError(f"fields reads {source!r} both as bytes and decoded. {advice}")
            arrays = [
                each for name in alternatives(source) if _extension(name) == "npy" for each in sampled(name)
            ]
            decoded[source] = _decoded_type(field, arrays)
    objects = {
        name: json_types_in(list(map(_trimmed, sampled(name))), each, limits) for name, each in within.items()
    }
    return Members(tuple(seen), decoded, objects, limits)


class MembersDecoder:
    has_free_names = True

    def __init__(self, found: Members) -> None:
        self._seen, self._decoded, self._limits = found.seen, found.decoded, found.limits
        self._objects = {name: JsonDecoder(types) for name, types in found.objects.items()}

    def discover(self, sample: Sampler, wanted: Collection[str]) -> dict[str, ItemType | None]:
        found: dict[str, ItemType | None] = {_KEY: bytes}
        found |= {name: self._decoded.get(name, bytes) for name in self._seen}
        choices = [source for source in wanted if not found.keys().isdisjoint(alternatives(source))]
        found |= {source: self._decoded.get(source, bytes) for source in choices}
        for holder, decoder in self._objects.items():
            found = {f"{holder}.{name}": kind for name, kind in decoder.types().items()} | found
        return found

    def program(self, types: Mapping[str, ItemType], takes_all: bool) -> Program:
        within: dict[str, list[str]] = {holder: [] for holder in self._objects}
        own = []
        for source in types:
            holder = next((name for name in within if source.startswith(f"{name}.")), None)
            if holder and source not in self._seen:
                within[holder].append(source[len(holder) + 1 :])
            elif source != _KEY:
                own.append(source)
        names = [name for source in own for name in alternatives(source)]
        numbers = {name: 2 + place for place, name in enumerate(dict.fromkeys([*names, *within]))}

        def extract(columns: list[Column], folder_of: FolderOf) -> dict[str, Stored]:
            if takes_all and columns[1].offsets[-1]:
                raise _unexpected(columns[1])
            found = {name: _single(columns[number], name) for name, number in numbers.items()}
            stored = {_KEY: Stored(columns[0], is_text=True)}
            stored |= {source: self._contents(found, source) for source in own}
            for holder, wanted in within.items():
                values = self._objects[holder].read(self._as_objects(found[holder], holder), wanted, False)
                stored |= {f"{holder}.{name}": value for name, value in values.items()}
            return stored

        lent = {name: numbers[name] for name in own if name not in self._decoded}
        return Program(kernels.MembersDecoder(list(numbers)), extract, lent)

    def _contents(self, found: Mapping[str, Column], name: str) -> Stored:
        if name not in self._decoded:
            return Stored(first_present([found[each] for each in alternatives(name)]))
        column = first_present([self._unpacked(found[each], each) for each in alternatives(name)])
        if not isinstance(item_type := self._decoded[name], np.dtype):
            return Stored(column)
        items = column.byte_strings()
        if _extension(name) != "npy":
            numbers = _decimals(items, item_type, column, name)
            return Stored(replace(column, values=numbers, string_offsets=None))
        arrays = [_array(item, item_type, column.row_of(place), name) for place, item in enumerate(items)]
        values = np.concatenate([np.zeros(0, item_type), *(array.reshape(-1) for array in arrays)])
        offsets = offsets_of([array.size for array in arrays])[column.offsets]
        shapes = numbers_column([array.shape for array in arrays])
        dims = Column(shapes.values, shapes.offsets[column.offsets])
        return Stored(Column(values, offsets, valid=column.valid), dims)

    def _unpacked(self, column: Column, name: str) -> Column:
        if not name.endswith(".gz"):
            return column
        unpacked = strings_column(self._each(column, name))
        return replace(column, values=unpacked.values, string_offsets=unpacked.string_offsets)

    def _as_objects(self, column: Column, name: str) -> Column:
        """With an empty one where the member is absent."""
        texts = strings_column([*map(_trimmed, self._each(column, name)), b"{}"])
        return gather([texts], np.where(column.counts > 0, column.offsets[:-1], len(texts) - 1), fresh)

    def _each(self, column: Column, name: str) -> list[bytes]:
        items = column.byte_strings()
        for place, item in enumerate(items if name.endswith(".gz") else ()):
            try:
                items[place] = _unzipped(item, name, self._limits)
            except ValueError as error:
                raise RowError(column.row_of(place), str(error), name) from None
        return items


def _text(name: bytes) -> str:
    return name.decode(errors="replace")


def _extension(name: str) -> str:
    """Of the last alternative, if it has several."""
    return name.rpartition(";")[2].removesuffix(".gz").rpartition(".")[2]


def _check_alternatives(field: Field, seen: list[str]) -> None:
    if len(names := alternatives(str(field.source))[:-1]) < 2 or field.source in seen:
        return
    holders = tuple(f"{name}." for name in seen if _extension(name) == "json")
    keys = [name for name in names if name.startswith(holders) and name not in seen]
    if keys == names[:1] and not any(name in seen for name in names):
        return  # a key with a semicolon in it
    kinds = {_extension(name) == "npy" if _asks_for_numbers(field, name) else None for name in names}
    if keys or len(kinds) > 1:
        problem = "a key of a JSON member" if keys else "members that are decoded in different ways"
        raise ConfigError(
            f"{field.source!r} has {problem} among its alternatives. Give each a Field of its own, with a "
            "dtype and a default, and choose between them in a map."
        )


def _asks_for_contents(field: Field) -> bool:
    names = alternatives(str(field.source))
    is_unzipped = any(name.endswith(".gz") for name in names) and field.dtype is not None
    return (is_unzipped and field.dtype is not bytes) or _asks_for_numbers(field, str(field.source))


def _asks_for_numbers(field: Field, name: str) -> bool:
    has_numbers = isinstance(field.dtype, np.dtype)
    if _extension(name) == "npy":
        return has_numbers or (bool(field.shape) and field.dtype is not bytes)
    return has_numbers and _extension(name) in _DECIMALS


def _decoded_type(field: Field, sample: list[bytes]) -> ItemType:
    if _extension(str(field.source)) == "npy":
        if isinstance(field.dtype, np.dtype):
            return field.dtype.newbyteorder("=")
        for item in sample:
            with suppress(ValueError):
                return npy_array(item).dtype.newbyteorder("=")
        return np.dtype("float32")
    if _extension(str(field.source)) in _DECIMALS and isinstance(field.dtype, np.dtype):
        return np.dtype("float64" if "float" in str(field.dtype) else "int64")
    return bytes


def _single(column: Column, name: str) -> Column:
    if (repeats := column.counts > 1).any():
        row = int(repeats.argmax())
        raise RowError(row, "is in the sample twice. Give each sample a key of its own.", name)
    return replace(column, valid=column.counts > 0)


def _unexpected(others: Column) -> RowError:
    name = _text(others.byte_strings()[0])
    return RowError(
        others.row_of(0),
        "was not in the sample that the schema came from. List what to read in fields=; for this member, "
        f"{Field(name, dtype=bytes, default=b'')} would fit.",
        name,
    )


def _unzipped(item: bytes, name: str, limits: Limits) -> bytes:
    if not name.endswith(".gz"):
        return item
    pieces, size = [], 0
    try:
        for piece in decompressed("gzip", io.BytesIO(item)):
            pieces.append(piece)
            if (size := size + len(piece)) > limits.record_size:
                break
    except CompressionError:
        raise ValueError("is not whole gzip data. Write it again, or read it with dtype=bytes.") from None
    if size > limits.record_size:
        raise ValueError(f"decompresses to {size:,} bytes or more, {limits.exceeded('record_size')}")
    return b"".join(pieces)


def _trimmed(text: bytes) -> bytes:
    return text.removeprefix(codecs.BOM_UTF8).strip()


def _decimals(items: list[bytes], dtype: np.dtype[Any], column: Column, name: str) -> Array:
    numbers, parse = np.empty(len(items), dtype), float if dtype.kind == "f" else int
    for place, item in enumerate(items):
        try:
            numbers[place] = parse(_trimmed(item))
        except (ValueError, OverflowError):
            problem = f"is {item[:40]!r}, which spells no {dtype}. Write it again, or read it with dtype=str."
            raise RowError(column.row_of(place), problem, name) from None
    return numbers


def _array(item: bytes, dtype: np.dtype[Any], row: int, name: str) -> Array:
    try:
        array = npy_array(item)
        return array if array.dtype == dtype else cast_row(array, dtype, row, name).reshape(array.shape)
    except ValueError as error:
        problem = f"can't be read: {error}. Save it again, or read it with dtype=bytes."
        raise RowError(row, problem, name) from None
