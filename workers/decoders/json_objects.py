"""JSON objects. pyarrow parses them where it can, and Python reads the rest."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from workers.columns.buffers import fresh
from workers.columns.column import Column
from workers.common.errors import RowError
from workers.common.limits import Limits
from workers.decoders.arrow_columns import Descent
from workers.decoders.base import Program, Sampler
from workers.decoders.json_parser import FastParser, arrow_type
from workers.decoders.json_types import innermost, types_of
from workers.decoders.json_values import OBJECT, MisfitError, as_type, check_keys, parse_object, value_at
from workers.decoders.nested_names import first_keys
from workers.decoders.plain import RAW
from workers.schema.conform import STEP_LENGTHS, Stored
from workers.schema.field import Field, ItemType
from workers.schema.objects import objects_column
from workers.schema.schema import JsonTypes
from workers.schema.take import ABSENT, Part, Target, strings_part, take


def json_types(sample: Sampler, fields: list[Field], limits: Limits) -> JsonTypes:
    return json_types_in(sample(RAW.kernel)[0].byte_strings(), fields, limits)


def json_types_in(texts: list[bytes], fields: list[Field], limits: Limits) -> JsonTypes:
    objects = []
    for text in texts:
        with suppress(ValueError):  # it raises when it is read in earnest
            objects.append(parse_object(text, limits))
    types = types_of(objects, fields, limits)
    # Where no object is sound, reading the sample says why, which is more use than a list of no names.
    return types if objects or not texts else replace(types, seen=tuple(str(each.source) for each in fields))


class JsonDecoder:
    has_free_names = True

    def __init__(self, types: JsonTypes) -> None:
        self._types, self._columns = types, types.columns
        self._steps = {
            name + STEP_LENGTHS: name
            for name, kind in types.columns.items()
            if innermost(kind)[1] > 1 and name + STEP_LENGTHS not in types.columns
        }
        self._parsers: dict[tuple[tuple[str, ...], bool], FastParser] = {}

    def discover(self, sample: Sampler, wanted: Collection[str]) -> dict[str, ItemType | None]:
        return self.types()

    def types(self) -> dict[str, ItemType | None]:
        """Of what the sample has, and of the lengths of its lists within lists."""
        found = {name: self._item_type(name) if name in self._columns else None for name in self._types.seen}
        return found | {steps: self._item_type(steps) for steps, name in self._steps.items() if name in found}

    def program(self, types: Mapping[str, ItemType], takes_all: bool) -> Program:
        return Program(RAW.kernel, lambda columns, _: self.read(columns[0], types, takes_all), {})

    def read(self, texts: Column, names: Collection[str], is_strict: bool) -> dict[str, Stored]:
        """`texts` has one object in each row."""
        sources = dict.fromkeys(self._steps.get(name, name) for name in names)
        needed = tuple(name for name in sources if name in self._columns)
        if (needed, is_strict) not in self._parsers:
            self._parsers[needed, is_strict] = FastParser(self._types, needed, is_strict)
        parsed: Mapping[str, tuple[Descent | None, Part]] | None
        parsed = self._parsers[needed, is_strict].parse(texts)
        if parsed is None:
            parsed = self._parsed_in_python(texts.byte_strings(), needed, is_strict)
        blocks, rows = np.zeros(len(texts), np.int64), np.arange(len(texts))

        def taken(name: str) -> Stored:
            if name in self._steps:
                descent = parsed[self._steps[name]][0]
                assert descent is not None
                part = descent.step_lengths()
            else:
                part = parsed[name][1] if name in parsed else ABSENT
            stored = take(name, [part], blocks, rows, Target(self._item_type(name)), fresh)
            return replace(stored, free_axes=stored.free_axes | self._lists_of_objects(name))

        return {name: taken(name) for name in names}

    def _item_type(self, name: str) -> ItemType:
        leaf = innermost(self._columns.get(name, "int64"))[0]
        return object if leaf == OBJECT else str if leaf == "large_string" else np.dtype(leaf)

    def _lists_of_objects(self, name: str) -> frozenset[int]:
        """The axes that are lists on the way to a value, rather than within it."""
        return frozenset(range(_lists_before(self._types.members, self._steps.get(name, name))))

    def _parsed_in_python(
        self, texts: list[bytes], names: Collection[str], is_strict: bool
    ) -> dict[str, tuple[Descent | None, Part]]:
        """Slower, but it says which is bad, and reads the NaN and Infinity that Python writes."""
        import pyarrow as pa

        columns: dict[str, list[Any]] = {name: [] for name in names}
        for row, text in enumerate(texts):
            try:
                record = parse_object(text, self._types.limits)
                if is_strict:
                    check_keys(record, self._types.members)
                for name, values in columns.items():
                    values.append(as_type(value_at(record, name), self._columns[name], name))
            except ValueError as error:
                raise RowError(row, str(error)) from None
            except MisfitError as error:
                raise RowError(row, error.args[1], error.args[0]) from None
        parsed: dict[str, tuple[Descent | None, Part]] = {}
        for name, values in columns.items():
            if self._columns[name] == OBJECT:
                parsed[name] = None, strings_part(objects_column(values), object)
            else:
                descent = Descent(pa.array(values, arrow_type(self._columns[name])), ())
                parsed[name] = descent, descent.values()
        return parsed


def _lists_before(members: Any, name: str) -> int:
    counts = [0]
    for key, rest in first_keys(name):
        inner, lists = innermost(members.get(key))
        if rest is not None:
            counts.append(lists + (_lists_before(inner, rest) if isinstance(inner, dict) else 0))
    return max(counts)
