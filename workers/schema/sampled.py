"""Infers a schema from what a user's function returned for a few records."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workers.columns.buffers import Budget, fresh
from workers.columns.column import Array
from workers.schema.conform import Stored
from workers.schema.field import Field, ItemType
from workers.schema.infer import infer_schema
from workers.schema.objects import pickles_column
from workers.schema.returned import Returned, stored_arrays, type_of
from workers.schema.schema import Schema


class Value(NamedTuple):
    """It is an array or, failing that, a pickle. A missing value is neither."""

    array: Array | None = None
    is_list: bool = False
    pickled: bytes | None = None


Record: TypeAlias = dict[str, Value]


class Sample(Returned):
    """For a function whose schema isn't known yet."""

    def __init__(self, name: str, declared: Mapping[str, Field]) -> None:
        super().__init__(name, (), Budget())
        self._declared_objects = {name for name, field in declared.items() if field.dtype is object}

    @property
    def records(self) -> list[Record]:
        return [
            {name: each[row] for name, each in values.items()}
            for rows, values in self._groups
            for row in range(rows)
        ]

    def copy_of_record(self, given: Any) -> Record:
        self._check_is_dict(given)
        return {name: self._copy_of(name, value) for name, value in given.items()}

    def copy_of_rows(self, given: Any, rows: int, inputs: Mapping[str, Any]) -> Any:
        return super().copy_of_rows(given, rows, {})

    def _copy_of_many(self, name: str, values: Any) -> list[Value]:
        return [self._copy_of(name, each) for each in values]

    def _copy_of(self, name: str, value: Any) -> Value:
        if name in self._declared_objects:
            return Value(pickled=self._pickled(name, value))
        if value is None:
            return Value()
        array = self._array(name, value)
        return (
            Value(pickled=self._pickled(name, value))
            if array is None
            else Value(array, isinstance(value, list))
        )


def is_settled(records: Sequence[Record], declared: Mapping[str, Field]) -> bool:
    """Whether the declarations leave nothing that more records could show."""

    def is_declared(name: str, value: Value) -> bool:
        field, array = declared[name], value.array
        if field.dtype is None or array is None:
            return field.dtype is object
        return array.size > 0 and (field.shape is not None or array.ndim == value.is_list)

    is_whole = bool(records) and all(record.keys() == declared.keys() for record in records)
    return is_whole and all(is_declared(*pair) for record in records for pair in record.items())


def infer_sampled(records: Sequence[Record], declared: Mapping[str, Field]) -> Schema:
    fields = {name: Field(name) for record in records for name in record} | dict(declared)
    sample, varying = {}, set()
    for name, field in fields.items():
        values = [record.get(name, Value()) for record in records]
        if field.dtype is object or any(value.pickled for value in values):
            sample[name] = Stored(pickles_column([value.pickled for value in values]), is_object=True)
            continue
        arrays = [value.array for value in values if value.array is not None]
        rank = max((array.ndim for array in arrays), default=len(field.shape or ()))
        sample[name] = stored_arrays(
            [value.array for value in values], name, _type(field, arrays), rank, fresh
        )
        if field.shape is None and rank == 1 and any(value.is_list for value in values):
            varying.add(name)  # a few records can't show that a list's length never changes
    fields |= {name: replace(fields[name], shape=(None,)) for name in varying}
    schema = infer_schema("map", fields, sample, takes_all=True)
    specs = (replace(spec, empty_if_absent=False) if spec.name in varying else spec for spec in schema.fields)
    return replace(schema, fields=tuple(specs))


def _type(field: Field, arrays: list[Array]) -> ItemType:
    types = [type_of(array) for array in arrays if array.size]
    if types and not isinstance(types[0], np.dtype):
        return bytes if isinstance(field.dtype, np.dtype) else types[0]
    if field.dtype is not None:
        return field.dtype.newbyteorder("=") if isinstance(field.dtype, np.dtype) else field.dtype
    return np.result_type(*([each for each in types if isinstance(each, np.dtype)] or [np.dtype(np.int64)]))
