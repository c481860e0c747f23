"""JSON objects, parsed by pyarrow. It is told their types, or it would take some text for dates."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from workers.columns.buffers import fresh
from workers.columns.column import Column, strings_column
from workers.common.errors import RowError
from workers.common.limits import Limits
from workers.decoders.arrow_columns import Leaves
from workers.decoders.base import Program, Sampler
from workers.decoders.json_types import departure, names_in, parse_object, types_of
from workers.decoders.plain import RAW
from workers.schema.conform import STEP_LENGTHS, Stored
from workers.schema.field import Field, ItemType
from workers.schema.schema import JsonTypes
from workers.schema.take import ABSENT, common_type, take


def json_types(sample: Sampler, fields: list[Field], limits: Limits) -> JsonTypes:
    return json_types_in(sample(RAW.kernel)[0].byte_strings(), fields, limits)


def json_types_in(texts: list[bytes], fields: list[Field], limits: Limits) -> JsonTypes:
    objects = []
    for text in texts:
        with suppress(ValueError):  # it raises when it is read in earnest
            objects.append(parse_object(text, limits))
    # Where no object is sound, reading the sample says why, which is more use than a list of no names.
    seen = names_in(objects) if objects or not texts else [str(field.source) for field in fields]
    return JsonTypes(types_of(objects, {str(field.source): field for field in fields}), tuple(seen), limits)


class JsonDecoder:
    has_free_names = True

    def __init__(self, types: JsonTypes) -> None:
        self._types, self._seen, self._limits = types.members, types.seen, types.limits
        self._schema = _arrow_type(self._types)

    def discover(self, sample: Sampler, wanted: Collection[str]) -> dict[str, ItemType | None]:
        return self.types()

    def types(self) -> dict[str, ItemType | None]:
        """Of what the sample has, and of the lengths of its lists within lists."""
        parts = Leaves(self._schema, (), self._limits).parts(self._parsed(strings_column([]), False))
        found: dict[str, ItemType | None] = dict.fromkeys(self._seen)
        for name, part in parts.items():
            if name in found or name.removesuffix(STEP_LENGTHS) in found:
                found[name] = part.item_type
        return found

    def program(self, types: Mapping[str, ItemType], takes_all: bool) -> Program:
        return Program(RAW.kernel, lambda columns, _: self.read(columns[0], types, takes_all), {})

    def read(self, texts: Column, names: Collection[str], is_strict: bool) -> dict[str, Stored]:
        """`texts` has one object in each row, with nothing around it."""
        table = self._parsed(texts, is_strict)
        if table is None:
            table = self._parsed_in_python(texts.byte_strings(), is_strict)
        parts = Leaves(self._schema, names, self._limits).parts(table)
        sources, rows = np.zeros(len(texts), np.int64), np.arange(len(texts))
        chosen = {name: [parts.get(name, ABSENT)] for name in names}
        return {
            name: take(name, part, sources, rows, common_type(part, Field()), fresh)
            for name, part in chosen.items()
        }

    def _parsed(self, texts: Column, is_strict: bool) -> Any:
        """None unless each is one object of strict JSON that fits the types."""
        import pyarrow as pa
        import pyarrow.json

        schema, offsets = pa.schema(self._schema), texts.string_offsets
        assert offsets is not None
        if len(texts) == 0:
            return pa.Table.from_batches([], schema)
        if (offsets[1:] == offsets[:-1]).any():
            return None
        firsts, lasts = texts.values[offsets[:-1]], texts.values[offsets[1:] - 1]
        if (firsts != ord("{")).any() or (lasts != ord("}")).any():
            return None
        block_size = min(len(texts.values) + 1, 2**31 - 1)
        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=block_size)
        parsing = pyarrow.json.ParseOptions(schema, True, "error" if is_strict else "ignore")
        try:
            table = pyarrow.json.read_json(pa.BufferReader(pa.py_buffer(texts.values)), reading, parsing)
        except pa.ArrowException:
            return None
        return table if table.num_rows == len(texts) else None

    def _parsed_in_python(self, texts: list[bytes], is_strict: bool) -> Any:
        """Slower, but it says which is bad, and reads the NaN and Infinity that Python writes."""
        import pyarrow as pa

        objects = []
        for row, text in enumerate(texts):
            try:
                objects.append(parse_object(text, self._limits))
            except ValueError as error:
                raise RowError(row, str(error)) from None
            if found := departure(objects[-1], self._types, None, is_strict):
                raise RowError(row, found[1], found[0])
        return pa.Table.from_pylist(objects, pa.schema(self._schema))


def _arrow_type(kind: Any) -> Any:
    import pyarrow as pa

    if isinstance(kind, dict):
        return pa.struct([(key, _arrow_type(member)) for key, member in kind.items()])
    return pa.list_(_arrow_type(kind[0])) if isinstance(kind, list) else pa.type_for_alias(kind)
