"""Sources such as "jpg;png", which stand for the first of those members that a sample has."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workers.columns.buffers import fresh
from workers.columns.column import Column, gather


def alternatives(source: str) -> list[str]:
    """The source itself is the last, since a member's name may have a semicolon."""
    return list(dict.fromkeys([*filter(None, source.split(";")), source])) if ";" in source else [source]


def first_present(columns: Sequence[Column]) -> Column:
    """Each row from the first column that has anything in it."""
    filled = [column for column in columns if len(columns) == 1 or column.offsets[-1]]
    if len(filled) <= 1:
        return (filled or columns)[0]
    is_present, rows = np.stack([column.counts > 0 for column in filled]), len(filled[0])
    chosen = gather(filled, is_present.argmax(axis=0) * rows + np.arange(rows), fresh)
    return replace(chosen, valid=chosen.counts > 0)
