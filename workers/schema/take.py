"""Columns in a form from which rows can be picked across many shards at once, with no Python per row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from workers.columns.buffers import Allocate, Memory, fresh
from workers.columns.column import Array, Column, Flags, Numbers, even_column, first_true, gather, offsets_of
from workers.common.errors import RowError
from workers.native import kernels
from workers.schema.casts import cast_into
from workers.schema.conform import Stored
from workers.schema.field import Field, ItemType, type_name
from workers.schema.units import Unit, recounted


class RowBytes(NamedTuple):
    """Some bytes for each row i: between two `offsets` if it has those, else `width` at `i * stride`."""

    data: Memory
    width: int = 0
    stride: int = 0
    offsets: Numbers | None = None


def row_bytes_of(items: Array, per_row: int | Numbers) -> RowBytes:
    """`per_row` is each row's count of items, or the offsets at which the rows start."""
    data = items.reshape(-1).view(np.uint8)
    if isinstance(per_row, int):
        return RowBytes(data, per_row * items.itemsize, per_row * items.itemsize)
    return RowBytes(data, offsets=per_row * items.itemsize)


def constant(items: Array) -> RowBytes:
    return RowBytes(items.view(np.uint8), items.nbytes)


NOTHING = RowBytes(fresh(0))
_ALL_VALID = constant(np.ones(1, bool))


@dataclass(frozen=True, eq=False)
class Part:
    """One column of some rows. The other fields are as in `Stored`. With no type, it has no values.

    is_all_null: it has rows but no value, so its type may be only its writer's guess.
    problems: why some rows, by number, can't be read.
    pads_nulls: `values` has one number for every row, which means nothing where the row isn't valid.
    is_flat: each row is one list of numbers, so its `dims` say only how many those are.
    """

    item_type: ItemType | None
    values: RowBytes
    dims: RowBytes = NOTHING
    string_sizes: RowBytes = NOTHING
    valid: RowBytes = _ALL_VALID
    gaps: RowBytes = NOTHING
    free_axes: frozenset[int] = frozenset()
    unit: Unit | None = None
    is_all_null: bool = False
    problems: Mapping[int, str] | None = None
    pads_nulls: bool = False
    is_flat: bool = False

    @property
    def is_dense(self) -> bool:
        """Whether it is just numbers, as many in every row, one row after another."""
        is_even = self.values.offsets is None and self.values.stride == self.values.width > 0
        has_no_nulls = self.valid is _ALL_VALID and self.gaps is NOTHING
        return isinstance(self.item_type, np.dtype) and is_even and has_no_nulls and not self.problems

    @property
    def nbytes(self) -> int:
        fields = (self.values, self.dims, self.string_sizes, self.valid, self.gaps)
        return sum(part.nbytes for each in fields for part in (each.data, each.offsets) if part is not None)


ABSENT = Part(None, NOTHING, valid=constant(np.zeros(1, bool)), is_all_null=True)


class Target(NamedTuple):
    """What parts are read as. The flags say whether the user chose it, rather than a sample."""

    item_type: ItemType
    unit: Unit | None = None
    has_given_type: bool = False
    has_given_unit: bool = False


def strings_part(column: Column, item_type: ItemType) -> Part:
    assert column.string_offsets is not None
    values = RowBytes(column.values, offsets=column.string_offsets[column.offsets])
    sizes = row_bytes_of(np.diff(column.string_offsets), column.offsets)
    valid = _ALL_VALID if column.valid is None else row_bytes_of(column.valid, 1)
    is_all_null = len(column) > 0 and not column.offsets[-1]
    return Part(item_type, values, string_sizes=sizes, valid=valid, is_all_null=is_all_null)


