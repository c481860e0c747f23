"""The one type in which a column is read, where files or fields differ about it."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

import numpy as np

from workers.common.dtypes import wide_type
from workers.common.errors import ConfigError
from workers.schema.field import Field, ItemType
from workers.schema.take import Part


class _Sourced(Protocol):
    @property
    def source(self) -> str | None: ...


Sourced = TypeVar("Sourced", bound=_Sourced)


def by_source(fields: Iterable[Sourced]) -> dict[str, list[Sourced]]:
    grouped: dict[str, list[Sourced]] = {}
    for field in fields:
        grouped.setdefault(str(field.source), []).append(field)
    return grouped


def check_read_alike(fields: Iterable[Field]) -> None:
    """A source is read once, for all its fields."""
    for source, each in by_source(fields).items():
        if len({(field.dtype is object, field.unit) for field in each}) > 1:
            raise ConfigError(
                f"fields reads {source!r} in two units, or both as an object and not. Keep one of the ways."
            )


def asked_as(dtypes: Sequence[ItemType | None]) -> str:
    """The widest type of the kind that they all are: "object", "int64", "uint64" or "float64". Or ""."""

    def widest(dtype: ItemType | None) -> str:
        if not isinstance(dtype, np.dtype):
            return "object" if dtype is object else ""
        if dtype.name == "uint64":
            return "uint64"
        return "int64" if wide_type(dtype).kind in "biu" else "float64"

    kinds = set(map(widest, dtypes))
    return kinds.pop() if len(kinds) == 1 else ""


def common_type(parts: Sequence[Part], field: Field) -> ItemType:
    """The type to read them all as. Where none has values, it is the one that suits the field."""
    given = field.dtype.newbyteorder("=") if isinstance(field.dtype, np.dtype) else field.dtype
    typed = [(part.item_type, part) for part in parts if part.item_type is not None]
    filled = [kind for kind, part in typed if len(part.values.data) and not part.is_all_null]
    types = filled + [kind for kind, part in typed if not part.is_all_null]
    if not types:
        return _for_no_values([kind for kind, _ in typed], given)
    if not isinstance(types[0], np.dtype):
        if any(each is object for each in types):
            return object
        return bytes if any(each is bytes for each in types) else str
    numbers = [each for each in types if isinstance(each, np.dtype)]
    # A column of nulls can make the type wider, but not of another kind.
    numbers += [kind for kind, _ in typed if isinstance(kind, np.dtype) and kind.kind == numbers[0].kind]
    common = np.result_type(*numbers).newbyteorder("=")
    would_round = common.kind == "f" and any(each.kind in "iu" and each.itemsize == 8 for each in numbers)
    asked = asked_as([given])
    return np.dtype(asked) if would_round and asked in ("int64", "uint64") else common


def _for_no_values(guesses: list[ItemType], given: ItemType | None) -> ItemType:
    guess = guesses[0] if guesses else None
    if given is None:
        return str if guess is None else guess
    if not isinstance(given, np.dtype):
        return bytes if guess is bytes and given is not object else given
    # Bytes can be read as numbers of any type, and text as uint8.
    return guess if guess is bytes or (guess is str and given == np.uint8) else given
