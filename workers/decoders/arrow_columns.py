"""Turns Arrow's columns into parts. A struct's members go by dotted names, as a protobuf message's do."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from workers.columns.column import Array, Flags, Numbers, offsets_of
from workers.common.errors import DataError
from workers.common.limits import Limits
from workers.schema.conform import JAGGED, STEP_LENGTHS, UNKNOWN
from workers.schema.take import ABSENT, NOTHING, Part, RowBytes, constant, row_bytes_of

_FLOATS = {"halffloat": "f2", "float": "f4", "double": "f8"}
_TENSOR = "arrow.fixed_shape_tensor"


class _Leaf(NamedTuple):
    column: int
    path: tuple[str, ...]  # the column's name, then a member's at each struct
    numbers: range  # of the Parquet columns to read for it
    lists: int  # how many it lies within
    is_default: bool = True
    is_readable: bool = True


class Leaves:
    """What a schema offers, and which of its columns the wanted names need. With none, the defaults do."""

    def __init__(self, schema: Any, wanted: Collection[str], limits: Limits, path: str | None = None) -> None:
        self._limits, self._path, self._count = limits, path, 0
        found: dict[str, _Leaf] = {}
        for column, field in enumerate(schema):
            for name, leaf in self._below(field.type, _Leaf(column, (field.name,), range(0), 0)):
                if name in found and len(found[name].path) == len(leaf.path):
                    found[name] = leaf._replace(is_readable=False)
                elif name not in found or len(leaf.path) < len(found[name].path):
                    found[name] = leaf
        self.defaults = [name for name, leaf in found.items() if leaf.is_default]
        steps = {name + STEP_LENGTHS: leaf for name, leaf in found.items() if leaf.lists > 1}
        self.names = [*found, *steps]
        wanted = wanted or [*self.defaults, *steps]
        self._values = {name: found[name] for name in wanted if name in found}
        self._steps = {name: steps[name] for name in wanted if name in steps and name not in found}
        for name, leaf in self._values.items():
            if not leaf.is_readable:
                problem = "is a union, or has the name of another column. Name the other columns in fields=."
                raise DataError(problem, path=path, field=name)
        chosen = [*self._values.values(), *self._steps.values()]
        self.columns = sorted({leaf.column for leaf in chosen})
        self.numbers = sorted({number for leaf in chosen for number in leaf.numbers})
        self.leaves_some_out = len(self.columns) < len(schema)

    def parts(self, table: Any) -> dict[str, Part]:
        """`table` has at least the columns that are needed."""
        needed = {leaf.path[0] for leaf in (*self._values.values(), *self._steps.values())}
        columns = {name: _as_one_array(table.column(name)) for name in needed}

        def descent(leaf: _Leaf) -> _Descent:
            return _Descent(columns[leaf.path[0]], leaf.path[1:])

        parts = {name: descent(leaf).values() for name, leaf in self._values.items()}
        return parts | {name: descent(leaf).step_lengths() for name, leaf in self._steps.items()}

    def _below(self, kind: Any, leaf: _Leaf, depth: int = 0) -> Iterator[tuple[str, _Leaf]]:
        import pyarrow as pa

        if depth > self._limits.nesting:
            problem = f"is nested {depth} deep or more, {self._limits.exceeded('nesting')}"
            raise DataError(problem, path=self._path, field=leaf.path[0])
        first = self._count
        if isinstance(kind, pa.BaseExtensionType):  # which Parquet reads only whole
            inner = list(self._below(kind.storage_type, leaf, depth))
            yield from ((name, each._replace(numbers=range(first, self._count))) for name, each in inner)
        elif pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
            yield from self._below(kind.value_type, leaf, depth + 1)
        elif _is_list(kind):
            yield from self._below(kind.field(0).type, leaf._replace(lists=leaf.lists + 1), depth + 1)
        elif pa.types.is_struct(kind):
            # Hugging Face's images and sounds, where the column's own name stands for the bytes.
            is_media = sorted(field.name for field in kind) == ["bytes", "path"]
            is_default = leaf.is_default and not is_media
            for field in kind:
                member = leaf._replace(path=(*leaf.path, field.name), is_default=is_default)
                for name, each in self._below(field.type, member, depth + 1):
                    if is_media and field.name == "bytes":
                        yield ".".join(leaf.path), each._replace(is_default=leaf.is_default)
                    yield name, each
        else:
            self._count += 1
            is_readable = not pa.types.is_union(kind)
            yield ".".join(leaf.path), leaf._replace(numbers=range(first, first + 1), is_readable=is_readable)


class _Descent:
    """Goes down a column to one leaf, and notes each row's share of it, its shape and its nulls."""

    def __init__(self, array: Any, path: tuple[str, ...]) -> None:
        import pyarrow as pa

        self._rows = len(array)
        self._bounds: int | Numbers = 1  # each row's count of the current level's items, or where each starts
        self._dims: list[int | Numbers] = []
        self._valid: Flags | None = None
        self._null_lists: list[Numbers] = []  # the rows that have one within them
        self._steps: tuple[Numbers, int | Numbers] = (np.zeros(0, np.int64), 0)
        while True:
            kind = array.type
            if getattr(kind, "extension_name", None) == _TENSOR:
                array = self._enter_tensor(array.storage, kind.shape, kind.permutation)
            elif isinstance(kind, pa.BaseExtensionType):
                array = array.storage
            elif pa.types.is_dictionary(kind):
                array = array.dictionary_decode()
            elif pa.types.is_run_end_encoded(kind):
                array = _compute().run_end_decode(array)
            elif pa.types.is_map(kind):
                array = array.cast(pa.list_(kind.field(0)))
            elif _is_list(kind):
                array = self._enter_list(array)
            elif pa.types.is_struct(kind):
                array, path = array.flatten()[kind.get_field_index(path[0])], path[1:]
            else:
                break
        self._leaf = array

    def values(self) -> Part:
        import pyarrow as pa

        leaf, gaps = self._leaf, NOTHING
        if pa.types.is_null(leaf.type) and not self._dims:
            return ABSENT
        if not self._dims and leaf.null_count:
            self._valid = _validity(leaf)
            self._bounds = offsets_of(self._valid)
            if _is_string(leaf.type):
                leaf = leaf.cast(pa.large_string() if "string" in str(leaf.type) else pa.large_binary())
            leaf = leaf.drop_null()
        elif leaf.null_count or self._null_lists:
            gaps = self._gaps(np.flatnonzero(~_validity(leaf)))
        if pa.types.is_null(leaf.type):
            part = Part(None, NOTHING)
        elif _is_string(leaf.type):
            part = self._strings(leaf)
        else:
            numbers = _numbers(leaf)
            part = Part(numbers.dtype, row_bytes_of(numbers, self._bounds))
        return self._with_nulls(replace(part, dims=self._shapes(), gaps=gaps))

    def step_lengths(self) -> Part:
        """The length of each innermost list."""
        lengths, bounds = self._steps
        counts = np.diff(self._offsets(bounds))
        if self._valid is not None:
            counts = np.where(self._valid, counts, UNKNOWN)
        return self._with_nulls(Part(lengths.dtype, row_bytes_of(lengths, bounds), row_bytes_of(counts, 1)))

    def _enter_list(self, array: Any) -> Any:
        size = getattr(array.type, "list_size", None)
        lengths = _numbers(_compute().list_value_length(array)).astype(np.int64)
        self._steps = (lengths, self._bounds)
        if array.null_count and not self._dims:
            self._valid = _validity(array)
        elif array.null_count:
            self._null_lists.append(self._rows_of(np.flatnonzero(~_validity(array))))
        if size is not None and not (array.null_count and self._dims):
            self._dims.append(size)
        elif not self._dims:
            self._dims.append(lengths if self._valid is None else np.where(self._valid, lengths, UNKNOWN))
        else:
            self._dims.append(self._common(lengths))
        if size is not None and not array.null_count and isinstance(self._bounds, int):
            self._bounds *= size
        else:
            self._bounds = offsets_of(lengths)[self._offsets(self._bounds)]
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
        sizes = [np.broadcast_to(np.asarray(size, np.int64), self._rows) for size in self._dims]
        return row_bytes_of(np.stack(sizes, axis=1), len(sizes))

    def _with_nulls(self, part: Part) -> Part:
        return part if self._valid is None else replace(part, valid=row_bytes_of(self._valid, 1))

    def _offsets(self, bounds: int | Numbers) -> Numbers:
        return np.arange(self._rows + 1) * bounds if isinstance(bounds, int) else bounds

    def _rows_of(self, items: Numbers) -> Numbers:
        return np.searchsorted(self._offsets(self._bounds), items, side="right") - 1


