"""Reads one JSON object in Python. What a name gives for it is defined here, by that object alone.

A type is Arrow's name for a value's, "object" for any value, a list of the items' type, or a dict of the
members'.
"""

import json
import re
from collections import Counter
from typing import Any

from workers.common.limits import Limits
from workers.decoders.nested_names import Path, ambiguity, first_keys
from workers.schema.field import Field

KINDS = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}
INTEGERS = {"int64": range(-(2**63), 2**63), "uint64": range(2**64)}
OBJECT = "object"

# From here on, float64 lacks some whole numbers.
EXACT_BELOW = 2**53

_KIND_OF_TYPE = {"bool": KINDS[bool], "large_string": KINDS[str]}


class MisfitError(Exception):
    """Its arguments are a dotted name and the problem with its value."""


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
        kind = KINDS.get(type(value), "null")
        raise ValueError(f"is {kind}, not a JSON object. Put it in one, under a key.")
    if text.count(b"{") + text.count(b"[") <= limits.nesting + 1:
        return value
    level = list(value.values())
    for _ in range(limits.nesting + 1):
        nested = [each for each in level if isinstance(each, list | dict)]
        level = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise too_deep
    return value


def value_at(record: dict[str, Any], name: str) -> Any:
    """With a list for each list of objects on the way. None if it is absent."""
    try:
        return _value_at(record, name, ())[0]
    except _AmbiguityError as error:
        raise MisfitError(name, ambiguity(error.args)) from None


class _AmbiguityError(Exception):
    pass


def _value_at(holder: Any, name: str | None, path: Path) -> tuple[Any, Path | None]:
    """Also the path that led to a value, if one did."""
    if name is None:
        return holder, None if holder is None else path
    if isinstance(holder, list):
        items = [_value_at(item, name, path) for item in holder]
        if holder and not any(item is None or isinstance(item, dict | list) for item in holder):
            return None, None
        return [value for value, _ in items], next((found for _, found in items if found), None)
    if not isinstance(holder, dict):
        return None, None
    ways = [_value_at(holder[key], rest, (*path, key)) for key, rest in first_keys(name) if key in holder]
    filled = [way for way in ways if way[1]]
    if len(filled) > 1:
        raise _AmbiguityError(*(found for _, found in filled))
    return filled[0] if filled else (next((value for value, _ in ways if value is not None), None), None)


def is_hollow(value: Any) -> bool:
    """Whether it has nothing but nulls and lists."""
    return value is None or (isinstance(value, list) and all(map(is_hollow, value)))


def as_type(value: Any, expected: Any, name: str) -> Any:
    """Exactly, or it raises a MisfitError. `expected` has no dict in it."""
    if value is None or expected == OBJECT:
        return value
    if KINDS[type(value)] != _kind_of(expected):
        if "." in name and is_hollow(value):  # a list on the way, in which no object has the key
            return None
        raise _other_kind(value, expected, name)
    if isinstance(value, list):
        return [as_type(item, expected[0], name) for item in value]
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise MisfitError(name, "has an escape for half a character. Write the text again.")
    if expected in INTEGERS:
        if is_whole(value) and int(value) in INTEGERS[expected]:
            return int(value)
        raise _other_number(value, f"is no {expected}", name)
    if expected == "float64":
        if not is_float(value):
            raise _other_number(value, "float64 would change", name)
        return float(value)
    return value


def is_whole(number: float) -> bool:
    """A large float isn't, since parsing may have rounded it."""
    return isinstance(number, int) or (number.is_integer() and abs(number) < EXACT_BELOW)


def is_float(number: float) -> bool:
    return isinstance(number, float) or (abs(number) < 2**1023 and float(number) == number)


def check_keys(value: Any, expected: Any, name: str | None = None) -> None:
    """Raises a MisfitError if it has anything that the names in `expected` would leave out."""
    if value is None or isinstance(expected, str):
        return
    if type(value) is not type(expected):
        raise _other_kind(value, expected, str(name))
    if isinstance(value, list):
        for item in value if not isinstance(expected[0], str) else ():
            check_keys(item, expected[0], name)
        return
    for key, member in value.items():
        if key not in expected:
            raise MisfitError(
                dotted(name, key),
                "was not in the sample that the schema came from. List what to read in fields=, and give "
                "this one, if you want it, a Field with a dtype and a default.",
            )
        check_keys(member, expected[key], dotted(name, key))


def dotted(name: str | None, key: str) -> str:
    return key if name is None else f"{name}.{key}"


def _kind_of(expected: Any) -> str:
    return _KIND_OF_TYPE.get(expected, KINDS[int]) if isinstance(expected, str) else KINDS[type(expected)]


def _other_kind(value: Any, expected: Any, name: str) -> MisfitError:
    problem = f"holds {KINDS[type(value)]}, but the schema has {_kind_of(expected)}"
    return MisfitError(name, f"{problem}. {Field(name, dtype=object)} takes any value.")


def _other_number(number: float, cause: str, name: str) -> MisfitError:
    fitting = next(
        (kind for kind, span in INTEGERS.items() if isinstance(number, int) and number in span), None
    )
    advice = f"{Field(name, dtype=object)} keeps every number as it is written."
    if fitting:
        advice = f"{Field(name, dtype=fitting)} would fit, if no other value has a fraction. {advice}"
    elif isinstance(number, float):
        advice = f"{Field(name, dtype='float64')} would fit, if no integer is beyond 2**53. {advice}"
    return MisfitError(name, f"has {number!r:.40}, which {cause}. {advice}")


def _with_distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"has the key {key!r:.60} twice. Keep one.")
    return members
