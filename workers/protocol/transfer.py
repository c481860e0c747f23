"""A result in transit from a worker to a trainer."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from workers.columns.buffers import Arena, Memory
from workers.columns.column import Array, Column, even_column
from workers.protocol.messages import Result


class Extent(NamedTuple):
    """Stands in for an array that lies in the shared buffer that was lent with the request."""

    offset: int
    nbytes: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


SentArray: TypeAlias = Extent | Array | None


@dataclass(frozen=True)
class SentResult:
    """The result less its columns, and each column's arrays. An even one has a step and no offsets."""

    result: Result
    arrays: dict[str, list[SentArray]]
    steps: dict[str, int]

    @classmethod
    def of(cls, result: Result, buffer: Arena | None) -> Self:
        """Ray carries the arrays if there is no shared buffer, and any that don't fit in it."""
        steps = {name: column.step for name, column in result.columns.items() if column.is_even}
        arrays = {
            name: [
                _placed(array, buffer)
                for array in ([column.values, column.valid] if name in steps else column.arrays())
            ]
            for name, column in result.columns.items()
        }
        transport = "object_store" if buffer is None else "segment"
        return cls(replace(result, columns={}, transport=transport), arrays, steps)

    def opened(self, lent: Memory) -> Result:
        """The result, in the memory that was lent with its request."""
        extents = [array for arrays in self.arrays.values() for array in arrays if isinstance(array, Extent)]
        unused = Arena(lent[max((extent.offset + extent.nbytes for extent in extents), default=0) :])

        def own(array: SentArray) -> Any:
            if isinstance(array, Extent):
                return lent[array.offset : array.offset + array.nbytes].view(array.dtype).reshape(array.shape)
            # Ray's objects are read-only, and any view of one keeps all of it in memory.
            return None if array is None else _copied(array, unused)

        columns = {
            name: even_column(own(arrays[0]), self.steps[name], own(arrays[1]))
            if name in self.steps
            else Column(*map(own, arrays))
            for name, arrays in self.arrays.items()
        }
        return replace(self.result, columns=columns)


def _placed(array: Array | None, buffer: Arena | None) -> SentArray:
    if buffer is None or array is None or array.size == 0:
        return array
    if (offset := buffer.offset_of(array)) is None:
        offset = buffer.offset_of(array := _copied(array, buffer))
    return array if offset is None else Extent(offset, array.nbytes, array.dtype, array.shape)


def _copied(array: Array, arena: Arena) -> Array:
    copy = arena.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    np.copyto(copy, array)
    return copy
