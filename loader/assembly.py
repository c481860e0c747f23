"""Turns a run's decoded pieces into batches: joins, slices and pads."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from loader.batch import Batch
from loader.plan import Position, Run
from workers.buffers import Allocate, Block, Recycler
from workers.columns import Array, Column, gather
from workers.errors import DataError
from workers.machine import memory_limit
from workers.messages import GEOMETRY, FieldSpec, Piece, Schema
from workers.native import kernels

Output: TypeAlias = Literal["numpy", "torch", "arrow"]

# A field's value for rows start to stop of a run.
Cutter: TypeAlias = Callable[[int, int], Any]

# A slice keeps its whole run in memory, so a column this small, or this small a share, is copied out.
_SMALL_BYTES, _SMALL_SHARE = 1 << 18, 1 / 8

_PADDED_BLOCKS_PER_FIELD = 64


class Delivery(NamedTuple):
    batch: Batch
    after: Position
    rows: int  # that count
    nbytes: int
    skipped: list[tuple[int, DataError]]  # by record number; filler rows aren't among them


class Assembler:
    def __init__(self, schema: Schema, output: Output) -> None:
        self._specs = schema.fields
        self._pictures = schema.pictures
        self._text_fields = frozenset(spec.name for spec in schema.fields if spec.dtype is str)
        self._padded = {spec.name: Recycler(Block, _PADDED_BLOCKS_PER_FIELD) for spec in schema.fields}
        self._joined = Recycler(Block, keep=4 * len(schema.fields) + 1)
        self._convert: Callable[[Batch], Batch] | None = None
        if output == "arrow":
            from loader import arrow

            self._convert = arrow.converted
        elif output == "torch":
            from loader import torch_output

            self._convert = torch_output.converted

    def deliveries(self, run: Run, pieces: list[Piece]) -> Iterator[Delivery]:
        """The run's batches, up to the step that holds a bad record, where it raises."""
        piece = pieces[0] if len(pieces) == 1 else join(pieces, self._joined.allocate)
        small = max(_SMALL_BYTES, _SMALL_SHARE * piece.nbytes)
        row_bytes = piece.nbytes // max(piece.rows, 1)
        columns = piece.columns
        cutters = {spec.name: self._cutter(spec, columns[spec.name], small, run) for spec in self._specs}
        lengths = {spec.name: _lengths(spec, columns[spec.name]) for spec in self._specs if spec.varies}
        valid = {name: column.valid.copy() for name, column in columns.items() if column.valid is not None}
        geometry = {name: columns[name + GEOMETRY].values.reshape(-1, 8) for name in self._pictures}
        padded = [spec.name for spec in self._specs if spec.varies and not spec.is_string]
        faults = deque(sorted((row, error) for row, error in piece.skipped.items() if run.mask[row]))
        run.mask[list(piece.skipped)] = False

        for start, stop, number, pad, carried, global_count, after in run.steps:
            if stop > piece.rows:
                assert piece.error is not None
                raise piece.error
            skipped = []
            while faults and faults[0][0] < stop:
                row, error = faults.popleft()
                skipped.append((int(run.records[row]), error))
            fields = {name: cut(start, stop) for name, cut in cutters.items()}
            batch = Batch(
                fields,
                run.records[start:stop],
                run.mask[start:stop],
                pad,
                carried,
                global_count,
                {name: sizes[start:stop] for name, sizes in lengths.items()},
                {name: flags[start:stop] for name, flags in valid.items()},
                after.epoch,
                number,
                self._text_fields,
                crop={name: each[start:stop, :4].copy() for name, each in geometry.items()},
                scale={name: each[start:stop, 4:6].copy() for name, each in geometry.items()},
                flip={name: each[start:stop, 6:] > 0 for name, each in geometry.items()},
            )
            nbytes = row_bytes * (stop - start) + sum(fields[name].nbytes for name in padded)
            rows = stop - start - pad - len(skipped)
            yield Delivery(self._convert(batch) if self._convert else batch, after, rows, nbytes, skipped)

    def _cutter(self, spec: FieldSpec, column: Column, small: float, run: Run) -> Cutter:
        if spec.is_string:
            return _string_cutter(spec, column)
        if spec.varies:
            return _padding_cutter(spec, column, self._padded[spec.name].allocate, run)
        values = column.values.copy() if column.values.nbytes <= small else column.values
        shape: Any = spec.shape
        rows = values.reshape(len(column), *shape)
        return lambda start, stop: rows[start:stop]


def join(pieces: list[Piece], allocate: Allocate) -> Piece:
    """One piece with the rows in the run's order, up to the first bad record."""
    positions, faults = [], []
    skipped: dict[int, DataError] = {}
    for piece in pieces:
        assert piece.positions is not None
        positions.append(piece.positions[: piece.rows])
        skipped |= {int(piece.positions[row]): error for row, error in piece.skipped.items()}
        if piece.error:
            faults.append((int(piece.positions[piece.rows]), piece.error))
    count, error = min(faults, key=lambda fault: fault[0], default=(sum(map(len, positions)), None))
    rows = np.argsort(np.concatenate(positions))[:count]
    columns = {name: gather([p.columns[name] for p in pieces], rows, allocate) for name in pieces[0].columns}
    return Piece(columns, count, error, skipped=skipped)


def _lengths(spec: FieldSpec, column: Column) -> Array:
    assert column.shapes is not None
    axes = [axis for axis, size in enumerate(spec.shape) if size is None]
    return column.shapes[:, axes[0] if len(axes) == 1 else axes].copy()


def _string_cutter(spec: FieldSpec, column: Column) -> Cutter:
    def cut(start: int, stop: int) -> Any:
        if len(spec.shape) > 1:
            return [column.nested_strings(row, spec.shape, spec.dtype is str) for row in range(start, stop)]
        strings = column.strings(start, stop, as_text=spec.dtype is str)
        if not spec.shape:
            return strings
        bounds = (column.offsets[start : stop + 1] - column.offsets[start]).tolist()
        return list(map(strings.__getitem__, map(slice, bounds, bounds[1:])))

    return cut


def _padding_cutter(spec: FieldSpec, column: Column, allocate: Allocate, run: Run) -> Cutter:
    shapes, dtype = column.shapes, column.values.dtype
    assert shapes is not None
    values, bounds = column.values.view(np.uint8), column.offsets * dtype.itemsize
    fill = np.array([spec.field.pad or 0]).astype(dtype).view(np.uint8)
    limit = memory_limit()

    def cut(start: int, stop: int) -> Any:
        row_shapes = shapes[start:stop]
        shape = row_shapes.max(axis=0).tolist()
        for rule in spec.axis_rules:
            shape[rule.axis] = rule.width(shape[rule.axis])
        size = (stop - start) * math.prod(shape) * dtype.itemsize
        if size > limit:
            largest = run.records[start + row_shapes.max(axis=1).argmax()]
            raise DataError(
                f"padding {stop - start} rows to {tuple(shape)} takes {size:,} bytes, and this machine has "
                f"{limit:,}. Look at data[{largest}], the longest, or lower batch_size.",
                field=spec.name,
            )
        out = allocate(size)
        kernels.pad(
            values[bounds[start] : bounds[stop]], row_shapes, shape, fill, out, spec.field.pad_side == "left"
        )
        return out.view(dtype).reshape(stop - start, *shape)

    return cut
