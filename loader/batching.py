"""`Buckets`, `TokenBudget`, `Packed` and `GroupBy`: ways to form batches by a field's lengths or values."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from workers.common.arguments import check_choice, explains_misspelling, whole_number
from workers.common.errors import ConfigError
from workers.orders.packing import Method
from workers.schema import padding

_WINDOW_RECORDS = 16_384
_MOST_AMOUNT = 2**50


@dataclass(frozen=True, init=False)
class Buckets:
    """Each step has rows of similar length, padded to one width on all ranks: its `Batch.bucket_key`.

    field: whose length counts, along its first axis that varies.
    boundaries: the only widths to pad to. By default a step is padded to its longest row.
    window_steps: how many steps' records are sorted together. More wastes less, and mixes less at random.
    length: a field that states each record's length, in any unit, so that `field` needn't be read for it.
    """

    field: str
    boundaries: tuple[float, ...] | None
    window_steps: int
    length: str | None = None

    @explains_misspelling
    def __init__(
        self,
        field: str,
        boundaries: Sequence[float] | None = None,
        *,
        window_steps: int = 100,
        length: str | None = None,
    ) -> None:
        checked = padding.lengths if length is None else _amounts
        vars(self).update(
            field=_name("field", field),
            boundaries=None if boundaries is None else checked("boundaries", boundaries),
            window_steps=whole_number("window_steps", window_steps, least=1),
            length=None if length is None else _name("length", length),
        )


@dataclass(frozen=True, init=False)
class TokenBudget:
    """Batches of up to `batch_size` rows, whose rows times padded length never exceed `budget`.

    field: whose length counts, along its first axis that varies. With several, they share the budget.
    window: how many records of the order are sorted together and cut into batches.
    length: a field that states each record's length, in the unit of `budget`; one for each `field`.
    """

    field: str | tuple[str, ...]
    budget: float
    window: int
    length: str | tuple[str, ...] | None = None

    @explains_misspelling
    def __init__(
        self,
        field: str | list[str] | tuple[str, ...],
        budget: float,
        *,
        window: int = _WINDOW_RECORDS,
        length: str | list[str] | tuple[str, ...] | None = None,
    ) -> None:
        vars(self).update(
            field=_names("field", field),
            budget=_length("budget", budget, most=2**62) if length is None else _amount("budget", budget),
            window=whole_number("window", window, least=1),
            length=None if length is None else _names("length", length),
        )
        if self.length and len(as_names(self.length)) != len(as_names(self.field)):
            raise ConfigError(f"length is {length!r}. Give a name for each of {field!r}.")


@dataclass(frozen=True, init=False)
class Packed:
    """Batches of `batch_size` rows of `length` items, each holding several records as its segments.

    method: "best_fit" keeps each record whole. "concat" lays them end to end, and cuts wherever a row ends.
    companions: the fields to pack alongside, which must be as long as `field` in each record. By default, all
        the numbers whose first axis varies. Any other field comes as (rows, segments, ...).
    window: how many records of the order best fit chooses among.
    """

    field: str
    length: int
    method: Method
    companions: tuple[str, ...] | None
    window: int

    @explains_misspelling
    def __init__(
        self,
        field: str,
        length: int,
        *,
        method: Method = "best_fit",
        companions: Sequence[str] | str | None = None,
        window: int = _WINDOW_RECORDS,
    ) -> None:
        check_choice("method", method, Method)
        names = companions if isinstance(companions, list | tuple | None) else [companions]
        vars(self).update(
            field=_name("field", field),
            length=_length("length", length, most=2**31 - 1),
            method=method,
            companions=None if names is None else tuple(_name("companions", name) for name in names),
            window=whole_number("window", window, least=1),
        )


@dataclass(frozen=True, init=False)
class GroupBy:
    """All the rows of a step, on every rank, have one value of `field`, such as an aspect bucket's number."""

    field: str

    @explains_misspelling
    def __init__(self, field: str) -> None:
        vars(self).update(field=_name("field", field))


Batching: TypeAlias = Buckets | TokenBudget | Packed | GroupBy
BATCHINGS = {each.__name__: each for each in (Buckets, TokenBudget, Packed, GroupBy)}


def batching_text(batching: Batching | None, batch_size: int) -> str | None:
    """All that a plan depends on. Saved states hold this text, so it never changes."""
    stated = f", length={length!r}" if (length := getattr(batching, "length", None)) else ""
    match batching:
        case Buckets(field, boundaries, window):
            return f"Buckets({field!r}, {boundaries and list(boundaries)}, window_steps={window}{stated})"
        case TokenBudget(fields, budget, window):
            return f"TokenBudget({fields!r}, {budget}, window={window}{stated}) with batch_size={batch_size}"
        case Packed(field, length, method, _, window):
            return f"Packed({field!r}, {length}, method={method!r}, window={window})"
        case GroupBy(field):
            return f"GroupBy({field!r})"
    return None


def as_names(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


def _names(option: str, given: object) -> str | tuple[str, ...]:
    listed = given if isinstance(given, list | tuple) and given else [given]
    names = tuple(dict.fromkeys(_name(option, each) for each in listed))
    return names if len(names) > 1 else names[0]


def _amount(option: str, given: object) -> float:
    if isinstance(given, bool) or not isinstance(given, numbers.Real) or not 0 < float(given) <= _MOST_AMOUNT:
        raise ConfigError(f"{option} has {given!r:.60}. Give a number above 0, in the unit of length=.")
    return int(float(given)) if float(given).is_integer() else float(given)


def _amounts(option: str, given: Any) -> tuple[float, ...]:
    return tuple(sorted({_amount(option, each) for each in np.ravel(given).tolist() or [given]}))


def _name(option: str, given: object) -> str:
    if not isinstance(given, str):
        raise ConfigError(f"{option} has {given!r:.60}. Give the name of one of the dataset's fields.")
    return given


def _length(option: str, given: object, most: int) -> int:
    if (length := whole_number(option, given, least=1)) > most:
        raise ConfigError(f"{option} is {length:,}. Give at most {most:,}.")
    return length
