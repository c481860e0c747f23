"""Makes a piece up to its first bad record, and joins the pieces of one request."""

from collections.abc import Callable

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Column, gather, gather_even, offsets_of
from workers.common.errors import DataError, RowError
from workers.protocol.messages import Piece


def up_to_fault(
    make: Callable[[int], dict[str, Column]],
    count: int,
    place: Callable[[RowError], DataError],
    error: DataError | None = None,
) -> Piece:
    """`make` gives the columns of so many rows, or raises for one. `error` is that of the row after them."""
    # Each of its steps reports its own first fault, and a later step may still find an earlier one.
    while True:
        try:
            return Piece(make(count), count, error)
        except RowError as fault:
            error, count = place(fault), fault.row


def join(pieces: list[Piece], allocate: Allocate) -> Piece:
    """One piece with the rows in the request's order, up to the first bad record."""
    if len(pieces) == 1 and pieces[0].positions is None:
        return pieces[0]
    positions, faults = [], []
    skipped: dict[int, DataError] = {}
    for piece in pieces:
        assert piece.positions is not None
        positions.append(piece.positions[: piece.rows])
        skipped |= {int(piece.positions[row]): error for row, error in piece.skipped.items()}
        if piece.error:
            faults.append((int(piece.positions[piece.rows]), piece.error))
    count, error = min(faults, key=lambda fault: fault[0], default=(sum(map(len, positions)), None))
    # Each place of the request, up to `count`, is in exactly one piece.
    sources, rows = np.empty((2, max(count, *(int(each.max(initial=0)) + 1 for each in positions))), np.int64)
    for number, places in enumerate(positions):
        sources[places], rows[places] = number, np.arange(len(places))
    sources, rows = sources[:count], rows[:count]
    columns = gather_even([piece.columns for piece in pieces], sources, rows, allocate)
    if others := [name for name in pieces[0].columns if name not in columns]:
        rows += offsets_of(np.array([piece.rows for piece in pieces]))[sources]
        columns |= {
            name: gather([piece.columns[name] for piece in pieces], rows, allocate) for name in others
        }
    return Piece(columns, count, error, skipped=skipped)
