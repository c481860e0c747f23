"""A result in transit from a worker to a trainer."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from workers.columns.buffers import Arena, Memory
from workers.columns.column import Array, Column, even_offsets
from workers.protocol.messages import Result


@dataclass(frozen=True)
class Extent:
    """Stands in for an array that lies in the shared buffer lent with the request."""

    offset: int
    nbytes: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Even(NamedTuple):
    """Stands in for `even_offsets`."""

    rows: int
    step: int


@dataclass(frozen=True)
class SentResult:
    """A result in transit: the result less its columns, and each column's arrays."""

    result: Result
    arrays: dict[str, list[Extent | Even | Array | None]]

    @classmethod
    def of(cls, result: Result, segment: Arena | None) -> Self:
        """Ray carries the arrays if there is no shared buffer, and any that don't fit in it."""
        placed: dict[str, list[Extent | Even | Array | None]] = {}
        for name, column in result.columns.items():
            step = column.step
            arrays = column.arrays()[: 1 if step else None]
            placed[name] = [array if segment is None else _placed(array, segment) for array in arrays]
            placed[name] += [Even(len(column), step)] if step else []
        transport = "object_store" if segment is None else "segment"
        return cls(replace(result, columns={}, transport=transport), placed)

    def opened(self, lent: Memory) -> Result:
        """The result, in the memory that was lent with its request."""
        extents = [array for arrays in self.arrays.values() for array in arrays if isinstance(array, Extent)]
        unused = Arena(lent[max((extent.offset + extent.nbytes for extent in extents), default=0) :])

        def own(array: Extent | Even | Array | None) -> Any:
            if isinstance(array, Even):
                return even_offsets(*array)
            if isinstance(array, Extent):
                return lent[array.offset : array.offset + array.nbytes].view(array.dtype).reshape(array.shape)
            # Ray's objects are read-only, and any view of one pins all of it.
            return None if array is None else _copied(array, unused)

        return replace(
            self.result, columns={n: Column(*map(own, arrays)) for n, arrays in self.arrays.items()}
        )


def _placed(array: Array | None, segment: Arena) -> Extent | Array | None:
    if array is None or array.size == 0:
        return array
    if segment.offset_of(array) is None:
        array = _copied(array, segment)
    offset = segment.offset_of(array)
    return array if offset is None else Extent(offset, array.nbytes, array.dtype, array.shape)


def _copied(array: Array, arena: Arena) -> Array:
    copy = arena.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    np.copyto(copy, array)
    return copy
