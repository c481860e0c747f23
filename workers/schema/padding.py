"""How long a field's varying axes may be, and to what they are padded."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from workers.common.arguments import check_choice, is_integer
from workers.common.errors import ConfigError

Side: TypeAlias = Literal["right", "left"]
PerAxis: TypeAlias = int | Mapping[int, int]
Sizes: TypeAlias = int | Sequence[int]

_LONGEST = 2**32


class AxisRule(NamedTuple):
    """For one varying axis. `sizes`, if it has any, are the only ones that a batch may have."""

    axis: int
    sizes: tuple[int, ...] = ()
    multiple: int = 1
    max_length: int | None = None

    @property
    def limit(self) -> int | None:
        return min(filter(None, (self.max_length, *self.sizes[-1:])), default=None)

    @property
    def is_loose(self) -> bool:
        """Whether it pads just to the longest."""
        return not self.sizes and self.multiple == 1

    def width(self, longest: int) -> int:
        if self.sizes:
            return self.sizes[bisect.bisect_left(self.sizes, longest)]
        return longest + -longest % self.multiple

    def widths(self, lengths: Any) -> Any:
        """The `width` for each of an array."""
        if self.sizes:
            return np.array(self.sizes)[np.searchsorted(self.sizes, lengths)]
        return lengths if self.multiple == 1 else lengths + -lengths.astype(np.int64) % self.multiple


def side(name: str, given: object) -> Side:
    check_choice(name, given, Side)
    return "right" if given == "right" else "left"


def lengths(name: str, given: object) -> tuple[int, ...]:
    """One or several, in ascending order."""
    listed: Any = given.tolist() if isinstance(given, np.ndarray) else given
    listed = listed if isinstance(listed, list | tuple | range) else [listed]
    if not listed or not all(is_integer(each) and 0 < each <= _LONGEST for each in listed):
        raise ConfigError(f"{name} is {given!r}. Give a whole number above 0, or a list of them.")
    return tuple(sorted(set(map(int, listed))))


def per_axis(name: str, given: object, may_be_several: bool = False) -> Any:
    """An option as a `Field` keeps it: for all the varying axes, or in a dict by axis."""

    def checked(value: object) -> Any:
        if not may_be_several and not (is_integer(value) and 0 < value <= _LONGEST):
            raise ConfigError(f"{name} is {given!r}. Give a whole number above 0, or a dict of them by axis.")
        found = lengths(name, value)
        return found if len(found) > 1 else found[0]

    if not isinstance(given, Mapping):
        return None if given is None else checked(given)
    if not all(is_integer(axis) and axis >= 0 for axis in given):
        raise ConfigError(f"{name} is {given!r}. Its keys must be axes of one record's value, from 0.")
    return {int(axis): checked(given[axis]) for axis in sorted(given)} or None


def axis_rules(shape: Sequence[int | None], options: Mapping[str, Any]) -> tuple[AxisRule, ...]:
    """One for each varying axis, from a `Field`'s pad_to, pad_multiple and max_length."""
    axes = [axis for axis, size in enumerate(shape) if size is None]
    for name, given in options.items():
        if not axes or (isinstance(given, dict) and not given.keys() <= set(axes)):
            raise ConfigError(
                f"{name} is {given!r}, but shape {tuple(shape)} has no such axis that varies. Give shape a "
                "None for each axis to pad."
            )
    rules = []
    for axis in axes:
        own = {name: each.get(axis) if isinstance(each, dict) else each for name, each in options.items()}
        sizes, multiple = own.get("pad_to") or (), own.get("pad_multiple") or 1
        if sizes and multiple > 1:
            raise ConfigError(f"pad_to and pad_multiple both apply to axis {axis}. Give one of them.")
        sizes = sizes if isinstance(sizes, tuple) else (sizes,)
        rules.append(AxisRule(axis, sizes, multiple, own.get("max_length")))
    return tuple(rules)
