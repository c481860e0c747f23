"""Works out a file's separator and header from its first rows."""

import re
from collections import Counter
from typing import NamedTuple

from workers.common.errors import DataError
from workers.formats.csv.options import CsvOptions
from workers.io import folders
from workers.io.compression import compression_of
from workers.io.content import Content
from workers.native import kernels

# Files that these separate have quotes if they need them. Others often have quotes as part of their text.
QUOTED_SEPARATORS = ",;"

_SEPARATORS = "\t,;|"
_ROWS, _LEAST_ROWS = 200, 20
_HEAD_BYTES = (256 << 10, 16 << 20)
_MOST_COLUMNS = 1 << 17
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x19]")
_LONE_HEADER = re.compile(rb'("?\w+"?[,\t;|])+"?\w+"?\r?\n')
_NAME = re.compile(r".*\.(csv|tsv)(\.(gz|zst|bz2|xz|lz4|zz))?", re.IGNORECASE | re.DOTALL)


class Row(NamedTuple):
    cells: list[bytes]
    text: bytes
    line: int
    next_line: int
    stop: int


class Dialect(NamedTuple):
    """A way to read a file's first rows, and what comes of it."""

    separator: str
    has_quotes: bool
    titles: list[Row]
    rows: list[Row]  # from the header, if there is one

    @property
    def native(self) -> kernels.CsvDialect:
        return kernels.CsvDialect(ord(self.separator), self.has_quotes)

    @property
    def width(self) -> int:
        """That most rows have."""
        counts = Counter(len(row.cells) for row in self.rows)
        return max(counts, key=counts.__getitem__, default=0)

    @property
    def share(self) -> float:
        """Of all the rows, those that have the width."""
        width = self.width
        return sum(len(row.cells) == width for row in self.rows) / max(len(self.titles) + len(self.rows), 1)


def is_csv(content: Content) -> bool:
    """Text of one column has no sign in its bytes, so its name counts too."""
    is_named, control = _NAME.fullmatch(folders.name_of(content.path)), _CONTROL.search(content.head)
    if control:
        return (
            bool(is_named) and b"\n" in content.head[: control.start()] and not compression_of(content.head)
        )
    if is_named or _LONE_HEADER.fullmatch(content.head):
        return True
    return any(
        len(each.rows) > 1 and each.width > 1 and each.share > 0.9 for each in _ways(content, CsvOptions())
    )


def dialect_of(content: Content, options: CsvOptions) -> Dialect:
    def rank(each: Dialect) -> tuple[bool, float, bool, int]:
        is_table = each.width > 1 and len(each.rows[0].cells) == each.width
        return is_table, each.share if each.width > 1 else 0, each.separator == "\t", each.width

    ways = _ways(content, options)
    best = max(ways, key=rank)
    if best.width < 2 and not options.separator:
        best = max(
            ways, key=lambda each: (len(each.rows[0].cells) if each.rows else 0, each.separator == ",")
        )
    elif rival := next((w for w in ways if w.separator != best.separator and rank(w) == rank(best)), None):
        problem = f"could be separated by {best.separator!r} or by {rival.separator!r}"
        raise DataError(f"{problem}. Say which, with separator=.", path=content.path)
    if max((len(row.cells) for row in best.rows), default=0) > _MOST_COLUMNS:
        problem = f"has over {_MOST_COLUMNS:,} columns, which is the limit. Save it as Parquet or npy."
        raise DataError(problem, path=content.path)
    return best


def _ways(content: Content, options: CsvOptions) -> list[Dialect]:
    separators = options.separator or _SEPARATORS
    choices = [(each, True) for each in separators]
    choices += [(each, False) for each in separators if each not in QUOTED_SEPARATORS]
    for size in _HEAD_BYTES:
        head, ways = content.read(0, size), []
        for separator, has_quotes in choices:
            way = Dialect(separator, has_quotes, [], [])
            most = _ROWS + (options.header if type(options.header) is int else 0)
            rows = [Row(*row) for row in kernels.csv_rows(head, way.native, len(head) < size, most)]
            ways.append(_without_titles(way._replace(rows=rows), options))
        if len(head) < size or max(len(each.rows) for each in ways) >= _LEAST_ROWS:
            break
    return ways


def _without_titles(way: Dialect, options: CsvOptions) -> Dialect:
    """A title is a comment, or has only its first cell, above a table that has more."""
    rows, header = way.rows, options.header
    if type(header) is int:
        return way._replace(rows=[row for row in rows if row.line > header])
    if header not in ("auto", True):
        return way

    def is_title(row: Row) -> bool:
        is_comment = row.text.startswith(b"#") and len(row.cells) != way.width
        return is_comment or not any(cell.strip() for cell in row.cells[1:])

    count = next((number for number, row in enumerate(rows) if not is_title(row)), 0)
    table = way._replace(titles=rows[:count], rows=rows[count:])
    fitting = sum(len(row.cells) == len(table.rows[0].cells) for row in table.rows)
    return table if fitting > 1 and fitting >= 0.8 * len(table.rows) else way
