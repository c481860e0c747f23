"""A collate function's results, as the columns of a result.

Each step's value is pickled. Its large arrays are left out of the pickle, and have a column each.
"""

import pickle
from contextlib import suppress
from typing import Any

import numpy as np

from workers.columns.buffers import Allocate, Memory, budget_of
from workers.columns.column import Column, Numbers, even_column, offsets_of, strings_column
from workers.pickling.values import pickled_value
from workers.protocol.messages import Result

# A smaller array is quicker to copy than to keep track of, and then doesn't keep its whole chunk in memory.
_LEAST_SHARED_BYTES = 128 << 10


class CollatedWriter:
    """If the values stay in this process, those that need no copy or can't be pickled are `kept` instead."""

    def __init__(self, allocate: Allocate, stays_here: bool) -> None:
        self.kept: list[Any] | None = [] if stays_here else None
        self._allocate = allocate
        self._pickles: list[bytes] = []
        self._rows: list[Numbers] = []
        self._arrays: dict[str, Column] = {}
        self._lent: dict[int, Memory] = {}  # by address

    def __len__(self) -> int:
        return len(self._rows)

    def lend(self, size: int) -> Memory | None:
        """Memory for an array of the next value, which then needs no copy. None for a small one."""
        if size < _LEAST_SHARED_BYTES:
            return None
        memory = self._allocate(size)
        self._lent[memory.ctypes.data] = memory
        return memory

    def add(self, value: Any, rows: Numbers, is_own: bool) -> None:
        """`rows` are those of the request that it was made from. `is_own` if nothing will overwrite it."""
        pickled = b""
        if self.kept is None:
            pickled = self._pickled(value)
        else:
            with suppress(Exception):
                pickled = b"" if is_own else self._pickled(value)
            self.kept.append(None if pickled else value)
        self._pickles.append(pickled)
        self._rows.append(rows)

    def _pickled(self, value: Any) -> bytes:
        arrays: list[Memory] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            data = np.frombuffer(buffer.raw(), np.uint8)
            if len(data) < _LEAST_SHARED_BYTES:
                return True
            if (own := self._lent.pop(data.ctypes.data, None)) is None or len(own) != len(data):
                (own := self._allocate(len(data)))[:] = data
            arrays.append(own)
            return False

        pickled, step = pickled_value(value, is_in_band), len(self._pickles)
        budget_of(self._allocate).spend(len(pickled))
        self._arrays |= {f"{step} {n}": even_column(each, len(each)) for n, each in enumerate(arrays)}
        return pickled

    def columns(self) -> dict[str, Column]:
        rows = Column(np.concatenate([np.arange(0), *self._rows]), offsets_of(list(map(len, self._rows))))
        return {"rows": rows, "pickles": strings_column(self._pickles)} | self._arrays


def collated_value(result: Result, step: int) -> Any:
    columns = result.columns
    pickles, arrays = columns["pickles"], list[Any]()
    assert pickles.string_offsets is not None
    while array := columns.get(f"{step} {len(arrays)}"):
        arrays.append(array.values)
    start, stop = pickles.string_offsets[step : step + 2]
    if result.items and start == stop:
        return result.items[step]
    return pickle.loads(pickles.values[start:stop].data, buffers=arrays)
