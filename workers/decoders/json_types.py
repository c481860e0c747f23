"""Works out the types in a sample of JSON objects. json_values.py says how a type is written."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from workers.common.limits import Limits
from workers.decoders.json_values import (
    INTEGERS,
    KINDS,
    OBJECT,
    MisfitError,
    dotted,
    is_float,
    is_hollow,
    is_whole,
    value_at,
)
from workers.schema.common_types import asked_as, by_source
from workers.schema.conform import STEP_LENGTHS
from workers.schema.field import Field, is_padded
from workers.schema.schema import JsonTypes

_ANY = Field()


def types_of(objects: list[dict[str, Any]], fields: list[Field], limits: Limits) -> JsonTypes:
    """Of the values that `fields` name; or with no fields, of all."""
    members = _type_of([*objects, {}], _ANY, "")
    if not fields:
        leaves = list(_leaves(members, None))
        shared = {name for name, count in Counter(name for name, _ in leaves).items() if count > 1}
        columns = {name: _column(objects, name, [_ANY]) if name in shared else kind for name, kind in leaves}
        return JsonTypes(columns, members, tuple(columns), limits)
    seen, sources = dict.fromkeys(_names(objects, None)), by_source(fields)
    seen |= {name: None for name in sources if "[" in name and not is_hollow(_values(objects, name))}
    for name in [name for name in sources if name.endswith(STEP_LENGTHS) and name not in seen]:
        del sources[name]
        sources.setdefault(name.removesuffix(STEP_LENGTHS), [Field(shape=(None,))])
    columns = {name: _column(objects, name, each) for name, each in sources.items()}
    return JsonTypes(columns, members, tuple(seen), limits)


def innermost(kind: Any) -> tuple[Any, int]:
    """The type within any lists, and how many those are."""
    lists = 0
    while isinstance(kind, list):
        kind, lists = kind[0], lists + 1
    return kind, lists


def in_lists(kind: Any, lists: int) -> Any:
    return [in_lists(kind, lists - 1)] if lists > 0 else kind


def _column(objects: list[dict[str, Any]], name: str, fields: list[Field]) -> Any:
    field, values = fields[0], _values(objects, name)
    if field.dtype is object:
        return OBJECT
    if "." in name and (field.shape == () or any(not isinstance(value, list | None) for value in values)):
        values = [value for value in values if not is_hollow(value)]  # as `as_type` reads them
    kind = _type_of(values, field, asked_as([each.dtype for each in fields]))
    leaf = innermost(kind)[0]
    return OBJECT if isinstance(leaf, dict) or leaf == OBJECT else kind


def _values(objects: list[dict[str, Any]], name: str) -> list[Any]:
    values = []
    for each in objects:
        with suppress(MisfitError):  # it raises when it is read in earnest
            values.append(value_at(each, name))
    return values


def _type_of(values: list[Any], field: Field, asked: str, lists: int = 0) -> Any:
    """Values of several kinds are objects, unless the field says otherwise. Then the commonest kind wins."""
    kinds = Counter(KINDS[type(value)] for value in values if value is not None)
    if not kinds:
        unseen = "bool" if str(field.dtype) == "bool" else asked or "large_string"
        return in_lists(unseen, len(field.shape or ()) - lists)
    is_free = field.dtype is None and not field.shape and not is_padded(field)
    if len(kinds) > 1 and is_free:
        return OBJECT
    kind = kinds.most_common(1)[0][0]
    values = [value for value in values if KINDS.get(type(value)) == kind]
    if kind == KINDS[list]:
        return [_type_of([item for value in values for item in value], field, asked, lists + 1)]
    if kind == KINDS[dict]:
        return {key: _type_of(each, _ANY, "") for key, each in _members(values).items()}
    if kind == KINDS[int]:
        return _number_type(values, asked, is_free)
    return "bool" if kind == KINDS[bool] else "large_string"


def _number_type(numbers: list[Any], asked: str, is_free: bool) -> str:
    whole = [int(number) for number in numbers if is_whole(number)]
    if asked == "float64" or (asked and 2 * len(whole) >= len(numbers)):
        return asked
    if any(isinstance(number, float) for number in numbers) and all(map(is_float, numbers)):
        return "float64"
    for name, span in INTEGERS.items() if len(whole) == len(numbers) else ():
        if min(whole) in span and max(whole) in span:
            return name
    return OBJECT if is_free else "int64" if len(whole) == len(numbers) else "float64"


def _members(objects: list[dict[str, Any]]) -> dict[str, list[Any]]:
    members: dict[str, list[Any]] = {}
    for each in objects:
        for key, member in each.items():
            members.setdefault(key.encode(errors="replace").decode(), []).append(member)
    return members


def _leaves(kind: Any, name: str | None, lists: int = 0) -> Iterator[tuple[str, Any]]:
    kind, more = innermost(kind)
    if isinstance(kind, dict):
        for key, member in kind.items():
            yield from _leaves(member, dotted(name, key), lists + more)
    else:
        yield str(name), OBJECT if kind == OBJECT else in_lists(kind, lists + more)


def _names(values: list[Any], name: str | None) -> Iterator[str]:
    """Of all that any of the values holds, at every depth."""
    for key, members in _members([value for value in values if isinstance(value, dict)]).items():
        yield dotted(name, key)
        yield from _names(members, dotted(name, key))
    if items := [item for value in values if isinstance(value, list) for item in value]:
        yield from _names([item for item in items if isinstance(item, dict | list)], name)