def take(
    name: str,
    parts: Sequence[Part],
    sources: Numbers,
    rows: Numbers,
    target: Target,
    allocate: Allocate,
    with_dims: bool = True,
) -> Stored:
    """Row `rows[i]` of `parts[sources[i]]` for each i."""

    def numbers(buffers: list[RowBytes]) -> Column:
        values, sizes = _picked(buffers, sources, rows, fresh)
        return Column(values.view(np.int64), offsets_of(sizes >> 3))

    item_type = target.item_type
    is_plain = not with_dims and all(part.unit == target.unit for part in parts)
    if is_plain and (dense := _dense(parts, sources, rows, item_type, allocate)) is not None:
        return Stored(dense, has_lists=True)
    if is_plain and parts and all(part.is_flat and part.item_type == item_type for part in parts):
        values, sizes = _picked([part.values for part in parts], sources, rows, allocate)
        numbers_type = np.dtype(item_type)
        return Stored(Column(values.view(numbers_type), offsets_of(sizes // numbers_type.itemsize)))
    _raise_problems(name, parts, sources, rows)
    found = [(part.item_type, part.unit, part.is_all_null) for part in parts]
    kind_of = {
        each: _kind(each[0], *each[1:], target) for each in dict.fromkeys(found) if each[0] is not None
    }
    kinds = list(dict.fromkeys(kind_of.values())) or [_Kind(_layout(item_type), target.unit, False)]
    # A part with no type has no values, so it may go with any kind.
    kind_numbers = [0 if each[0] is None else kinds.index(kind_of[each]) for each in found]
    columns, valid, is_kept = [], None, None
    if any(part.valid is not _ALL_VALID for part in parts):
        valid = _picked([part.valid for part in parts], sources, rows, fresh)[0].view(bool)
        is_kept = valid if any(part.pads_nulls for part in parts) else None
    for number, kind in enumerate(kinds):
        own = [part if each == number else ABSENT for part, each in zip(parts, kind_numbers, strict=True)]
        buffers = [part.values for part in own]
        values, sizes = _picked(buffers, sources, rows, allocate if len(kinds) == 1 else fresh, is_kept)
        if isinstance(kind.layout, np.dtype):
            column = Column(values.view(kind.layout), offsets_of(sizes // kind.layout.itemsize))
        else:
            strings = numbers([part.string_sizes for part in own])
            column = Column(values, strings.offsets, offsets_of(strings.values))
        columns.append(_as_target(name, column, kind, target))
    column = columns[0]
    if len(columns) > 1:
        column = gather(columns, np.array(kind_numbers)[sources] * len(rows) + np.arange(len(rows)), allocate)
    if valid is not None:
        column = replace(column, valid=valid)
    has_gaps = any(part.gaps is not NOTHING for part in parts)
    return Stored(
        column,
        dims=numbers([part.dims for part in parts]) if with_dims else None,
        is_text=item_type is str,
        gaps=numbers([part.gaps for part in parts]) if has_gaps else None,
        has_lists=True,
        is_object=item_type is object,
        free_axes=frozenset().union(*(part.free_axes for part in _telling(parts))),
        unit=target.unit,
    )


def _telling(parts: Sequence[Part]) -> Sequence[Part]:
    return [part for part in parts if not part.is_all_null] or parts


def _raise_problems(name: str, parts: Sequence[Part], sources: Numbers, rows: Numbers) -> None:
    if any(part.problems for part in parts):
        for place, (source, row) in enumerate(zip(sources.tolist(), rows.tolist(), strict=True)):
            if problem := (parts[source].problems or {}).get(row):
                raise RowError(place, problem, name)


def _dense(
    parts: Sequence[Part], sources: Numbers, rows: Numbers, item_type: ItemType, allocate: Allocate
) -> Column | None:
    width = parts[0].values.width if parts else 0
    if not isinstance(item_type, np.dtype) or not width:
        return None
    if not all(part.is_dense and (part.values.width, part.item_type) == (width, item_type) for part in parts):
        return None
    out = allocate(len(rows) * width)
    kernels.take_rows([part.values.data for part in parts], width, sources, rows, [0], [width], [out])
    return even_column(out.view(item_type), width // item_type.itemsize)


class _Kind(NamedTuple):
    """Parts of one kind are read together."""

    layout: ItemType
    unit: Unit | None
    is_ignored: bool  # since it has no values, and isn't of the target's type


def _kind(item_type: ItemType, unit: Unit | None, is_all_null: bool, target: Target) -> _Kind:
    layout = _layout(item_type)
    return _Kind(layout, unit, is_all_null and (layout, unit) != (_layout(target.item_type), target.unit))


def _layout(item_type: ItemType) -> ItemType:
    """Text and bytes are laid out alike."""
    return bytes if item_type is str else item_type


def _picked(
    buffers: list[RowBytes], sources: Numbers, rows: Numbers, allocate: Allocate, is_kept: Flags | None = None
) -> tuple[Memory, Numbers]:
    """The rows' bytes, and how many each has."""
    starts, sizes = np.empty((2, len(rows)), np.int64)
    kernels.find_rows([each[1:] for each in buffers], sources, rows, starts, sizes)
    if is_kept is not None:
        sizes *= is_kept
    out = allocate(int(sizes.sum()))
    kernels.gather([each.data for each in buffers], sources, starts, sizes, out)
    return out, sizes


def _as_target(name: str, column: Column, kind: _Kind, target: Target) -> Column:
    """Files may differ in a column's type, so long as no value is changed by it."""
    item_type, count = target.item_type, int(column.offsets[-1])
    if kind.is_ignored or not count:
        if isinstance(item_type, np.dtype):
            return Column(np.zeros(count, item_type), column.offsets)
        return Column(np.zeros(0, np.uint8), column.offsets, np.zeros(count + 1, np.int64))
    found, wanted = (_family(each) for each in (kind.layout, item_type))
    if found != wanted:
        found = str(kind.layout) if found == "numbers" else found
        problem = f"holds {found}, but other files have {type_name(item_type)}"
        advice = f"{Field(name, dtype=object)} takes any type. Or write this file again."
        raise RowError(column.row_of(0), f"{problem}. {advice}", name)
    if not isinstance(item_type, np.dtype):
        return column
    column = recounted(name, column, kind.unit, target.unit, target.has_given_unit)
    if column.values.dtype == item_type:
        return column
    before, values = column.values, np.empty(count, item_type)
    changed = cast_into(values, before)
    if changed is None and before.dtype.kind in "fc" and not target.has_given_type:
        changed = first_true((values != before) & ~np.isnan(before))
    if changed is not None:
        cause = "" if target.has_given_type else ", which is its type in the files sampled for the schema"
        advice = f"Give its Field dtype={before.dtype.name!r}, or another type that holds all files' values."
        problem = f"{before[changed]} does not fit in {item_type}{cause}. {advice}"
        raise RowError(column.row_of(changed), problem, name)
    return replace(column, values=values)


def _family(item_type: ItemType) -> str:
    if isinstance(item_type, np.dtype):
        return "numbers"
    return "nested values" if item_type is object else "text or bytes"
