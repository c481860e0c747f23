"""Makes a result up to its first bad record, and joins the results of one request."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Column, gather, gather_even, offsets_of
from workers.common.errors import DataError, RowError
from workers.protocol.messages import Result


def up_to_error(
    make: Callable[[int], dict[str, Column]],
    count: int,
    place: Callable[[RowError], DataError],
    error: DataError | None = None,
) -> Result:
    """`make` gives the columns of so many rows, or raises for one. `error` is that of the row after them."""
    # Each of its steps reports its own first error, and a later step may still find an earlier one.
    while True:
        try:
            return Result(make(count), count, error)
        except RowError as bad_row:
            error, count = place(bad_row), bad_row.row


def join(results: list[Result], allocate: Allocate) -> Result:
    """One result with the rows in the request's order, up to the first bad record."""
    if len(results) == 1 and results[0].positions is None:
        return results[0]
    positions, faults = [], []
    skipped: dict[int, DataError] = {}
    substitutes: dict[int, int] = {}
    for result in results:
        assert result.positions is not None
        positions.append(result.positions[: result.rows])
        skipped |= {int(result.positions[row]): error for row, error in result.skipped.items()}
        substitutes |= {int(result.positions[row]): each for row, each in result.substitutes.items()}
        if result.error:
            faults.append((int(result.positions[result.rows]), result.error))
    count, error = min(faults, key=lambda bad_row: bad_row[0], default=(sum(map(len, positions)), None))
    # Each place of the request, up to `count`, is in exactly one result.
    sources, rows = np.empty((2, max(count, *(int(each.max(initial=0)) + 1 for each in positions))), np.int64)
    for number, places in enumerate(positions):
        sources[places], rows[places] = number, np.arange(len(places))
    sources, rows = sources[:count], rows[:count]
    joined = Result({}, count, error, skipped=skipped, substitutes=substitutes)
    if results[0].items is not None:
        lists = [result.items or [] for result in results]
        return replace(joined, items=[lists[n][row] for n, row in zip(sources, rows, strict=True)])
    columns = gather_even([result.columns for result in results], sources, rows, allocate)
    if others := [name for name in results[0].columns if name not in columns]:
        rows += offsets_of(np.array([result.rows for result in results]))[sources]
        for name in others:
            columns[name] = gather([result.columns[name] for result in results], rows, allocate)
    return replace(joined, columns=columns)
