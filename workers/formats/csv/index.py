"""Indexes a CSV file: where its rows start, and the names and types of its columns."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from workers.common.errors import DataError
from workers.formats.csv.dialect import QUOTED_SEPARATORS, Dialect, Row, dialect_of
from workers.formats.csv.options import CsvOptions
from workers.formats.csv.table import NULLS, Table, column_kinds, doubt_of, kind_of
from workers.io.content import Content
from workers.native import kernels
from workers.protocol.catalog import Index
from workers.readers.text import Scan, index_of_scans

_QUOTE_PROBLEMS = {
    kernels.CsvState.OPEN_QUOTE: "opens a quote that is never closed, so the file may be cut off",
    kernels.CsvState.STRAY_QUOTE: "has more text after the quote that closes a value",
}


class _QuoteError(DataError):
    pass


def index_csv(content: Content) -> Index:
    """Its blob has a `Table` before the line numbers."""
    options = CsvOptions.of(content.options)
    dialect = dialect_of(content, options)
    has_header = options.header is not False and not isinstance(options.header, list)
    header = dialect.rows[0] if has_header and dialect.rows else None
    if type(options.header) is int and not header:
        raise DataError(f"has no row below line {options.header:,}. Lower header.", path=content.path)
    names = _names(content, options, dialect, header)
    dialect, scanner, index = _best_scan(content, dialect, header, len(names))
    point, kinds = column_kinds(dialect.separator, scanner.columns)
    doubts = tuple(map(doubt_of, scanner.columns, kinds))
    is_spaced = header is not None and all(cell.startswith(b" ") for cell in header.cells[1:] or [b""])
    table = Table(
        dialect.separator,
        dialect.has_quotes,
        scanner.line_breaks > 0,
        is_spaced,
        point,
        options.encoding,
        names,
        kinds,
        doubts,
    )
    if header and options.header == "auto":
        _check_is_header(content, table, header)
    note = ""
    if dialect.titles:
        line = dialect.rows[0].line
        note = (
            f"{content.path} has its header on line {line}, and the text above that is left out. If that is "
            f"right, header={line - 1} says so."
        )
    return replace(index, blob=table.before(index.blob), note=note)


def _names(content: Content, options: CsvOptions, dialect: Dialect, header: Row | None) -> tuple[str, ...]:
    """Empty for a column that the header doesn't name."""
    if header is None:
        numbered = tuple(map(str, range(dialect.width)))
        names = tuple(options.header) if isinstance(options.header, list) else numbered
        if dialect.rows and len(names) != dialect.width:
            problem = f"has {dialect.width:,} columns, and header names {len(names):,}"
            raise DataError(f"{problem}. Give a name for each, or another separator.", path=content.path)
        return names
    if len(header.cells) != dialect.width:
        other = next(row for row in dialect.rows if len(row.cells) == dialect.width)
        raise DataError(
            f"would be the header, but it has {len(header.cells):,} values separated by "
            f"{dialect.separator!r}, and most rows have {dialect.width:,}. If the header is on line "
            f"{other.line}, give header={other.line - 1}. Otherwise give separator=, or correct the header.",
            path=content.path,
            line=header.line,
        )
    try:
        cells = [header.cells[0].removeprefix(b"# "), *header.cells[1:]]  # as np.savetxt begins it
        return tuple(cell.decode(options.encoding).replace('""', '"').strip() for cell in cells)
    except UnicodeError:
        problem = f"is not {options.encoding} text. Give its encoding, as in encoding='cp1252'."
        raise DataError(problem, path=content.path, line=header.line) from None


def _check_is_header(content: Content, table: Table, header: Row) -> None:
    """A row that has a number above a column of numbers is likely a record, which would be lost."""
    scanner = kernels.CsvScanner(table.native, len(table.names), b"", NULLS, 1)
    scanner.scan(np.frombuffer(header.text, np.uint8), True)
    for name, cell, kind in zip(table.names, scanner.columns, table.kinds, strict=True):
        if kind_of(cell.kinds) not in ("empty", "text") and kind != "text":
            raise DataError(
                f"would be the header, but it looks like a record, since it has {name!r}. If the file has no "
                "header, give header=False, or header= a list of names. If it has, give header=True.",
                path=content.path,
                line=header.line,
            )


def _best_scan(
    content: Content, dialect: Dialect, header: Row | None, width: int
) -> tuple[Dialect, kernels.CsvScanner, Index]:
    """Where quotes may be plain text, they are if they make no sense, or would join whole rows."""

    def scanned(dialect: Dialect) -> tuple[Dialect, kernels.CsvScanner, Index]:
        repeat = header.text if header and width > 1 else b""
        line, start = (header.next_line, header.stop) if header else (1, 0)
        scanner = kernels.CsvScanner(dialect.native, width, repeat, NULLS, line)
        return dialect, scanner, index_of_scans(content, _scans(content, scanner, start))

    if dialect.separator in QUOTED_SEPARATORS or not dialect.has_quotes:
        return scanned(dialect)
    quoted = None
    with suppress(_QuoteError):
        if not (quoted := scanned(dialect))[1].line_breaks:
            return quoted
    plain = scanned(dialect._replace(has_quotes=False))
    return quoted if quoted and plain[1].ragged_rows else plain


def _scans(content: Content, scanner: kernels.CsvScanner, start: int) -> Iterator[Scan]:
    pending, size, enough = bytearray(), 0, 0
    for piece in itertools.chain(content.pieces(), [None]):
        if piece is not None:
            pending += piece[max(start - size, 0) :].data
            size += len(piece)
        starts = lines = np.zeros(0, np.int64)
        if piece is None or len(pending) >= enough:
            starts, lines, taken = scanner.scan(np.frombuffer(pending, np.uint8), piece is None)
            starts = starts + size - len(pending)
            del pending[:taken]
            enough = 2 * len(pending)  # or a long row would be scanned again for each piece
        if problem := _QUOTE_PROBLEMS.get(scanner.state):
            advice = 'Put such a value in quotes, and write each quote within it twice ("") and not as \\".'
            raise _QuoteError(f"the row {problem}. {advice}", path=content.path, line=scanner.line)
        yield starts, lines, size
