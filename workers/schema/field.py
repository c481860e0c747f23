"""`Field`, which says how to read one value of a record."""

import math
import numbers
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from workers.common.arguments import check_choice, explains_misspelling, is_integer
from workers.common.dtypes import is_number_type, parse_dtype
from workers.common.errors import ConfigError
from workers.schema import padding
from workers.schema.units import UnitName

ItemType: TypeAlias = np.dtype[Any] | type[bytes] | type[str] | type[object]
Shape: TypeAlias = tuple[int | None, ...]

# NumPy 1 allows 32 axes, and a batch adds one.
MAX_RANK = 31
_MOST_VALUES = 2**32


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Field:
    """How to read one value of each record.

    source: its name in the records. By default, the name that the field is given. A list of names stacks
        their values along a new first axis.
    dtype: numbers are cast to it, and a cast that would change an integer raises. Bytes are
        reinterpreted as it, little-endian unless it says otherwise; `str` decodes them as UTF-8. `object`
        gives the whole value as Python has it, such as a list of dicts.
    shape: of one record's value. `()` is a scalar, and None is an axis that varies, which each batch
        pads to its longest. With such an axis, an absent value reads as empty.
    default: stands in for a missing value; `Batch.valid` says where it did.
    pad: the number that fills the varying axes, by default 0.
    pad_side: "right" or "left".
    pad_to: in place of the longest, a fixed length; or a list, whose shortest that fits a batch is taken.
    pad_multiple: pads to the longest, rounded up to a multiple of this.
    max_length: a row that is longer than this, or than `pad_to`, is an error.
    truncate: cuts such a row instead. True or "right" keeps its start, and "left" its end.
    unit: what a time, date or duration is counted in: "D", "s", "ms", "us" or "ns". By default, its column's.
    base: reads text as a whole number in this base, such as 16, for a numeric dtype. Empty text is missing.
    ragged: a batch has it unpadded, as a `Ragged` of values and offsets. Only its first axis may vary.

    The three lengths apply to every varying axis, or to some if given as a dict, such as `{0: 100}`.

    `dtype` and `shape` are inferred from a sample of the records when left out.
    """

    source: Any  # a name, or a tuple of them until a `Stack` takes that apart
    dtype: ItemType | None
    shape: Shape | None
    default: Any
    pad: float | None
    # With defaults, for the Fields that earlier releases pickled.
    pad_side: padding.Side = "right"
    pad_to: Any = None
    pad_multiple: Any = None
    max_length: Any = None
    truncate: bool | padding.Side = False
    unit: UnitName | None = None
    ragged: bool = False
    base: int | None = None

    @explains_misspelling
    def __init__(
        self,
        source: str | Sequence[str] | None = None,
        *,
        dtype: DTypeLike | None = None,
        shape: Sequence[int | None] | int | None = None,
        default: Any = None,
        pad: float | None = None,
        pad_side: padding.Side = "right",
        pad_to: padding.Sizes | Mapping[int, padding.Sizes] | None = None,
        pad_multiple: padding.PerAxis | None = None,
        max_length: padding.PerAxis | None = None,
        truncate: bool | padding.Side = False,
        unit: UnitName | None = None,
        ragged: bool = False,
        base: int | None = None,
    ) -> None:
        if base is not None and not (
            is_integer(base) and 2 <= base <= 36 and isinstance(_item_type(dtype), np.dtype)
        ):
            raise ConfigError(f"base is {base!r}. Give a number from 2 to 36, and a dtype such as 'int64'.")
        if unit is not None:
            check_choice("unit", unit, UnitName)
        if not isinstance(pad, numbers.Real | None):
            raise ConfigError(f"A Field's pad is {pad!r}. Give the number to pad with.")
        vars(self).update(
            source=_source(source),
            dtype=_item_type(dtype),
            shape=_shape(shape),
            default=default if _item_type(dtype) is object else _frozen(default),
            pad=pad,
            pad_side=padding.side("pad_side", pad_side),
            pad_to=padding.per_axis("pad_to", pad_to, may_be_several=True),
            pad_multiple=padding.per_axis("pad_multiple", pad_multiple),
            max_length=padding.per_axis("max_length", max_length),
            truncate=truncate if isinstance(truncate, bool) else padding.side("truncate", truncate),
            unit=unit,
            ragged=bool(ragged),
            base=base and int(base),
        )
        if ragged and (pad, pad_side, self.pad_to, self.pad_multiple) != (None, "right", None, None):
            raise ConfigError(
                "ragged fields aren't padded. Leave out pad, pad_side, pad_to and pad_multiple."
            )
        if truncate and self.pad_to is None and self.max_length is None:
            raise ConfigError("truncate needs a length to cut to. Give max_length or pad_to as well.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Field) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        padded = self.pad_side, repr(length_options(self)), self.truncate, self.ragged
        # The dtype goes by name, because to NumPy float64 equals None.
        default = repr(self.default) if isinstance(self.default, list | dict | set) else self.default
        return self.source, str(self.dtype), self.shape, default, self.pad, padded, self.unit, self.base

    def __repr__(self) -> str:
        arguments = []
        for attribute in fields(self):
            value = getattr(self, attribute.name)
            if value is not None and (attribute.default is MISSING or value != attribute.default):
                text = type_name(value, quoted=True) if attribute.name == "dtype" else repr(value)
                arguments.append(text if attribute.name == "source" else f"{attribute.name}={text}")
        return f"Field({', '.join(arguments)})"


def length_options(field: Field) -> dict[str, Any]:
    """Those that it was given."""
    options = {"pad_to": field.pad_to, "pad_multiple": field.pad_multiple, "max_length": field.max_length}
    return {name: value for name, value in options.items() if value is not None}


def is_padded(field: Field) -> bool:
    return field.pad is not None or field.ragged or bool(length_options(field))


def with_padded_axes(shape: Shape, field: Field) -> Shape:
    """An inferred shape in which the axes that the field gives lengths for vary, as a sample may not show."""
    options = length_options(field).values()
    axes = {axis for given in options if isinstance(given, dict) for axis in given}
    if field.ragged or (options and not axes and None not in shape):
        axes.add(0)
    return tuple(None if axis in axes else size for axis, size in enumerate(shape or [1] * bool(axes)))


def type_name(item_type: ItemType, quoted: bool = False) -> str:
    if isinstance(item_type, np.dtype):
        return repr(str(item_type)) if quoted else str(item_type)
    return item_type.__name__


def number_type(dtype: DTypeLike) -> np.dtype[Any]:
    """In this machine's byte order."""
    with suppress(TypeError, ValueError, SyntaxError):
        if is_number_type(parsed := parse_dtype(dtype)):
            return parsed.newbyteorder("=")
    raise ConfigError(f"dtype is {dtype!r}. Give a type of number, such as 'int32', 'float32' or 'bfloat16'.")


def _source(given: object) -> str | tuple[str, ...] | None:
    if given is None or isinstance(given, str):
        return given
    is_list = isinstance(given, list | tuple) and all(isinstance(name, str) for name in given)
    if isinstance(given, list | tuple) and is_list and 0 < len(given) == len(set(given)):
        return tuple(given)
    raise ConfigError(
        f"A Field's source is {given!r:.200}. Give the name that it has in the records, or a list of "
        "different names to stack."
    )


def _item_type(dtype: DTypeLike | None) -> ItemType | None:
    if dtype is None:
        return None
    with suppress(TypeError, ValueError, SyntaxError):
        parsed = parse_dtype(dtype)
        if parsed.kind in "SU" and parsed.itemsize == 0:
            return bytes if parsed.kind == "S" else str
        if parsed.kind == "O":
            return object
        if is_number_type(parsed):
            return parsed
    raise ConfigError(
        f"A Field's dtype is {dtype!r}. Give a type of number, such as 'uint8', 'int32', 'float32' or "
        "'bfloat16'; or bytes, str or object."
    )


def _shape(shape: object) -> Shape | None:
    if shape is None:
        return None
    axes = (shape,) if is_integer(shape) else shape
    if (
        isinstance(axes, tuple | list)
        and len(axes) <= MAX_RANK
        and all(size is None or (is_integer(size) and size >= 0) for size in axes)
        and math.prod(int(size or 1) for size in axes) <= _MOST_VALUES
    ):
        return tuple(None if size is None else int(size) for size in axes)
    raise ConfigError(
        f"A Field's shape is {shape!r}. Give a tuple of sizes, with None for an axis that varies, "
        "such as (32, 32, 3) or (None,), of at most 2**32 values."
    )


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
