"""Columns as one byte string for each row, and back.

A row has a piece for each array of each column, after a header with the pieces' sizes as int64.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from workers.columns.buffers import Allocate, Memory, fresh
from workers.columns.column import Column, Numbers, offsets_of, value_offsets
from workers.native import kernels

_PIECES = 4  # of a column: its values, its strings' sizes, its shape and whether it is valid


class ColumnKind(NamedTuple):
    dtype: np.dtype[Any] | None  # None for strings
    rank: int | None  # if it has shapes
    has_valid: bool


def as_rows(columns: Sequence[Column]) -> list[bytes]:
    count = len(columns[0])
    pieces = [piece for column in columns for piece in _pieces(column)]
    bounds = np.stack([each for _, each in pieces], axis=1)
    sizes, width = np.diff(bounds, axis=0), 8 * len(pieces)
    starts = np.column_stack([np.arange(count) * width, bounds[:-1]])
    all_sizes = np.column_stack([np.full(count, width), sizes])
    sources = [sizes.reshape(-1).view(np.uint8), *(data for data, _ in pieces)]
    out = fresh(int(all_sizes.sum()))
    kernels.gather(
        sources, np.tile(np.arange(len(sources)), count), starts.reshape(-1), all_sizes.reshape(-1), out
    )
    return kernels.split_strings(out, offsets_of(all_sizes.sum(axis=1)), False)  # type: ignore[return-value]


def _pieces(column: Column) -> list[tuple[Memory, Numbers]]:
    """Each array's bytes, and where its rows start."""
    rows, nothing = np.arange(len(column) + 1), (fresh(0), np.zeros(len(column) + 1, np.int64))
    strings, shapes, valid = column.string_offsets, column.shapes, column.valid
    return [
        (column.values.view(np.uint8), value_offsets(column) * column.values.itemsize),
        nothing if strings is None else (np.diff(strings).view(np.uint8), 8 * column.offsets),
        nothing
        if shapes is None
        else (shapes.astype(np.int64).reshape(-1).view(np.uint8), 8 * shapes.shape[1] * rows),
        nothing if valid is None else (np.ascontiguousarray(valid).view(np.uint8), rows),
    ]


def as_columns(rows: Sequence[bytes], kinds: Sequence[ColumnKind], allocate: Allocate) -> list[Column]:
    data, firsts = np.frombuffer(b"".join(rows), np.uint8), offsets_of(list(map(len, rows)))[:-1]

    def picked(starts: Numbers, sizes: Numbers, allocate: Allocate = fresh) -> Memory:
        kernels.gather([data], np.zeros_like(starts), starts, sizes, out := allocate(int(sizes.sum())))
        return out

    width = _PIECES * len(kinds)
    sizes = picked(firsts, np.full(len(rows), 8 * width)).view(np.int64).reshape(-1, width).T.copy()
    starts, columns = firsts + 8 * width + np.cumsum(sizes, axis=0) - sizes, []
    for number, (dtype, rank, has_valid) in enumerate(kinds):
        own = slice(_PIECES * number, _PIECES * (number + 1))
        values = picked(starts[own][0], sizes[own][0], allocate)
        strings, shapes, valid = map(picked, starts[own][1:], sizes[own][1:])
        columns.append(
            Column(
                values if dtype is None else values.view(dtype),
                offsets_of(sizes[own][1] // 8 if dtype is None else sizes[own][0] // dtype.itemsize),
                offsets_of(strings.view(np.int64)) if dtype is None else None,
                None if rank is None else shapes.view(np.int64).reshape(-1, rank),
                valid.view(bool) if has_valid else None,
            )
        )
    return columns
