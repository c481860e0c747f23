"""Parses many JSON objects at once with pyarrow, where that gives just what json_values.py would.

pyarrow is told the types, or it would take some text for dates.
"""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from workers.columns.column import Column, strings_column
from workers.decoders.arrow_columns import Descent
from workers.decoders.arrow_types import joined
from workers.decoders.json_types import in_lists, innermost
from workers.decoders.json_values import EXACT_BELOW, INTEGERS, OBJECT
from workers.decoders.nested_names import Path, first_keys
from workers.schema.schema import JsonTypes
from workers.schema.take import Part

_LONG_INTEGER = re.compile(rb"[:,\[]\s*-?\d{16,}\s*[,\]}]")


class _UnsuitedError(Exception):
    """pyarrow's schema can't say how to read a name."""


class FastParser:
    """For the columns with these names. `is_strict` refuses keys that the sample lacks."""

    def __init__(self, types: JsonTypes, names: Collection[str], is_strict: bool) -> None:
        import pyarrow as pa

        self._is_strict, self._paths = is_strict, dict[str, Path]()
        keys: dict[str, Any] = {}
        try:
            for name in names:
                self._paths[name] = _add_path(keys, types.members, name, types.columns[name])
            for name, path in self._paths.items():
                _add_other_spellings(keys, name, path)
            self._schema = pa.schema(arrow_type(types.members if is_strict else keys))
        except _UnsuitedError:
            self._schema = None
        self._types = {name: innermost(types.columns[name])[0] for name in names}

    def parse(self, texts: Column) -> dict[str, tuple[Descent, Part]] | None:
        """None unless each text is one object of strict JSON, whose values fit their types exactly."""
        table = None if self._schema is None else self._table(texts)
        if table is None:
            return None
        parsed = {}
        for name, (key, *path) in self._paths.items():
            descent = Descent(joined(table.column(key)), tuple(path))
            part = descent.values()
            if str(part.item_type) == "float64" and not _is_exact(part, self._types[name], texts):
                return None
            parsed[name] = descent, part
        return parsed

    def _table(self, texts: Column) -> Any:
        import pyarrow as pa
        import pyarrow.json

        if len(texts) == 0:
            return pa.Table.from_batches([], self._schema)
        if not _are_in_braces(texts):
            texts = strings_column([text.strip(b" \t\r\n") for text in texts.byte_strings()])
            if not _are_in_braces(texts):
                return None
        block_size = min(len(texts.values) + 1, 2**31 - 1)
        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=block_size)
        parsing = pyarrow.json.ParseOptions(self._schema, True, "error" if self._is_strict else "ignore")
        try:
            table = pyarrow.json.read_json(pa.BufferReader(pa.py_buffer(texts.values)), reading, parsing)
        except pa.ArrowException:
            return None
        return table if table.num_rows == len(texts) else None


def arrow_type(kind: Any) -> Any:
    import pyarrow as pa

    if isinstance(kind, dict):
        return pa.struct([(key, arrow_type(member)) for key, member in kind.items()])
    if kind == OBJECT:
        raise _UnsuitedError
    return pa.list_(arrow_type(kind[0])) if isinstance(kind, list) else pa.type_for_alias(kind)


def _add_path(keys: dict[str, Any], sampled: dict[str, Any], name: str, kind: Any) -> Path:
    """Adds the likeliest keys for a name: the sample's as far as those go, and then one at each dot."""
    ways = first_keys(name)
    known = [way for way in ways if way[0] in sampled and (way[1] is None or _holds_keys(sampled[way[0]]))]
    if len(known) > 1:
        raise _UnsuitedError
    key, rest = known[0] if known else ways[min(1, len(ways) - 1)]
    (leaf, lists), (inner, inner_lists) = innermost(kind), innermost(sampled.get(key))
    if rest is None:
        # pyarrow takes 5.0 for no integer, so a column that has such numbers is parsed as floats.
        own = in_lists("float64" if inner == "float64" and leaf in INTEGERS else leaf, lists)
        if keys.setdefault(key, own) != own:
            raise _UnsuitedError
        return (key,)
    members, member_lists = innermost(keys.setdefault(key, in_lists({}, inner_lists)))
    if not isinstance(members, dict) or member_lists > lists:
        raise _UnsuitedError
    inner = inner if isinstance(inner, dict) else {}
    return key, *_add_path(members, inner, rest, in_lists(leaf, lists - member_lists))


def _holds_keys(kind: Any) -> bool:
    return isinstance(innermost(kind)[0], dict)


def _add_other_spellings(keys: dict[str, Any], name: str, path: Path | None) -> None:
    """Adds as nulls the other keys that the name could mean, so that an object which has one is refused.

    So "a.b.c" at the path ("a", "b", "c") adds "a.b" and "a.b.c" beside "a", and "b.c" beside "b".
    """
    for key, rest in first_keys(name):
        members = innermost(keys.setdefault(key, "null"))[0]
        is_on_path = path is not None and key == path[0]
        if rest is None and not is_on_path and members != "null":
            raise _UnsuitedError
        if rest is not None and isinstance(members, dict):
            _add_other_spellings(members, rest, path[1:] if path and is_on_path else None)


def _are_in_braces(texts: Column) -> bool:
    offsets = texts.string_offsets
    assert offsets is not None
    if (offsets[1:] == offsets[:-1]).any():
        return False
    firsts, lasts = texts.values[offsets[:-1]], texts.values[offsets[1:] - 1]
    return bool((firsts == ord("{")).all() and (lasts == ord("}")).all())


def _is_exact(part: Part, wanted: str, texts: Column) -> bool:
    """Whether floats are surely the numbers that were written, and are all of the wanted type."""
    floats = part.values.data.view(np.float64)
    least, most = floats.min(initial=0), floats.max(initial=0)
    are_small = bool(least > -EXACT_BELOW and most < EXACT_BELOW)
    if wanted == "float64":
        return are_small or not _LONG_INTEGER.search(texts.values.data)
    return are_small and (wanted == "int64" or least >= 0) and bool((floats == np.floor(floats)).all())
