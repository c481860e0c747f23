"""What a user's function returns, as a schema and as stored values."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Array, Column, numbers_column, offsets_of, strings_column
from workers.common.errors import RowError
from workers.schema.casts import cast_row
from workers.schema.conform import UNKNOWN, Stored
from workers.schema.field import Field, ItemType, type_name
from workers.schema.infer import infer_schema
from workers.schema.schema import FieldSpec, Schema

# For one record: each value as an array, and whether it was given as a list.
Returned: TypeAlias = dict[str, tuple[Array | None, bool]]


def returned_bytes(record: Returned) -> int:
    arrays = (array for array, _ in record.values() if array is not None)
    return sum(sum(map(sys.getsizeof, each.flat)) if each.dtype.hasobject else each.nbytes for each in arrays)


def infer_returned(returned: Sequence[Returned], declared: Mapping[str, Field]) -> Schema:
    fields = {name: Field(name) for record in returned for name in record} | dict(declared)
    sample, varying = {}, set()
    for name, field in fields.items():
        given = [record[name] for record in returned if name in record]
        arrays = [array for array, _ in given if array is not None]
        rank = max((array.ndim for array in arrays), default=len(field.shape or ()))
        sample[name] = _stored(returned, name, _type_for(field, arrays), rank, fresh)
        if field.shape is None and rank == 1 and any(is_list for _, is_list in given):
            varying.add(name)  # a few records can't show that a list's length never changes
    fields |= {name: replace(fields[name], shape=(None,)) for name in varying}
    schema = infer_schema("map", fields, sample, takes_all=True)
    specs = (replace(spec, empty_if_absent=False) if spec.name in varying else spec for spec in schema.fields)
    return replace(schema, fields=tuple(specs))


def stored_returned(
    returned: Sequence[Returned], specs: Sequence[FieldSpec], allocate: Allocate
) -> dict[str, Stored]:
    names = {spec.name for spec in specs}
    for row, record in enumerate(returned):
        for name in record.keys() - names:
            advice = "Declare it in map's fields=, with a default."
            raise RowError(row, f"wasn't among the results sampled for the schema. {advice}", name)
    return {spec.name: _stored(returned, spec.name, spec.stored, len(spec.shape), allocate) for spec in specs}


def _stored(
    returned: Sequence[Returned], name: str, item_type: ItemType, rank: int, allocate: Allocate
) -> Stored:
    """A row for each record. An empty list fits any type and rank."""
    arrays = [record.get(name, (None,))[0] for record in returned]
    filled = {row: array for row, array in enumerate(arrays) if array is not None and array.size}
    for row, array in filled.items():
        if isinstance(item_type, np.dtype) == (array.dtype == object):
            problem = f"is {type_name(_type_of(array))}, but the schema has {type_name(item_type)}"
            raise RowError(row, f"{problem}. Give one type for every record.", name)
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


def _type_of(array: Array) -> ItemType:
    if array.dtype != object:
        return array.dtype.newbyteorder("=")
    return str if isinstance(array.flat[0], str) else bytes


def _type_for(field: Field, arrays: list[Array]) -> ItemType:
    types = [_type_of(array) for array in arrays if array.size]
    if types and not isinstance(types[0], np.dtype):
        return bytes if isinstance(field.dtype, np.dtype) else types[0]
    if field.dtype is not None:
        return field.dtype.newbyteorder("=") if isinstance(field.dtype, np.dtype) else field.dtype
    return np.result_type(*([each for each in types if isinstance(each, np.dtype)] or [np.dtype(np.int64)]))
