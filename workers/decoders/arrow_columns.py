"""Turns the values at one leaf of an Arrow column into a part."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from workers.columns.column import Flags, Numbers, offsets_of
from workers.decoders.arrow_numbers import (
    decimals,
    interval_lists,
    is_compound_interval,
    numbers,
    stored_numbers,
    validity,
)
from workers.decoders.arrow_types import (
    TENSOR,
    compute,
    decoded,
    is_encoded,
    is_list,
    is_string,
    unit_of,
    widened,
)
from workers.decoders.nested_names import Path
from workers.schema.conform import JAGGED, UNKNOWN
from workers.schema.take import ABSENT, NOTHING, Part, RowBytes, constant, row_bytes_of


class Descent:
    """Goes down a column to one leaf, and notes each row's share of it, its shape and its nulls."""

    def __init__(self, array: Any, path: Path) -> None:
        import pyarrow as pa

        self._rows = len(array)
        self._bounds: int | Numbers = 1  # each row's count of the current level's items, or where each starts
        self._dims: list[int | Numbers] = []
        self._valid: Flags | None = None
        self._null_lists: list[Numbers] = []  # the rows that have one within them
        self._steps: tuple[Numbers, int | Numbers] = (np.zeros(0, np.int64), 0)
        self._unsized_axes: list[int] = []  # the lists whose type states no size
        self._free_axes: list[int] = []  # those of them that hold structs
        while True:
            kind = array.type
            if getattr(kind, "extension_name", None) == TENSOR:
                array = self._enter_tensor(array.storage, kind.shape, kind.permutation)
            elif isinstance(kind, pa.BaseExtensionType):
                array = array.storage
            elif is_encoded(kind):
                array = decoded(array)
            elif is_compound_interval(kind):
                array = interval_lists(array)
            elif pa.types.is_map(kind):
                array = array.cast(pa.list_(kind.field(0)))
            elif is_list(kind):
                array = self._enter_list(array)
            elif pa.types.is_struct(kind) and path:
                self._free_axes = list(self._unsized_axes)
                array, path = array.flatten()[kind.get_field_index(path[0])], path[1:]
            else:
                break
        self._leaf = array

    def values(self, asked: str = "") -> Part:
        """`asked` is the type of number that a decimal is wanted as, if any."""
        import pyarrow as pa

        leaf, gaps = self._leaf, NOTHING
        if pa.types.is_null(leaf.type):
            if not self._dims:
                return ABSENT
            leaf = pa.nulls(len(leaf), pa.large_string())
        is_all_null = self._rows > 0 and leaf.null_count == len(leaf)
        if (
            not self._dims
            and leaf.null_count
            and (pa.types.is_integer(leaf.type) or pa.types.is_floating(leaf.type))
        ):
            values, valid = stored_numbers(leaf), row_bytes_of(validity(leaf), 1)
            return Part(
                values.dtype,
                row_bytes_of(values, 1),
                self._shapes(),
                valid=valid,
                is_all_null=is_all_null,
                pads_nulls=True,
            )
        if not self._dims and leaf.null_count:
            self._valid = validity(leaf)
            self._bounds = offsets_of(self._valid)
        elif leaf.null_count or self._null_lists:
            gaps = self._gaps(np.flatnonzero(~validity(leaf)))
        drops_nulls = not self._dims and leaf.null_count > 0
        if is_string(leaf.type):
            part = self._strings(widened(leaf).drop_null() if drops_nulls else leaf)
        else:
            part = self._numbers(leaf, asked, drops_nulls)
        free_axes = frozenset(self._free_axes if isinstance(part.item_type, np.dtype) else self._unsized_axes)
        is_sound = gaps is NOTHING and self._valid is None and not part.problems
        is_flat = is_sound and len(self._dims) == 1 and isinstance(part.item_type, np.dtype)
        part = replace(
            part,
            dims=self._shapes(),
            gaps=gaps,
            free_axes=free_axes,
            is_all_null=is_all_null,
            is_flat=is_flat,
        )
        return self._with_nulls(part)

    def step_lengths(self) -> Part:
        """The length of each innermost list."""
        lengths, bounds = self._steps
        counts = np.diff(self._offsets(bounds))
        if self._valid is not None:
            counts = np.where(self._valid, counts, UNKNOWN)
        values, dims = row_bytes_of(lengths, bounds), row_bytes_of(counts, 1)
        return self._with_nulls(Part(lengths.dtype, values, dims, free_axes=frozenset(self._free_axes)))

    def _enter_list(self, array: Any) -> Any:
        size = getattr(array.type, "list_size", None)
        lengths = numbers(compute().list_value_length(array)).astype(np.int64)
        self._steps = (lengths, self._bounds)
        if size is None:
            self._unsized_axes.append(len(self._dims))
        if array.null_count and not self._dims:
            self._valid = validity(array)
        elif array.null_count:
            self._null_lists.append(self._rows_of(np.flatnonzero(~validity(array))))
        if size is not None and not (array.null_count and self._dims):
            self._dims.append(size)
        elif not self._dims:
            self._dims.append(lengths if self._valid is None else np.where(self._valid, lengths, UNKNOWN))
        else:
            self._dims.append(self._common(lengths))
        if size is not None and not array.null_count and isinstance(self._bounds, int):
            self._bounds *= size
        else:
            offsets, is_top = offsets_of(lengths), isinstance(self._bounds, int) and self._bounds == 1
            self._bounds = offsets if is_top else offsets[self._offsets(self._bounds)]
        return array.flatten()

    def _enter_tensor(self, storage: Any, shape: list[int], permutation: list[int] | None) -> Any:
        values, order = self._enter_list(storage), permutation or range(len(shape))
        flat = self._dims.pop()
        self._dims += [
            shape[axis] if isinstance(flat, int) else np.where(flat > 0, shape[axis], flat) for axis in order
        ]
        if list(order) == sorted(order) or not math.prod(shape):
            return values
        places = np.arange(len(values)).reshape(-1, *shape).transpose(0, *(axis + 1 for axis in order))
        return values.take(places.reshape(-1))

    def _common(self, lengths: Numbers) -> Numbers:
        """For each row, the length that its lists at this level share."""
        offsets = self._offsets(self._bounds)
        has_some = offsets[1:] > offsets[:-1]
        least, most = (each.reduceat(lengths, offsets[:-1][has_some]) for each in (np.minimum, np.maximum))
        common = np.full(self._rows, UNKNOWN, np.int64)
        common[has_some] = np.where(least == most, most, JAGGED)
        return common

    def _numbers(self, leaf: Any, asked: str, drops_nulls: bool) -> Part:
        import pyarrow as pa

        values, problems = decimals(leaf, asked) if pa.types.is_decimal(leaf.type) else (numbers(leaf), {})
        if drops_nulls:
            values = values[self._valid]
        elif problems:
            rows = self._rows_of(np.array(list(problems))).tolist()
            problems = dict(zip(rows, problems.values(), strict=True))
        buffer = row_bytes_of(values, self._bounds)
        return Part(values.dtype, buffer, unit=unit_of(leaf.type), problems=problems or None)

    def _strings(self, leaf: Any) -> Part:
        import pyarrow as pa

        item_type = str if "string" in str(leaf.type) else bytes
        _, ends, data = (leaf := leaf.cast(pa.large_binary())).buffers()
        offsets = np.zeros(1, np.int64)
        if len(leaf):
            offsets = np.frombuffer(ends, np.int64, len(leaf) + 1, 8 * leaf.offset)
        values = RowBytes(np.frombuffer(data or b"", np.uint8), offsets=offsets[self._offsets(self._bounds)])
        return Part(item_type, values, string_sizes=row_bytes_of(np.diff(offsets), self._bounds))

    def _gaps(self, items: Numbers) -> RowBytes:
        rows = self._rows_of(items)
        places = items - self._offsets(self._bounds)[rows]
        places = np.concatenate([places, *(np.full(len(each), -1) for each in self._null_lists)])
        rows = np.concatenate([rows, *self._null_lists])
        offsets = offsets_of(np.bincount(rows, minlength=self._rows))
        return row_bytes_of(places[np.argsort(rows, kind="stable")], offsets)

    def _shapes(self) -> RowBytes:
        if all(isinstance(size, int) for size in self._dims):
            return constant(np.array(self._dims, np.int64))
        if len(self._dims) == 1:
            return row_bytes_of(np.asarray(self._dims[0], np.int64), 1)
        sizes = [np.broadcast_to(np.asarray(size, np.int64), self._rows) for size in self._dims]
        return row_bytes_of(np.stack(sizes, axis=1), len(sizes))

    def _with_nulls(self, part: Part) -> Part:
        return part if self._valid is None else replace(part, valid=row_bytes_of(self._valid, 1))

    def _offsets(self, bounds: int | Numbers) -> Numbers:
        return np.arange(self._rows + 1) * bounds if isinstance(bounds, int) else bounds

    def _rows_of(self, items: Numbers) -> Numbers:
        return np.searchsorted(self._offsets(self._bounds), items, side="right") - 1
