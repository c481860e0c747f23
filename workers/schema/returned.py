"""Keeps what a user's function returns, and makes columns of it."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from workers.columns.buffers import Allocate, Budget
from workers.columns.column import Array, Column, even_column, numbers_column, offsets_of, strings_column
from workers.common.dtypes import is_number_type
from workers.common.errors import ConfigError, RowError
from workers.pickling.values import pickled_value
from workers.schema.casts import cast_row
from workers.schema.conform import UNKNOWN, Stored
from workers.schema.field import ItemType, type_name
from workers.schema.objects import pickles_column
from workers.schema.python_values import as_array
from workers.schema.schema import FieldSpec

_NUMBERS = frozenset({bool, int, float, *(np.dtype(code).type for code in "?bhilBHILefdFD")})
_IMMUTABLE = _NUMBERS | {type(None)}
_AS_OBJECT = "declare it in fields= as Field(dtype=object)"


class _Group(NamedTuple):
    """Some consecutive rows. Each field has a list of their values, or one array of them all."""

    rows: int
    values: Mapping[str, Any]


class Returned:
    """Values are copied as they come, since the function may fill the same memory again for the next row.

    `inputs` are whole columns whose parts the function has been given, and has so far returned as they were.
    """

    def __init__(self, name: str, specs: Sequence[FieldSpec], budget: Budget) -> None:
        self.rows = 0
        self.inputs: dict[str, Array] = {}
        self._name = name
        self._specs = specs
        self._objects = frozenset(spec.name for spec in specs if spec.dtype is object)
        self._defaulted = frozenset(spec.name for spec in specs if spec.default)
        self._budget = budget
        self._groups: list[_Group] = []

    def expect(self, inputs: Mapping[str, Array]) -> None:
        self.inputs = {name: whole for name, whole in inputs.items() if name not in self._objects}

    def copy_of_record(self, given: Any) -> dict[str, Any]:
        if type(given) is not dict:
            self._check_is_dict(given)
        record, objects = dict(given), self._objects
        for name, value in record.items():
            if type(value) not in _IMMUTABLE or name in objects:
                record[name] = self._copy_of(name, value)
        return record

    def copy_of_rows(self, given: Any, rows: int, inputs: Mapping[str, Any]) -> _Group:
        """`inputs` are the parts of `self.inputs` that the function was given, which need no copy."""
        self._check_is_dict(given)
        values = dict(given)
        for name in [name for name, value in values.items() if value is not inputs.get(name, self)]:
            values[name] = self._copy_of_many(name, self._checked_rows(name, values[name], rows))
            self.inputs.pop(name, None)
        for name in self.inputs.keys() - values.keys():
            del self.inputs[name]
        return _Group(rows, values)

    def add_records(self, records: list[dict[str, Any]]) -> None:
        names = dict.fromkeys(records[0] if records else ()) | dict.fromkeys(set().union(*records))
        self.add_rows(_Group(len(records), {name: [each.get(name) for each in records] for name in names}))

    def add_rows(self, group: _Group) -> None:
        self._groups.append(group)
        self.rows += group.rows

    def stored(self, count: int, allocate: Allocate) -> dict[str, Stored]:
        """Of the first rows."""
        groups, start, names = [], 0, {spec.name for spec in self._specs}
        for rows, values in self._groups:
            if (kept := min(rows, count - start)) > 0:
                own = values if kept == rows else {name: each[:kept] for name, each in values.items()}
                for name in own.keys() - names:
                    _refuse_unknown(name, own[name], start)
                groups.append(_Group(kept, own))
            start += rows
        return {
            spec.name: self._passed(spec, count) or _stored(groups, spec, allocate) for spec in self._specs
        }

    def _passed(self, spec: FieldSpec, count: int) -> Stored | None:
        whole = self.inputs.get(spec.name)
        if whole is None or not (whole[:count].size and _fits(whole, spec)):
            return None
        return Stored(even_column(whole[:count].reshape(-1), whole[0].size))

    def _checked_rows(self, name: str, values: Any, rows: int) -> Any:
        is_sized = hasattr(values, "__len__") and not isinstance(values, str | bytes | Mapping)
        if not is_sized or getattr(values, "ndim", None) == 0 or len(values) != rows:
            raise self._error(name, values, "Give a value for each row of the batch.")
        return values

    def _check_is_dict(self, given: Any) -> None:
        if not isinstance(given, Mapping) or not all(issubclass(kind, str) for kind in set(map(type, given))):
            raise RowError(0, f"{self._name} gave {given!r:.80}. Return a dict of the record's fields.")

    def _copy_of_many(self, name: str, values: Any) -> Any:
        is_whole = hasattr(values, "__array__") and name not in self._objects
        if is_whole and (array := as_array(values)) is not None and array.dtype != object:
            self._budget.spend(array.nbytes)
            return array
        is_kept = _IMMUTABLE if name not in self._objects else ()
        return [each if type(each) in is_kept else self._copy_of(name, each) for each in values]

    def _copy_of(self, name: str, value: Any) -> Any:
        if value is None and name in self._defaulted:
            return None
        if name in self._objects:
            self._budget.spend(len(pickled := self._pickled(name, value)))
            return pickled
        if type(value) in (str, bytes):
            self._budget.spend(len(value))
            return value
        is_numbers = type(value) is np.ndarray and value.dtype.kind in "biufc"
        array = value.copy() if is_numbers else self._array(name, value)
        if array is None:
            advice = "Give a number, text, bytes, an array or tensor, or lists of those with one shape"
            raise self._error(name, value, f"{advice}; or {_AS_OBJECT}.")
        self._budget.spend(sum(map(sys.getsizeof, array.flat)) if array.dtype.hasobject else array.nbytes)
        return array

    def _array(self, name: str, value: Any) -> Array | None:
        try:
            return as_array(value)
        except ConfigError as error:
            raise self._error(name, value, str(error)) from None

    def _pickled(self, name: str, value: Any) -> bytes:
        try:
            return pickled_value(value)
        except Exception as error:
            raise self._error(name, value, f"That can't be pickled: {error}. Leave it out.") from None

    def _error(self, name: str, value: Any, advice: str) -> RowError:
        return RowError(0, f"from {self._name}, it is {value!r:.80}. {advice}", name)


def _refuse_unknown(name: Any, values: Any, start: int) -> None:
    for row in [row for row, value in enumerate(values) if value is not None][:1]:
        problem = "wasn't among the results sampled for the schema. Declare it in fields=, with a default."
        raise RowError(start + row, problem, str(name))


def _stored(groups: list[_Group], spec: FieldSpec, allocate: Allocate) -> Stored:
    """Values that are all of the schema's own type take a quicker way to the same result."""
    parts = [values.get(spec.name, [None] * rows) for rows, values in groups]
    if stored := _from_blocks(parts, spec, allocate):
        return stored
    values = [value for part in parts for value in part]
    if spec.dtype is object:
        return Stored(pickles_column(values), is_object=True)
    kinds = set(map(type, values))
    if len(kinds) == 1 and kinds <= _NUMBERS:
        stored = _from_blocks([np.array(values)], spec, allocate) if spec.stored == kinds.pop() else None
    elif kinds == {np.ndarray}:
        stored = _from_arrays(values, spec, allocate)
    elif kinds == {spec.stored} and spec.shape == ():
        texts = [each.encode(errors="surrogatepass") for each in values] if spec.stored is str else values
        stored = Stored(strings_column(texts), is_text=spec.stored is str)
    if stored:
        return stored
    arrays = [each if each is None or type(each) is np.ndarray else _as_array(each) for each in values]
    return stored_arrays(arrays, spec.name, spec.stored, len(spec.shape), allocate)


