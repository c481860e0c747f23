"""What the index of a CSV file knows of its columns."""

import json
from dataclasses import astuple, dataclass
from typing import Literal, Self, TypeAlias

import numpy as np

from workers.columns.buffers import Memory
from workers.native import kernels

_Cell = kernels.CellKind

# What stands for a missing number. In a column of text, these are text.
NULLS = ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N"]

Kind: TypeAlias = Literal["empty", "bool", "int64", "float64", "text"]


@dataclass(frozen=True)
class Table:
    """`is_spaced`: a space follows each separator, and is no part of the value."""

    separator: str
    has_quotes: bool
    has_line_breaks: bool  # within values
    is_spaced: bool
    decimal_point: str
    encoding: str
    names: tuple[str, ...]
    kinds: tuple[Kind, ...]

    @property
    def native(self) -> kernels.CsvDialect:
        return kernels.CsvDialect(ord(self.separator), self.has_quotes)

    def before(self, blob: Memory) -> Memory:
        """The size of its JSON as int64, that JSON padded to a multiple of 8 bytes, and then the blob."""
        text = json.dumps(astuple(self)).encode()
        text += b" " * (-len(text) % 8)
        return np.concatenate([np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8), blob])

    @classmethod
    def split(cls, blob: Memory) -> tuple[Self, Memory]:
        """The reverse of `before`."""
        stop = 8 + int.from_bytes(blob[:8].tobytes(), "little")
        values = json.loads(blob[8:stop].tobytes())
        return cls(*(tuple(each) if isinstance(each, list) else each for each in values)), blob[stop:]  # type: ignore[arg-type]


def decimal_point_of(separator: str, seen: list[int]) -> str:
    """Spreadsheets separate with semicolons where a comma marks the fraction."""
    return (
        ","
        if separator == ";"
        and any(kind_of(each, ",") == "float64" for each in seen if each & _Cell.COMMA_FLOAT)
        else "."
    )


def kind_of(seen: int, decimal_point: str) -> Kind:
    """The type that holds all of a column's cells unchanged, given the sum of their kinds."""
    if not (values := seen & ~_Cell.NULL):
        return "text" if seen else "empty"
    if values == _Cell.BOOLEAN:
        return "bool"
    if not values & ~(_Cell.INTEGER | _Cell.LONG_INTEGER):
        return "int64"
    floats = _Cell.POINT_FLOAT if decimal_point == "." else _Cell.COMMA_FLOAT
    return "text" if values & ~(_Cell.INTEGER | _Cell.FLOAT | floats) else "float64"


def common_kind(kinds: set[Kind]) -> Kind:
    kinds = kinds - {"empty"} or {"empty"}
    return min(kinds) if len(kinds) == 1 else "float64" if kinds == {"int64", "float64"} else "text"
