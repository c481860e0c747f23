"""Arrays in memory as records: a row of each."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from workers.columns.buffers import Allocate, Memory, fresh
from workers.columns.column import Column, Numbers, offsets_of, ranges
from workers.common.errors import DamagedShardError, DataError, FileError, RowError
from workers.io.mappings import gather_from_array
from workers.readers.base import Reader
from workers.readers.file_arrays import ChunkedArray, FileArray
from workers.schema.conform import Stored
from workers.schema.field import Field, ItemType, Shape, with_padded_axes
from workers.schema.infer import check_sources, infer_schema, spread
from workers.schema.schema import Schema, Selection


@dataclass(frozen=True)
class StoredArray:
    """One array as plain bytes, which Ray shares without a copy whatever the type.

    shape: of a row, with None for an axis that varies; `shapes` then has each row's.
    offsets: where each string or pickled object starts, or each row of numbers if they vary.
    """

    item_type: ItemType
    values: Memory
    shape: Shape
    offsets: Numbers | None = None
    shapes: Numbers | None = None

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def bytes_between(self, start: int, stop: int) -> Memory:
        return self.values[start:stop]

    def contents(self) -> Iterator[Memory]:
        arrays = (self.values, self.offsets, self.shapes)
        return (array.reshape(-1).view(np.uint8) for array in arrays if array is not None)

    def take(self, rows: Numbers, allocate: Allocate) -> Stored:
        if self.shapes is None:
            shapes = np.tile(np.array(self.shape, np.int64), (len(rows), 1))
        else:
            shapes = self.shapes[rows]
        dims = Column(shapes.reshape(-1), np.arange(len(rows) + 1) * len(self.shape))
        per_row = math.prod(size or 0 for size in self.shape)
        if not isinstance(self.item_type, np.dtype):
            counts = shapes.prod(axis=1)
            firsts = rows * per_row if self.shapes is None else self._first_strings[rows]
            values, sizes = self._copy(ranges(firsts, counts), 0, allocate)
            column = Column(values, offsets_of(counts), offsets_of(sizes))
            if self.item_type is object:
                return Stored(_without_empty(column), is_object=True)
            return Stored(column, dims, is_text=self.item_type is str)
        width = self.item_type.itemsize
        values, sizes = self._copy(rows, per_row * width, allocate)
        return Stored(Column(values.view(self.item_type), offsets_of(sizes // width)), dims)

    @functools.cached_property
    def _first_strings(self) -> Numbers:
        assert self.shapes is not None
        return offsets_of(self.shapes.prod(axis=1))

    def _copy(self, items: Numbers, size: int, allocate: Allocate) -> tuple[Memory, Numbers]:
        if self.offsets is None:
            starts, sizes = items * size, np.full(len(items), size)
        else:
            starts, sizes = self.offsets[items], self.offsets[items + 1] - self.offsets[items]
        out = allocate(int(sizes.sum()))
        gather_from_array(self.values, starts, sizes, out)
        return out, sizes


def _without_empty(objects: Column) -> Column:
    """A missing object is stored as an empty string."""
    assert objects.string_offsets is not None
    valid = np.diff(objects.string_offsets) > 0
    return Column(objects.values, offsets_of(valid), np.unique(objects.string_offsets), valid=valid)


@dataclass(frozen=True, eq=False)
class ArrayTable(Reader):
    """A `Reader` of its own rows."""

    count: int
    arrays: dict[str, StoredArray | FileArray]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    @property
    def chunked(self) -> dict[str, ChunkedArray]:
        return {name: array for name, array in self.arrays.items() if isinstance(array, ChunkedArray)}

    def describe(self, selection: Selection) -> Schema:
        fields = selection.fields or {name: Field(name) for name in self.arrays}
        check_sources(fields, list(self.arrays), may_be_unseen=False)
        rows = spread(self.count, self.nbytes)
        sample = {
            name: array.take(rows[:1] if name in self.chunked else rows, fresh)
            for name, array in self.arrays.items()
        }
        shaped = {name: self._shaped(field) for name, field in fields.items()}
        return infer_schema("arrays", shaped, sample, takes_all=False)

    def stored(self, schema: Schema, records: Numbers, allocate: Allocate) -> dict[str, Stored]:
        sources = {spec.source for spec in schema.fields}
        return {source: self.arrays[source].take(records, allocate) for source in sources}

    def place(self, bad_row: RowError, record: int) -> DataError:
        if isinstance(bad_row, FileError) and isinstance(cause := bad_row.cause, DamagedShardError):
            return DamagedShardError(cause.args[0], path=cause.path, record=record)
        return (
            bad_row.cause
            if isinstance(bad_row, FileError)
            else DataError(bad_row.problem, record=record, field=bad_row.field)
        )

    def _shaped(self, field: Field) -> Field:
        """The shape is known from all the rows, so no sample need tell it."""
        array = self.arrays[str(field.source)]
        is_reinterpreted = isinstance(field.dtype, np.dtype) and not isinstance(array.item_type, np.dtype)
        if field.shape is not None or is_reinterpreted or array.item_type is object:
            return field
        return replace(field, shape=with_padded_axes(array.shape, field))
