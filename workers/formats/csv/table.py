"""What the index of a CSV file knows of its columns."""

import json
from dataclasses import astuple, dataclass, field
from typing import Literal, Self, TypeAlias

import numpy as np

from workers.columns.buffers import Memory
from workers.native import kernels

_Cell = kernels.CellKind
_POINTS, _COMMAS = _Cell.POINT_FLOAT | _Cell.POINT_GROUP, _Cell.COMMA_FLOAT | _Cell.COMMA_GROUP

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
    doubts: tuple[str, ...] = field(compare=False)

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


def column_kinds(separator: str, columns: list[kernels.CsvColumn]) -> tuple[str, tuple[Kind, ...]]:
    """The table's decimal mark, and the type that holds each column's cells unchanged.

    Spreadsheets separate with semicolons where a comma marks the fraction. There, 1.234 may be a thousand.
    """
    seen = [column.kinds for column in columns]
    has_commas = any(each & _Cell.COMMA_FLOAT and kind_of(each, _COMMAS) == "float64" for each in seen)
    if separator == ";" and has_commas:
        return ",", tuple(kind_of(each, _COMMAS) for each in seen)
    is_doubtful = separator == ";" or (separator != "," and any(each & _Cell.COMMA_FLOAT for each in seen))
    marks = (0 if is_doubtful and not each & _Cell.POINT_FLOAT else _POINTS for each in seen)
    return ".", tuple(map(kind_of, seen, marks))


def kind_of(seen: int, marks: int = _POINTS | _COMMAS) -> Kind:
    """Given the sum of some cells' kinds, and the kinds with a mark that count as numbers."""
    if not (values := seen & ~_Cell.NULL):
        return "text" if seen else "empty"
    if values == _Cell.BOOLEAN:
        return "bool"
    if not values & ~(_Cell.INTEGER | _Cell.LONG_INTEGER):
        return "int64"
    return "text" if values & ~(_Cell.INTEGER | _Cell.FLOAT | marks) else "float64"


def doubt_of(column: kernels.CsvColumn, kind: Kind) -> str:
    """For a column of text that may be meant as numbers, the cell that keeps it from that."""
    is_doubtful = (
        kind == "text" and column.odd_line and column.numbers > column.texts and not column.kinds & _Cell.ID
    )
    return f"{column.odd_cell.decode(errors='replace')!r} on line {column.odd_line}" if is_doubtful else ""


def common_kind(kinds: set[Kind]) -> Kind:
    kinds = kinds - {"empty"} or {"empty"}
    return min(kinds) if len(kinds) == 1 else "float64" if kinds == {"int64", "float64"} else "text"
