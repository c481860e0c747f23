"""Works out the types in some JSON objects, and says how another object departs from them.

A type is Arrow's name for a value's, a list of the items' type, or a dict of the members'.
"""

import json
import re
from collections import Counter
from typing import Any

import numpy as np

from workers.common.limits import Limits
from workers.schema.conform import STEP_LENGTHS
from workers.schema.field import Field

_KINDS = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}
_KIND_OF_TYPE = {"bool": _KINDS[bool], "large_string": _KINDS[str]}


def parse_object(text: bytes, limits: Limits) -> dict[str, Any]:
    """Raises a ValueError that says what is wrong, and what to do."""
    too_deep = ValueError(f"is nested too deeply, {limits.exceeded('nesting')}")
    try:
        value = json.loads(text.decode(), object_pairs_hook=_with_distinct_keys)
    except UnicodeDecodeError as error:
        raise ValueError(f"is not UTF-8 at its byte {error.start}. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"is not valid JSON at its column {error.colno}: {error.msg}. Write one whole object, with "
            "double quotes and no comma after it."
        ) from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(value, dict):
        kind = _KINDS.get(type(value), "null")
        raise ValueError(f"is {kind}, not a JSON object. Put it in one, under a key.")
    level = list(value.values())
    for _ in range(limits.nesting + 1):
        nested = [each for each in level if isinstance(each, list | dict)]
        level = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise too_deep
    return value


def types_of(objects: list[dict[str, Any]], fields: dict[str, Field]) -> dict[str, Any]:
    """Of the keys that `fields` need, by source; or with no fields, of all. The commonest kind wins."""
    types: dict[str, Any] = _type_of([*objects, {}], None, fields) or {}
    found = set(_names(types, None))
    for source, field in fields.items():
        if source not in found and not source.endswith(STEP_LENGTHS):
            types[source] = _declared(field, len(field.shape or ()))
    return types


def names_in(objects: list[dict[str, Any]]) -> list[str]:
    return _names(types_of(objects, {}), None)


def departure(value: Any, expected: Any, name: str | None, is_strict: bool) -> tuple[str, str] | None:
    """The dotted name of a member that doesn't fit, and the problem. `is_strict` refuses other keys."""
    if value is None:
        return None
    kind = _KIND_OF_TYPE.get(expected, _KINDS[int]) if isinstance(expected, str) else _KINDS[type(expected)]
    if _KINDS[type(value)] != kind:
        advice = "Write this record again, or leave the field out of fields=."
        return str(name), f"holds {_KINDS[type(value)]}, but the schema has {kind}. {advice}"
    if isinstance(value, list):
        return next(filter(None, (departure(item, expected[0], name, is_strict) for item in value)), None)
    if isinstance(value, dict):
        for key, member in value.items():
            if key in expected and (found := departure(member, expected[key], _dotted(name, key), is_strict)):
                return found
            if key not in expected and is_strict:
                return _dotted(name, key), (
                    "was not in the sample that the schema came from. List what to read in fields=, and give "
                    "this one, if you want it, a Field with a dtype and a default."
                )
    elif expected in ("int64", "uint64") and not _fits(value, expected):
        fitting = Field(name, dtype="uint64" if _fits(value, "uint64") else "float64")
        return str(name), f"has {value!r:.40}, which is no {expected}. {fitting} would fit."
    elif expected == "float64" and isinstance(value, int) and abs(value) > 2**53:
        advice = "Write all its numbers whole, or none."
        return str(name), f"has {value!r:.40}, which float64 would change. {advice}"
    elif isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        return str(name), "has an escape for half a character. Write the text again."
    return None


def _with_distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"has the key {key!r:.60} twice. Keep one.")
    return members


def _fits(value: Any, integer_type: str) -> bool:
    return isinstance(value, int) and np.iinfo(integer_type).min <= value <= np.iinfo(integer_type).max


def _dotted(name: str | None, key: str) -> str:
    return key if name is None else f"{name}.{key}"


def _type_of(values: list[Any], name: str | None, fields: dict[str, Field], lists: int = 0) -> Any:
    """None if no field needs it."""
    kinds = Counter(_KINDS[type(value)] for value in values if value is not None)
    kind = kinds.most_common(1)[0][0] if kinds else None
    values = [value for value in values if _KINDS.get(type(value)) == kind]
    if kind == _KINDS[list]:
        items = _type_of([item for value in values for item in value], name, fields, lists + 1)
        return items and [items]
    if kind == _KINDS[dict]:
        members: dict[str, list[Any]] = {}
        for value in values:
            for key, member in value.items():
                members.setdefault(key.encode(errors="replace").decode(), []).append(member)
        types = {key: _type_of(each, _dotted(name, key), fields, lists) for key, each in members.items()}
        return {key: each for key, each in types.items() if each is not None} or (None if fields else {})
    field = fields.get(str(name)) or (Field() if not fields or f"{name}{STEP_LENGTHS}" in fields else None)
    if field is None or kind is None:
        return field and _declared(field, len(field.shape or ()) - lists)
    if kind != _KINDS[int]:
        return "bool" if kind == _KINDS[bool] else "large_string"
    if any(isinstance(value, float) for value in values) or _declared(field, 0) == "float64":
        return "float64"
    return "uint64" if max(values) >= 2**63 or _declared(field, 0) == "uint64" else "int64"


def _declared(field: Field, lists: int) -> Any:
    """For a value that the sample doesn't show."""
    if lists > 0:
        return [_declared(field, lists - 1)]
    if not isinstance(field.dtype, np.dtype):
        return "large_string"
    if str(field.dtype) in ("bool", "uint64"):
        return str(field.dtype)
    return "int64" if "int" in str(field.dtype) else "float64"


def _names(kind: Any, name: str | None) -> list[str]:
    if isinstance(kind, dict):
        return [each for key, member in kind.items() for each in _names(member, _dotted(name, key))]
    return _names(kind[0], name) if isinstance(kind, list) else [str(name)]
