"""Joins the pieces of one request."""

import numpy as np

from workers.buffers import Allocate
from workers.columns import gather
from workers.errors import DataError
from workers.messages import Piece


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
    rows = np.argsort(np.concatenate(positions))[:count]
    columns = {name: gather([p.columns[name] for p in pieces], rows, allocate) for name in pieces[0].columns}
    return Piece(columns, count, error, skipped=skipped)
