"""Keeps a table's narrow columns row by row, so that a shuffled row costs few cache misses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from workers.columns.buffers import Allocate, Memory, fresh
from workers.columns.column import Numbers, even_column
from workers.native import kernels
from workers.schema.conform import Stored
from workers.schema.take import Part, RowBytes, Target
from workers.schema.units import Unit

_FEWEST_COLUMNS, _WIDEST_COLUMN = 4, 64


class Place(NamedTuple):
    offset: int
    width: int
    dtype: np.dtype[Any]
    unit: Unit | None


@dataclass(frozen=True, eq=False)
class RowMajor:
    data: Memory
    stride: int
    places: dict[str, Place]


def row_major(parts: dict[str, Part]) -> tuple[dict[str, Part], RowMajor | None]:
    """The parts, of which those that were moved now look into their new home."""
    dense = [name for name in sorted(parts) if parts[name].is_dense]
    names = [name for name in dense if parts[name].values.width <= _WIDEST_COLUMN]
    columns = [parts[name].values for name in names]
    if len(names) < _FEWEST_COLUMNS or not len(columns[0].data):
        return parts, None
    count, stride = len(columns[0].data) // columns[0].width, sum(column.width for column in columns)
    kernels.interleave([column.data for column in columns], count, data := fresh(count * stride))
    parts, places, offset = dict(parts), {}, 0
    for name, column in zip(names, columns, strict=True):
        places[name] = Place(offset, column.width, np.dtype(parts[name].item_type), parts[name].unit)
        parts[name] = replace(parts[name], values=RowBytes(data[offset:], column.width, stride))
        offset += column.width
    return parts, RowMajor(data, stride, places)


def take_together(
    tables: Sequence[RowMajor | None],
    sources: Numbers,
    rows: Numbers,
    targets: Mapping[str, Target],
    allocate: Allocate,
) -> dict[str, Stored]:
    """Those of the columns that every table has in the same place, and in the type that is wanted."""
    first = tables[0] if tables else None
    if first is None or any(each is None or each.places != first.places for each in tables):
        return {}
    places = {
        name: place
        for name, place in first.places.items()
        if name in targets and targets[name][:2] == (place.dtype, place.unit)
    }
    outs = [allocate(len(rows) * place.width) for place in places.values()]
    offsets, widths = [place.offset for place in places.values()], [place.width for place in places.values()]
    data = [each.data for each in tables if each]
    kernels.take_rows(data, first.stride, sources, rows, offsets, widths, outs)
    return {
        name: Stored(even_column(out.view(dtype), width // dtype.itemsize), has_lists=True)
        for (name, (_, width, dtype, _)), out in zip(places.items(), outs, strict=True)
    }
