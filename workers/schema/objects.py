"""Columns of Python objects: a byte string for each row, which holds its pickle.

Only `objects_column` makes such a column, from values that this process already has. Whatever carries one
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
    valid = np.array([value is not None for value in values], bool)
    column = strings_column([pickle.dumps(value, _PROTOCOL) for value in values if value is not None])
    return replace(column, offsets=offsets_of(valid), valid=None if valid.all() else valid)


def objects_in(column: Column, start: int, stop: int) -> list[Any]:
    """New copies, from a column with an item in every row. A skipped record's is empty, and gives None."""
    return [pickle.loads(each) if each else None for each in cast(list[bytes], column.strings(start, stop))]
