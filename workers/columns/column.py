"""Columns in Arrow's layout, held as NumPy arrays, since Arrow's own views are read-only."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from workers.columns.buffers import Allocate
from workers.native import kernels

Array: TypeAlias = NDArray[Any]
Numbers: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]

_EVEN_OFFSETS_BYTES = 32 << 20


@dataclass(frozen=True)
class Column:
    """A list of items for each row: Arrow's large_list of numbers, or of large_binary.

    values: the numbers of all rows, flat; or the bytes of all strings.
    offsets: row i has items offsets[i] to offsets[i + 1].
    string_offsets: likewise, the bytes of each string. None for numbers.
    shapes: (rows, rank), for a field with an axis that varies.
    valid: false where a row has no value of its own. None stands for all true.
    step: the numbers in every row, if the column is from `even_column`.
    gaps: of a record that is read alone, the places of its items that are null.
    """

    values: Array
    offsets: Numbers
    string_offsets: Numbers | None = None
    shapes: Numbers | None = None
    valid: Flags | None = None
    step: int = 0
    gaps: tuple[int, ...] | None = None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def counts(self) -> Numbers:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def is_even(self) -> bool:
        """Whether `values`, `step` and `valid` say all that there is to it."""
        return self.step > 0 and self.shapes is None

    @property
    def nbytes(self) -> int:
        if self.is_even:
            return self.values.nbytes + (0 if self.valid is None else self.valid.nbytes)
        return sum(array.nbytes for array in self.arrays() if array is not None)

    def arrays(self) -> list[Array | None]:
        """In the order of the constructor's arguments."""
        return [self.values, self.offsets, self.string_offsets, self.shapes, self.valid]

    def head(self, count: int) -> "Column":
        """Its first rows, without a copy."""
        if count == len(self):
            return self
        items = self.offsets[count]
        strings = None if self.string_offsets is None else self.string_offsets[: items + 1]
        values = self.values[: items if strings is None else strings[-1]]
        shapes = None if self.shapes is None else self.shapes[:count]
        valid = None if self.valid is None else self.valid[:count]
        return Column(values, self.offsets[: count + 1], strings, shapes, valid)

    def lengths(self, shape: Any, axis: int) -> Numbers:
        """Each row's size along an axis of `shape`, which is its field's."""
        return np.full(len(self), shape[axis]) if self.shapes is None else self.shapes[:, axis].copy()

    def numbers(self, row: int) -> Array:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def row_of(self, item: int) -> int:
        return int(np.searchsorted(self.offsets, item, side="right")) - 1

    def strings(self, start: int, stop: int, as_text: bool = False) -> list[bytes] | list[str]:
        """The strings of rows start to stop, flat."""
        assert self.string_offsets is not None
        offsets = self.string_offsets[self.offsets[start] : self.offsets[stop] + 1]
        return kernels.split_strings(self.values, offsets, as_text)

    def nested_strings(self, row: int, shape: Any, as_text: bool) -> Any:
        """One row's strings in nested lists of its shape, which is `shape` unless that varies."""
        strings = np.fromiter(self.strings(row, row + 1, as_text), object)
        return strings.reshape(shape if self.shapes is None else self.shapes[row]).tolist()

    def byte_strings(self) -> list[bytes]:
        return cast(list[bytes], self.strings(0, len(self)))


def strings_column(strings: Sequence[bytes]) -> Column:
    """With one in each row."""
    offsets = offsets_of(np.fromiter(map(len, strings), np.int64, len(strings)))
    return Column(np.frombuffer(bytearray().join(strings), np.uint8), np.arange(len(strings) + 1), offsets)


def numbers_column(rows: Sequence[Sequence[int]]) -> Column:
    values = np.array([number for row in rows for number in row], np.int64)
    return Column(values, offsets_of([len(row) for row in rows]))


def offsets_of(counts: Array | Sequence[int]) -> Numbers:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def even_column(values: Array, step: int, valid: Flags | None = None) -> Column:
    """With `step` numbers in every row. Its offsets are shared, and cost nothing to make or to send."""
    rows = len(values) // step
    return Column(values, _even_offsets(1 << rows.bit_length(), step)[: rows + 1], None, None, valid, step)


@cached(LRUCache(_EVEN_OFFSETS_BYTES, lambda offsets: offsets.nbytes), lock=threading.Lock())
def _even_offsets(count: int, step: int) -> Numbers:
    offsets = np.arange(count) * step
    offsets.flags.writeable = False
    return offsets


def located(bounds: Numbers, values: Numbers) -> Numbers:
    """For each value, the last of the ascending bounds that is not above it."""
    kernels.locate(bounds, values, places := np.empty(len(values), np.int64))
    return places


