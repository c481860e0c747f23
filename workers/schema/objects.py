"""Columns of Python objects: a byte string for each row, which holds its pickle.

Only this module makes such a column, from values that this process already has. Whatever carries one
marks it as such, and nothing without the mark is unpickled, so bytes from a data file never are.
"""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from workers.columns.column import Column, offsets_of, strings_column

# The fingerprint of arrays in memory depends on their pickles, so this never changes.
_PROTOCOL = 5


def objects_column(values: Sequence[Any]) -> Column:
    """None is a missing value."""
    return pickles_column([None if value is None else pickle.dumps(value, _PROTOCOL) for value in values])


def pickles_column(pickles: Sequence[bytes | None]) -> Column:
    """For pickles that this process has made."""
    valid = np.array([each is not None for each in pickles], bool)
    column = strings_column([each for each in pickles if each is not None])
    return replace(column, offsets=offsets_of(valid), valid=None if valid.all() else valid)


def objects_in(column: Column, start: int, stop: int) -> list[Any]:
    """New copies, from a column with an item in every row. A skipped record's is empty, and gives None."""
    return [pickle.loads(each) if each else None for each in cast(list[bytes], column.strings(start, stop))]
