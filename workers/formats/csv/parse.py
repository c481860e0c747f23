"""Parses some rows of one table with pyarrow, and explains the first that it refuses."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from workers.columns.buffers import Allocate, Memory, fresh
from workers.columns.column import Array, Column, Numbers, even_column, with_nulls
from workers.common.errors import RowError
from workers.decoders.arrow_numbers import numbers, stored_as, validity
from workers.decoders.arrow_types import compute, joined
from workers.formats.csv.table import NULLS, Table
from workers.native import kernels

_BLOCK_BYTES = 512 << 10
_NUMBERS = {"int64": "a whole number that int64 holds", "uint64": "a whole number that uint64 holds"}


def parse(spans: Column, table: Table, types: Mapping[int, str], allocate: Allocate) -> dict[int, Column]:
    """`spans` each begin with a row. `types` has Arrow's name of the type for each wanted column's number."""
    import pyarrow as pa

    assert spans.string_offsets is not None
    text = fresh(len(spans.values) + len(spans))
    offsets = kernels.join_csv_rows(spans.values, spans.string_offsets, table.native, text)
    try:
        parsed = _read(text, offsets, table, types)
    except pa.ArrowInvalid:
        raise _first_error(text, offsets, table, types) from None
    return {number: _column(joined(parsed.column(str(number))), table, allocate) for number in types}


def _read(text: Memory, offsets: Numbers, table: Table, types: Mapping[int, str]) -> Any:
    import pyarrow as pa
    from pyarrow import csv

    data, names = text[offsets[0] : offsets[-1]], list(map(str, range(len(table.names))))
    # With no column wanted, one is still read, so that a row of the wrong width is always a bad one.
    wanted = {str(number): pa.type_for_alias(name) for number, name in (types or {0: "binary"}).items()}
    # A block that fits in the CPU's cache is quicker, but it must hold any row, even as UTF-8.
    block_size = min(max(_BLOCK_BYTES, 4 * int(np.diff(offsets).max(initial=0))), 2**31 - 1)
    if table.encoding != "utf-8":
        try:
            data = np.frombuffer(data.tobytes().decode(table.encoding).encode(), np.uint8)
        except UnicodeError as error:
            raise pa.ArrowInvalid(str(error)) from None
    parsed = csv.read_csv(
        pa.BufferReader(pa.py_buffer(data)),
        csv.ReadOptions(use_threads=False, block_size=block_size, column_names=names),
        csv.ParseOptions(
            delimiter=table.separator,
            quote_char=table.has_quotes and '"',
            newlines_in_values=table.has_line_breaks,
        ),
        csv.ConvertOptions(
            column_types=wanted,
            include_columns=list(wanted),
            null_values=[*NULLS, *(f" {each}" for each in NULLS)],
            true_values=[space + word for space in ("", " ") for word in ("true", "True", "TRUE", "1")],
            false_values=[space + word for space in ("", " ") for word in ("false", "False", "FALSE", "0")],
            decimal_point=table.decimal_point,
        ),
    )
    if parsed.num_rows != len(offsets) - 1:
        raise pa.ArrowInvalid("the rows are not as they were indexed")
    return parsed


def _column(array: Any, table: Table, allocate: Allocate) -> Column:
    def copied(values: Array) -> Array:
        out = allocate(values.nbytes).view(values.dtype)
        out[:] = values
        return out

    if str(array.type) == "large_string":
        array = compute().ascii_ltrim(array, " ") if table.is_spaced else array
        _, ends, data = array.buffers()
        offsets = np.frombuffer(ends, np.int64, len(array) + 1)
        values = np.frombuffer(data or b"", np.uint8, offsets[-1])
        return Column(copied(values), even_column(offsets[1:], 1).offsets, offsets)
    if not array.null_count:
        return even_column(copied(numbers(array)), 1)
    # pyarrow's parser leaves a zero in the place of each null.
    values = numbers(array) if str(array.type) == "bool" else stored_as(array, np.dtype(str(array.type)))
    return with_nulls(values, validity(array))


def _first_error(text: Memory, offsets: Numbers, table: Table, types: Mapping[int, str]) -> RowError:
    import pyarrow as pa

    def is_sound(start: int, stop: int, types: Mapping[int, str]) -> bool:
        with suppress(pa.ArrowInvalid):
            return _read(text, offsets[start : stop + 1], table, types) is not None
        return False

    row, stop = 0, len(offsets) - 1
    while stop - row > 1:
        middle = (row + stop) // 2
        row, stop = (middle, stop) if is_sound(row, middle, types) else (row, middle)
    found = kernels.csv_rows(text[offsets[row] : offsets[stop]], table.native, True, 1)
    if len(cells := found[0][0] if found else []) != len(table.names):
        return RowError(
            row,
            f"the row has {len(cells):,} values, and the table has {len(table.names):,} columns. Correct it, "
            f"with quotes around any value that has a {table.separator!r} or a line break.",
        )
    number = next((number for number in types if not is_sound(row, stop, {number: types[number]})), None)
    if number is None or types[number] == "large_string" or not is_sound(row, stop, {}):
        return RowError(
            row, f"the row is not {table.encoding} text. Give its encoding, as in encoding='cp1252'."
        )
    return RowError(
        row,
        f"is {cells[number].decode(table.encoding, 'replace')!r:.80}, which is not "
        f"{_NUMBERS.get(types[number], 'a number')}. Correct it, or give its Field dtype=str.",
        table.names[number] or f"Unnamed: {number}",
    )
