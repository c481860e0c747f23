"""Keeps a table's narrow columns row by row, so that a shuffled row costs few cache misses."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from workers.columns.buffers import Allocate, Memory
from workers.columns.column import Numbers, even_column
from workers.native import kernels
from workers.schema.conform import Stored
from workers.schema.take import Part, RowBytes, Target
from workers.schema.units import Unit

_FEWEST_COLUMNS, _WIDEST_COLUMN = 4, 64


class Place(NamedTuple):
    number: int
    offset: int
    width: int
    dtype: np.dtype[Any]
    unit: Unit | None


@dataclass(frozen=True, eq=False)
class RowMajor:
    """If any of its columns has nulls, `valid` has a row of flags for each row, in the order of `places`."""

    data: Memory
    stride: int
    places: dict[str, Place]
    layout: bytes  # a digest of the places, which is quicker to compare
    with_nulls: frozenset[str]
    valid: Memory

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.valid.nbytes


def row_major(parts: dict[str, Part], allocate: Allocate) -> tuple[dict[str, Part], RowMajor | None]:
    """The parts, of which those that were moved now look into their new home."""
    dense = [name for name in sorted(parts) if parts[name].is_dense or parts[name].pads_nulls]
    names = [name for name in dense if parts[name].values.width <= _WIDEST_COLUMN]
    columns = [parts[name].values for name in names]
    if len(names) < _FEWEST_COLUMNS or not len(columns[0].data):
        return parts, None
    count, stride = len(columns[0].data) // columns[0].width, sum(column.width for column in columns)
    kernels.interleave([column.data for column in columns], count, data := allocate(count * stride))
    valid = np.ones(len(names), np.uint8)
    if with_nulls := frozenset(name for name in names if parts[name].pads_nulls):
        ones = np.ones(count, np.uint8)
        flags = [parts[name].valid.data if name in with_nulls else ones for name in names]
        kernels.interleave(flags, count, valid := allocate(count * len(names)))
    parts, places, offset = dict(parts), {}, 0
    for number, (name, column) in enumerate(zip(names, columns, strict=True)):
        part, values = parts[name], RowBytes(data[offset:], column.width, stride)
        places[name] = Place(number, offset, column.width, np.dtype(part.item_type), part.unit)
        own_valid = RowBytes(valid[number:], 1, len(names)) if name in with_nulls else part.valid
        parts[name], offset = replace(part, values=values, valid=own_valid), offset + column.width
    layout = hashlib.blake2b(
        ascii(
            [
                (name, *place[1:3], place.dtype.str, place.dtype.num, place.unit)
                for name, place in places.items()
            ]
        ).encode()
    ).digest()
    return parts, RowMajor(data, stride, places, layout, with_nulls, valid)


def take_together(
    tables: Sequence[RowMajor | None],
    sources: Numbers,
    rows: Numbers,
    targets: Mapping[str, Target],
    defaults: Mapping[str, Memory],
    allocate: Allocate,
) -> dict[str, Stored]:
    """Those of the columns that every table has in the same place, and in the type that is wanted.

    A column with nulls is among them only if it has one of the `defaults`, which then takes their place.
    """
    moved = [each for each in tables if each]
    if not moved or len(moved) < len(tables) or any(each.layout != moved[0].layout for each in moved):
        return {}
    with_nulls = frozenset().union(*{each.with_nulls for each in moved})
    places = {
        name: place
        for name, place in moved[0].places.items()
        if name in targets and targets[name][:2] == (place.dtype, place.unit)
    }
    filled = [name for name, place in places.items() if place.width == len(defaults.get(name, ()))]
    places = {
        name: places[name]
        for name in dict.fromkeys([*filled, *(name for name in places if name not in with_nulls)])
    }
    outs = [allocate(len(rows) * place.width) for place in places.values()]
    offsets, widths = [place.offset for place in places.values()], [place.width for place in places.values()]
    kernels.take_rows([each.data for each in moved], moved[0].stride, sources, rows, offsets, widths, outs)
    flags = allocate(len(filled) * len(rows)).reshape(len(filled), len(rows))
    if filled:
        own_rows = rows * np.array([bool(each.with_nulls) for each in moved])[sources]
        numbers, width = [places[name].number for name in filled], len(moved[0].places)
        kernels.take_rows(
            [each.valid for each in moved], width, sources, own_rows, numbers, [1] * len(filled), list(flags)
        )
        kernels.fill_nulls(outs[: len(filled)], flags, [defaults[name] for name in filled])
    valid = dict(zip(filled, flags.view(bool), strict=True))
    return {
        name: Stored(
            even_column(out.view(dtype), width // dtype.itemsize, valid.get(name)),
            has_lists=True,
            is_filled=name in valid,
        )
        for (name, (_, _, width, dtype, _)), out in zip(places.items(), outs, strict=True)
    }