def _as_one_array(column: Any) -> Any:
    import pyarrow as pa

    if column.num_chunks > 1:
        return column.combine_chunks()
    return column.chunk(0) if column.num_chunks else pa.nulls(0, column.type)


def _compute() -> Any:
    import pyarrow.compute

    return pyarrow.compute


def _is_list(kind: Any) -> bool:
    return str(kind).startswith(("list", "large_list", "fixed_size_list", "map"))


def _is_string(kind: Any) -> bool:
    return "string" in str(kind) or "binary" in str(kind)


def _validity(array: Any) -> Flags:
    return _numbers(array.is_valid())


def _numbers(array: Any) -> Array:
    """With 0 for a null. Times are their counts of the column's unit. pyarrow's own way imports pandas."""
    import pyarrow as pa

    kind = array.type
    if pa.types.is_decimal(kind) and kind.scale <= 0:
        array = array.cast(pa.int64())
    elif pa.types.is_decimal(kind):
        # Through text, since Arrow's own cast may miss the nearest float.
        array = array.cast(pa.large_string()).cast(pa.float64())
    elif pa.types.is_boolean(kind):
        array = array.cast(pa.uint8())
    name = str(array.type)
    dtype = np.dtype(f"i{array.type.byte_width}" if pa.types.is_temporal(kind) else _FLOATS.get(name, name))
    start = array.offset * dtype.itemsize if len(array) else 0
    values = np.frombuffer(array.buffers()[1] or b"", dtype, len(array), start)
    if array.null_count:
        values = np.where(_validity(array), values, dtype.type(0))
    return values.view(bool) if pa.types.is_boolean(kind) else values
