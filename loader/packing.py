"""Assembles packed rows.

A *grid* has a line for each row, and a slot in it for each of the row's segments.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from loader.assembly import Assembler, Output
from loader.batch import Batch
from loader.batching import Packed
from loader.cutters import fill_of
from loader.narrowing import spec_of
from loader.plan import Run, Segments
from loader.source import Source
from workers.buffers import Block, Recycler
from workers.columns import Array, Column, Flags, Numbers
from workers.errors import ConfigError
from workers.messages import FieldSpec, Piece, Schema
from workers.native import kernels

_NUMBERINGS_KEPT = 128


def packed_specs(packed: Packed, schema: Schema) -> list[FieldSpec]:
    """The field that rows are packed by, then its companions."""

    def is_packable(spec: FieldSpec) -> bool:
        return not spec.is_string and bool(spec.shape) and None not in spec.shape[1:]

    lead, names = spec_of(schema, packed.field), packed.companions
    if names is None:
        alike = (None, *lead.shape[:1])
        names = tuple(spec.name for spec in schema.fields if is_packable(spec) and spec.shape[0] in alike)
    specs = [spec_of(schema, name) for name in dict.fromkeys((lead.name, *names))]
    for spec in specs:
        if not is_packable(spec):
            raise ConfigError(
                f"batching packs {spec.name!r}, but that is {spec.field}. Only numbers can be packed, along "
                "their first axis, and their other axes must be fixed."
            )
    return specs


class PackingAssembler(Assembler):
    def __init__(self, source: Source, output: Output, packed: Packed, rows: int) -> None:
        super().__init__(source, output, (packed.field, 0))
        self._length = packed.length
        self._rows = rows
        self._packed = packed_specs(packed, source.schema())
        self._names = [spec.name for spec in self._specs]
        self._specs = [spec for spec in self._specs if all(spec is not each for each in self._packed)]
        self._fills = {s.name: fill_of(s, packed.length * _items_per_place(s)) for s in self._packed}
        self._numberings = Recycler(Block, _NUMBERINGS_KEPT)

    def _checked(self, run: Run, piece: Piece) -> Piece:
        piece, (lead, *companions) = super()._checked(run, piece), self._packed
        for spec in companions:
            piece = self._with_planned_lengths(
                run,
                piece,
                spec,
                0,
                lambda length: (
                    f"{lead.name!r} has {length:,}, so they can't be packed alongside. Name those "
                    "that can in Packed's companions=."
                ),
            )
        return piece

    def _batches(self, run: Run, piece: Piece) -> Iterator[tuple[Batch, int, int]]:
        assert run.segments is not None
        is_sound = self._is_sound(run, piece)
        for number, (by_record, _, nbytes) in enumerate(super()._batches(run, piece)):
            is_used, reads, starts, sizes = self._grids(run.segments, number, is_sound)
            by_slot = functools.partial(_by_slot, reads - run.steps[number].start, is_used)
            fields = {spec.name: by_slot(by_record[spec.name], spec.field.pad or 0) for spec in self._specs}
            for spec in self._packed:
                fields[spec.name] = self._packed_rows(spec, piece.columns[spec.name], reads, starts, sizes)
            numberings = self._numberings.allocate(8 * self._rows * self._length)
            segment_ids, positions = numberings.view(np.int32).reshape(2, self._rows, self._length)
            kernels.number_segments(sizes, segment_ids, positions)

            batch, mask = (
                replace(by_record, _fields={})._mapped(by_slot),
                np.arange(self._rows) < self._rows - by_record.pad,
            )
            batch._fields = {name: fields[name] for name in self._names}
            batch.index, batch.mask = by_slot(by_record.index, -1), mask
            batch.source = None if by_record.source is None else by_slot(by_record.source, -1)
            batch.lengths |= {spec.name: sizes.sum(axis=1) for spec in self._packed}
            batch.segment_ids, batch.positions, batch.segment_offsets = segment_ids, positions, starts
            batch.cu_seqlens, batch.max_seqlen = self._sequences(sizes)
            nbytes += numberings.nbytes + sum(fields[spec.name].nbytes for spec in self._packed)
            yield batch, int(np.count_nonzero((is_used & (starts == 0))[mask])), nbytes

    def _grids(
        self, segments: Segments, step: int, is_sound: Flags
    ) -> tuple[Flags, Numbers, Numbers, Numbers]:
        """Which slots are used; and their reads, starts and sizes.

        A skipped record leaves its slot unused.
        """
        bounds = segments.bounds[step * self._rows : (step + 1) * self._rows + 1]
        places = bounds[:-1, None] + np.arange(np.diff(bounds).max())
        is_used = places < bounds[1:, None]
        places = np.minimum(places, bounds[-1] - 1)
        reads = segments.reads[places]
        is_used &= is_sound[reads]
        return is_used, reads, segments.starts[places] * is_used, segments.sizes[places] * is_used

    def _packed_rows(
        self, spec: FieldSpec, column: Column, reads: Numbers, starts: Numbers, sizes: Numbers
    ) -> Array:
        """Each row's segments, and then a stretch of the fill."""
        dtype, fill = column.values.dtype, self._fills[spec.name]
        unit = _items_per_place(spec) * dtype.itemsize
        sources, firsts, counts = np.zeros((3, self._rows, reads.shape[1] + 1), np.int64)
        firsts[:, :-1] = column.offsets[reads] * dtype.itemsize + starts * unit
        sources[:, -1], counts[:, :-1], counts[:, -1] = 1, sizes, self._length - sizes.sum(axis=1)
        out = self._padded[spec.name].allocate(self._rows * len(fill))
        kernels.gather(
            [column.values.view(np.uint8), fill], sources.ravel(), firsts.ravel(), unit * counts.ravel(), out
        )
        rest: Any = spec.shape[1:]
        return out.view(dtype).reshape(self._rows, self._length, *rest)

    def _sequences(self, sizes: Numbers) -> tuple[Array, int]:
        """Over the rows end to end, where a row's padding is a sequence of its own."""
        lengths = np.column_stack([sizes, self._length - sizes.sum(axis=1)]).ravel()
        return np.append(0, np.cumsum(lengths[lengths > 0])).astype(np.int32), int(lengths.max())


def _items_per_place(spec: FieldSpec) -> int:
    return math.prod(size or 0 for size in spec.shape[1:])


def _by_slot(records: Numbers, is_used: Flags, values: Any, fill: float = 0) -> Any:
    """From a value for each record to one for each slot.

    Lists have none for the unused slots at a row's end.
    """
    if isinstance(values, list):
        ends = (is_used * np.arange(1, is_used.shape[1] + 1)).max(axis=1).tolist()
        return [
            [values[record] for record in row[:end]] for row, end in zip(records.tolist(), ends, strict=True)
        ]
    spread = values[records]
    spread[~is_used] = fill
    return spread