def first_true(flags: Flags) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def compacted(values: Array) -> Array:
    """In the smallest signed type that holds them. None may be below -1."""
    return values.astype(np.min_scalar_type(-1 - int(values.max(initial=0))))


def ranges(starts: Numbers, counts: Numbers) -> Numbers:
    """The `count` numbers from each start, one range after another."""
    places = offsets_of(counts)
    return np.arange(places[-1]) + np.repeat(starts - places[:-1], counts)


def gather(columns: Sequence[Column], rows: Numbers, allocate: Allocate) -> Column:
    """Copy out the given rows, numbered through `columns` one after another."""

    def taken(part: Callable[[Column], Any]) -> Array:
        return np.concatenate([part(column) for column in columns])[rows]

    first = columns[0]
    sources = np.repeat(np.arange(len(columns)), [len(column) for column in columns])[rows]

    def joined(arrays: list[Array], bounds: Callable[[Column], Array]) -> Array:
        width = arrays[0].itemsize
        starts = taken(lambda column: bounds(column)[:-1]) * width
        sizes = taken(lambda column: np.diff(bounds(column))) * width
        out = allocate(int(sizes.sum()))
        kernels.gather([array.view(np.uint8) for array in arrays], sources, starts, sizes, out)
        return out.view(arrays[0].dtype)

    string_sizes = [np.diff(c.string_offsets) for c in columns if c.string_offsets is not None]
    return Column(
        joined([column.values for column in columns], value_offsets),
        offsets_of(taken(lambda column: column.counts)),
        offsets_of(joined(string_sizes, lambda column: column.offsets)) if string_sizes else None,
        None if first.shapes is None else taken(lambda column: column.shapes),
        None if first.valid is None else taken(lambda column: column.valid),
    )


def substituted(column: Column, is_kept: Flags, substitute: Column, allocate: Allocate) -> Column:
    """With the one row of `substitute` in place of each that isn't kept."""
    count, step = len(column), len(substitute.values)
    if column.shapes is None and column.valid is is_kept and count:
        if (
            column.string_offsets is None
            and step
            and len(column.values) in (step * count, step * is_kept.sum())
        ):
            return _filled(column.values, is_kept, substitute.values, allocate)
        are_single = column.offsets[-1] == is_kept.sum() and substitute.offsets[-1] == 1
        if column.string_offsets is not None and are_single and not step:  # no byte has to move
            return Column(column.values, np.arange(count + 1), value_offsets(column), valid=is_kept)
    return gather([column, substitute], np.where(is_kept, np.arange(len(column)), len(column)), allocate)


def _filled(values: Array, is_kept: Flags, row: Array, allocate: Allocate) -> Column:
    """`values` has all the rows, or only those that are kept."""
    out = allocate(len(is_kept) * row.nbytes).view(values.dtype)
    rows = out.reshape(-1, len(row))
    if len(values) == len(out):
        out[:] = values
    else:
        out[np.repeat(is_kept, len(row))] = values
    rows[np.flatnonzero(~is_kept)] = row
    return even_column(out, len(row), is_kept)


def with_nulls(values: Array, valid: Flags) -> Column:
    """One number in each row, of which those that aren't valid mean nothing."""
    return Column(values, even_column(values, 1).offsets, valid=valid)


def gather_even(
    tables: Sequence[Mapping[str, Column]], sources: Numbers, rows: Numbers, allocate: Allocate
) -> dict[str, Column]:
    """Row `rows[i]` of `tables[sources[i]]` for each i, of the columns that have one `step` in all."""

    def form(column: Column) -> tuple[int, bool]:
        return column.step * column.is_even, column.valid is None

    firsts = {
        name: column
        for name, column in tables[0].items()
        if column.is_even and all(form(table[name]) == form(column) for table in tables[1:])
    }
    flagged = [name for name, column in firsts.items() if column.valid is not None]
    widths = [column.step * column.values.itemsize for column in firsts.values()] + [1] * len(flagged)
    outs = [allocate(len(rows) * width) for width in widths]
    arrays: list[list[Any]] = [[table[name].values for table in tables] for name in firsts]
    arrays += [[table[name].valid for table in tables] for name in flagged]
    values = [[array.view(np.uint8) for array in each] for each in arrays]
    kernels.take_columns(values, widths, sources, rows, outs)
    valid = {name: out.view(bool) for name, out in zip(flagged, outs[len(firsts) :], strict=True)}
    return {
        name: even_column(out.view(column.values.dtype), column.step, valid.get(name))
        for (name, column), out in zip(firsts.items(), outs, strict=False)
    }


def value_offsets(column: Column) -> Numbers:
    """Where each row starts in `values`."""
    return column.offsets if column.string_offsets is None else column.string_offsets[column.offsets]