def _from_blocks(blocks: list[Any], spec: FieldSpec, allocate: Allocate) -> Stored | None:
    """Each has several rows."""
    if not blocks or 0 in spec.shape or not all(_fits(each, spec) for each in blocks):
        return None
    return Stored(even_column(_joined(blocks, blocks[0].dtype, allocate), blocks[0][0].size))


def _fits(block: Any, spec: FieldSpec) -> bool:
    is_numbers = type(block) is np.ndarray and isinstance(spec.stored, np.dtype)
    return is_numbers and block.shape[1:] == spec.shape and block.dtype == spec.stored


def _from_arrays(arrays: list[Array], spec: FieldSpec, allocate: Allocate) -> Stored | None:
    dtype, rank = spec.stored, len(spec.shape)
    if not (isinstance(dtype, np.dtype) and rank) or {(a.dtype, a.ndim) for a in arrays} != {(dtype, rank)}:
        return None
    shapes = np.array(list(map(len, arrays)) if rank == 1 else [each.shape for each in arrays], np.int64)
    column = Column(_joined(arrays, dtype, allocate), offsets_of(shapes.reshape(-1, rank).prod(axis=1)))
    return Stored(column, even_column(shapes.reshape(-1), rank), has_lists=True)


def _joined(arrays: list[Array], dtype: np.dtype[Any], allocate: Allocate) -> Array:
    flat = arrays if arrays[0].ndim == 1 else [each.reshape(-1) for each in arrays]
    joined: Array = allocate(sum(map(len, flat)) * dtype.itemsize).view(dtype)
    return np.concatenate(flat, out=joined)


def _as_array(value: Any) -> Array:
    return np.array(value, object if isinstance(value, str | bytes) else None)


def stored_arrays(
    arrays: Sequence[Array | None], name: str, item_type: ItemType, rank: int, allocate: Allocate
) -> Stored:
    """A row for each array. An empty list fits any type and rank."""
    filled = {row: array for row, array in enumerate(arrays) if array is not None and array.size}
    for row, array in filled.items():
        found = type_of(array)
        if found is object or isinstance(item_type, np.dtype) != isinstance(found, np.dtype):
            problem = f"is {type_name(found)}, but the schema has {type_name(item_type)}"
            raise RowError(row, f"{problem}. Give one type for every record, or {_AS_OBJECT}.", name)
    offsets = offsets_of([0 if array is None else array.size for array in arrays])
    valid = np.array([array is not None for array in arrays], bool)
    empty_shape = (0, *[UNKNOWN] * (rank - 1))
    dims = numbers_column([() if a is None else empty_shape if a.shape == (0,) else a.shape for a in arrays])
    if isinstance(item_type, np.dtype):
        values = allocate(int(offsets[-1]) * item_type.itemsize).view(item_type)
        for row, array in filled.items():
            values[offsets[row] : offsets[row + 1]] = cast_row(array, item_type, row, name)
        return Stored(Column(values, offsets, valid=valid), dims, has_lists=True)
    items = (item for array in filled.values() for item in array.flat)
    encoded = [item.encode(errors="surrogatepass") if isinstance(item, str) else item for item in items]
    column = replace(strings_column(encoded), offsets=offsets, valid=valid)
    return Stored(column, dims, is_text=item_type is str, has_lists=True)


def type_of(array: Array) -> ItemType:
    """`object` for an integer of over 64 bits."""
    if is_number_type(array.dtype):
        return array.dtype.newbyteorder("=")
    return str if isinstance(array.flat[0], str) else bytes if isinstance(array.flat[0], bytes) else object
