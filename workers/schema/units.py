"""What a time's number counts, and how it is counted in another unit."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from workers.columns.column import Column, first_true
from workers.common.errors import RowError

UnitName: TypeAlias = Literal["D", "s", "ms", "us", "ns"]

_SECOND = 10**18
_ATTOSECONDS = {"W": 604_800 * _SECOND, "D": 86_400 * _SECOND, "h": 3600 * _SECOND, "m": 60 * _SECOND} | {
    name: 1000**power for power, name in enumerate(("as", "fs", "ps", "ns", "us", "ms", "s"))
}


class Unit(NamedTuple):
    """`kind` is "dates", "times of day" or "durations", or empty for any. `name` is NumPy's, as in "10ms"."""

    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind or 'times'} in {self.name!r}"

    @property
    def size(self) -> int:
        """In attoseconds. It is 0 for months and years, which have no one size."""
        name, count = np.datetime_data(f"m8[{self.name}]")
        return _ATTOSECONDS.get(name, 0) * count


def common_unit(units: Iterable[Unit], given: str | None) -> Unit | None:
    """The finest, unless one is given."""
    finest = min(units, key=lambda unit: unit.size, default=None)
    return finest if given is None else Unit(finest.kind if finest else "", given)


def recounted(name: str, column: Column, found: Unit | None, wanted: Unit | None, is_given: bool) -> Column:
    """Exactly, or it raises a RowError. Plain numbers are taken to be in a unit only if the user gave it."""
    if found == wanted or not len(column.values) or (found is None and is_given):
        return column
    if found is None or wanted is None:
        problem = f"holds {found or 'plain numbers'}, but other files have {wanted or 'plain numbers'}"
        example = f"Field({name!r}, unit={(found or wanted or Unit('', '')).name!r})"
        raise RowError(column.row_of(0), f"{problem}. Say what the numbers count, as in {example}.", name)
    if found.name == wanted.name and not wanted.kind:
        return column
    if wanted.kind not in ("", found.kind) or not (found.size and wanted.size):
        problem = f"holds {found}, which can't be read as {wanted}"
        raise RowError(column.row_of(0), f"{problem}. Write the files with one type for it.", name)
    common, most = np.gcd(found.size, wanted.size, dtype=object), np.iinfo(np.int64).max
    times, per = found.size // common, wanted.size // common
    values = column.values.astype(np.int64)
    whole, rest = np.divmod(values, per) if per <= most else (0 * values, values)
    if (place := first_true((rest != 0) | (whole > most // times) | (whole < -(most // times)))) is not None:
        cause = "is no whole number of" if rest[place] else "is beyond int64 in"
        remedy = (
            f"Field({name!r}, unit={found.name!r}) would fit it, and dtype=object keeps each file's unit."
            if found.name in get_args(UnitName)
            else "Write the files with one type for it."
        )
        problem = f"has {values[place]} in {found.name!r}, which {cause} {wanted.name!r}, the field's unit"
        raise RowError(column.row_of(place), f"{problem}. {remedy}", name)
    return replace(column, values=whole * min(times, most))
