"""A user's own protobuf message, whose fields go by dotted names: `meta.id`, `boxes.x`, `tags[colour]`."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor as Type
from google.protobuf.message import DecodeError

from workers.columns.column import Column
from workers.common.errors import ConfigError, RowError
from workers.decoders.base import Program, Sampler, decode_strings, or_default, typed
from workers.decoders.descriptors import pool_of
from workers.decoders.message_table import MessageTable
from workers.decoders.plain import RAW
from workers.schema.conform import Stored
from workers.schema.field import ItemType
from workers.schema.schema import MessageType

_MOST_DEFAULT_FIELDS = 2000

_NUMBER_TYPES = {
    Type.CPPTYPE_BOOL: "bool",
    Type.CPPTYPE_INT32: "int32",
    Type.CPPTYPE_ENUM: "int32",
    Type.CPPTYPE_UINT32: "uint32",
    Type.CPPTYPE_INT64: "int64",
    Type.CPPTYPE_UINT64: "uint64",
    Type.CPPTYPE_FLOAT: "float32",
    Type.CPPTYPE_DOUBLE: "float64",
}


class _Step(NamedTuple):
    """A field on the way to a value. With a `key` it is a map, and leads to that key's value."""

    field: Any
    key: str | None

    @property
    def path(self) -> list[str]:
        return [self.field.name] if self.key is None else [self.field.name, self.key]

    @property
    def target(self) -> Any:
        return self.field if self.key is None else self.field.message_type.fields_by_name["value"]


_Route: TypeAlias = list[_Step]


class OwnMessageDecoder:
    has_free_names = False

    def __init__(self, message: MessageType) -> None:
        self._descriptor = pool_of(message.descriptors).FindMessageTypeByName(message.name)

    def discover(self, sample: Sampler, wanted: Collection[str]) -> dict[str, ItemType | None]:
        self._check_records([payload for payload in sample(RAW.kernel)[0].byte_strings() if payload])
        names = list(itertools.islice(_leaves(self._descriptor), _MOST_DEFAULT_FIELDS + 1))
        if not wanted and len(names) > _MOST_DEFAULT_FIELDS:
            raise ConfigError(f"{self._descriptor.full_name} has thousands of fields. List some in fields=.")
        routes = {name: _route(self._descriptor, name) for name in [*names, *wanted]}
        for name in wanted or names:
            if name in names and not routes[name]:
                advice = "Leave it out of fields=."
                raise ConfigError(f"{name!r} is a protobuf group, which can't be read. {advice}")
        return {name: _item_type(route[-1].target) for name, route in routes.items() if route}

    def program(self, types: Mapping[str, ItemType], takes_all: bool) -> Program:
        routes = {name: _route(self._descriptor, name) for name in types}
        level = _Level(self._descriptor, routes, is_element=False)
        value_columns = {name: number for name, (number, _) in level.leaves.items()}
        return Program(level.kernel, lambda columns, _: level.extract(columns), value_columns)

    def _check_records(self, payloads: list[bytes]) -> None:
        """Another type of message would read as all defaults, since unknown fields are passed over."""
        message_class = message_factory.GetMessageClass(self._descriptor)
        for payload in payloads:
            try:
                if message_class.FromString(payload).ListFields():
                    return
            except DecodeError:
                continue
        if payloads:
            raise ConfigError(
                f"None of the sampled records is a {self._descriptor.full_name}: the first begins "
                f"{payloads[0][:16]!r}. Check message=, or leave it out."
            )


class _Level:
    """The wanted values of one message. Those in a repeated message are decoded by a level of their own."""

    def __init__(self, descriptor: Any, routes: Mapping[str, _Route], is_element: bool) -> None:
        table = MessageTable(descriptor)
        self.leaves: dict[str, tuple[int, _Step]] = {}
        inner: dict[tuple[int, Any], dict[str, _Route]] = defaultdict(dict)
        for name, route in routes.items():
            depth = next((i for i, step in enumerate(route) if step.target.is_repeated), len(route) - 1) + 1
            path = [part for step in route[:depth] for part in step.path]
            if depth == len(route):
                self.leaves[name] = (table.values(*path), route[-1])
            else:
                inner[table.values(*path), route[depth - 1].field.message_type][name] = route[depth:]
        self._inner = {number: _Level(element, rest, True) for (number, element), rest in inner.items()}
        self._is_element = is_element
        self.kernel = table.build()

    def extract(self, columns: list[Column]) -> dict[str, Stored]:
        stored = {name: self._leaf(columns[number], step) for name, (number, step) in self.leaves.items()}
        for number, level in self._inner.items():
            elements = columns[number]
            for name, each in level.extract_from(elements).items():
                joined = replace(each.column, offsets=each.column.offsets[elements.offsets])
                stored[name] = replace(each, column=joined)
        return stored

    def extract_from(self, elements: Column) -> dict[str, Stored]:
        """With a row for each element."""
        columns = decode_strings(self.kernel, elements)
        try:
            return self.extract(columns)
        except RowError as error:
            error.row = elements.row_of(error.row)
            raise

    def _leaf(self, column: Column, step: _Step) -> Stored:
        field = step.target
        column = typed(column, _item_type(field))
        if not field.is_repeated:
            can_be_missing = step.key is not None or (field.has_presence and not field.has_default_value)
            # In a repeated message every element has a value, so that its fields' lists stay side by side.
            if can_be_missing and not self._is_element:
                column = replace(column, valid=column.counts > 0)
            else:
                default = b"" if field.message_type else field.default_value
                column = or_default(column, default.encode() if isinstance(default, str) else default)
        return Stored(column, is_text=field.type == Type.TYPE_STRING)


def _item_type(field: Any) -> ItemType:
    return np.dtype(_NUMBER_TYPES[field.cpp_type]) if field.cpp_type in _NUMBER_TYPES else bytes


def _leaves(descriptor: Any, enclosing: tuple[Any, ...] = ()) -> Iterator[str]:
    """A message that holds its own type has no end of names, so that field is given as its bytes."""
    for field in descriptor.fields:
        inner = field.message_type
        if field.type == Type.TYPE_MESSAGE and inner not in (*enclosing, descriptor):
            yield from (f"{field.name}.{name}" for name in _leaves(inner, (*enclosing, descriptor)))
        else:
            yield field.name


def _route(descriptor: Any, name: str) -> _Route:
    """Empty if there is no such value."""
    route: _Route = []
    steps = re.findall(r"(\w+)(\[.*?\])?(?:\.|\Z)", name, re.DOTALL)
    if ".".join(map("".join, steps)) != name:
        return []
    for field_name, bracketed in steps:
        field = descriptor.fields_by_name.get(field_name) if descriptor else None
        if field is None or field.type == Type.TYPE_GROUP or (bracketed and not _has_text_keys(field)):
            return []
        route.append(_Step(field, bracketed[1:-1] if bracketed else None))
        descriptor = route[-1].target.message_type
    return route


def _has_text_keys(field: Any) -> bool:
    entry = field.message_type
    is_map = entry is not None and entry.GetOptions().map_entry
    return bool(is_map and entry.fields_by_name["key"].type == Type.TYPE_STRING)


own_message_decoder = functools.lru_cache(maxsize=16)(OwnMessageDecoder)
