"""`Buckets`, `TokenBudget` and `Packed`: ways to form batches by the lengths of a field."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from workers.common.arguments import check_choice, explains_misspelling, whole_number
from workers.common.errors import ConfigError
from workers.schema import padding

Method: TypeAlias = Literal["best_fit", "concat"]

_WINDOW_RECORDS = 16_384


@dataclass(frozen=True, init=False)
class Buckets:
    """Each step has rows of similar length, padded to one width on all ranks: its `Batch.bucket_key`.

    field: whose length counts, along its first axis that varies.
    boundaries: the only widths to pad to. By default a step is padded to its longest row.
    window_steps: how many steps' records are sorted together. More wastes less, and mixes less at random.
    """

    field: str
    boundaries: tuple[int, ...] | None
    window_steps: int

    @explains_misspelling
    def __init__(
        self, field: str, boundaries: Sequence[int] | None = None, *, window_steps: int = 100
    ) -> None:
        vars(self).update(
            field=_name("field", field),
            boundaries=None if boundaries is None else padding.lengths("boundaries", boundaries),
            window_steps=whole_number("window_steps", window_steps, least=1),
        )


@dataclass(frozen=True, init=False)
class TokenBudget:
    """Batches of up to `batch_size` rows, whose rows times padded length never exceed `budget`.

    field: whose length counts, along its first axis that varies.
    window: how many records of the order are sorted together and cut into batches.
    """

    field: str
    budget: int
    window: int

    @explains_misspelling
    def __init__(self, field: str, budget: int, *, window: int = _WINDOW_RECORDS) -> None:
        vars(self).update(
            field=_name("field", field),
            budget=_length("budget", budget, most=2**62),
            window=whole_number("window", window, least=1),
        )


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


Batching: TypeAlias = Buckets | TokenBudget | Packed


def batching_text(batching: Batching | None, batch_size: int) -> str | None:
    """All that a plan depends on. Saved states hold this text, so it never changes."""
    match batching:
        case Buckets(field, boundaries, window):
            return f"Buckets({field!r}, {boundaries and list(boundaries)}, window_steps={window})"
        case TokenBudget(field, budget, window):
            return f"TokenBudget({field!r}, {budget}, window={window}) with batch_size={batch_size}"
        case Packed(field, length, method, _, window):
            return f"Packed({field!r}, {length}, method={method!r}, window={window})"
    return None


def _name(option: str, given: object) -> str:
    if not isinstance(given, str):
        raise ConfigError(f"{option} has {given!r:.60}. Give the name of one of the dataset's fields.")
    return given


def _length(option: str, given: object, most: int) -> int:
    if (length := whole_number(option, given, least=1)) > most:
        raise ConfigError(f"{option} is {length:,}. Give at most {most:,}.")
    return length
