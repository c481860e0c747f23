"""Assembles packed rows, and all that says what is in them."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from loader.batching import Packed
from loader.plans.lengths import Lengths
from loader.plans.planner import Chunk
from loader.prefetch.collate import Collator, Delivery
from loader.prefetch.mismatches import up_to_other_length
from loader.prefetch.skips import is_sound
from loader.prefetch.slicers import fill_of
from loader.settings import Settings
from workers.columns.column import Array, Column, Flags, Numbers, offsets_of
from workers.common.errors import ConfigError
from workers.native import kernels
from workers.ops.base import Op
from workers.protocol.messages import Result
from workers.schema.packed import Segments, packable_specs
from workers.schema.schema import FieldSpec, Schema


def packed_specs(packed: Packed, schema: Schema) -> list[FieldSpec]:
    """The field that rows are packed by, then its companions."""
    if ragged := [spec.name for spec in schema.fields if spec.field.ragged]:
        raise ConfigError(f"batching is Packed, whose rows can't be ragged. Leave that out of {ragged[0]!r}.")
    return packable_specs(schema, packed.field, packed.companions)


class PackedCollator(Collator):
    def __init__(self, tree: Op, settings: Settings, lengths: Lengths | None, packed: Packed) -> None:
        super().__init__(tree, settings, lengths)
        self._length = packed.length
        self._rows = settings.batch_size
        self._packed = packed_specs(packed, tree.schema)
        self._names = [spec.name for spec in self._specs]
        self._specs = [spec for spec in self._specs if all(spec is not each for each in self._packed)]
        self._fills = {s.name: fill_of(s, packed.length * _items_per_place(s)) for s in self._packed}
        self._lead = None  # rows that were packed before are records like any other

    def _checked(self, chunk: Chunk, result: Result) -> Result:
        result, (lead, *companions) = super()._checked(chunk, result), self._packed

        def problem(length: int) -> str:
            remedy = "Name those that can in Packed's companions=."
            return f"{lead.name!r} has {length:,}, so they can't be packed alongside. {remedy}"

        for spec in companions:
            result = up_to_other_length(self.tree, chunk, result, [(spec.name, 0)], problem)
        return result

    def _batches(self, chunk: Chunk, result: Result, is_shared: bool) -> Iterator[Delivery]:
        assert chunk.segments is not None
        count, rows = self._rows, _Rows(chunk.segments, is_sound(chunk, result), self._length)
        copiers = {spec.name: self._copier(spec, result.columns[spec.name], rows) for spec in self._packed}
        for number, (batch, after, _, nbytes, *_) in enumerate(super()._batches(chunk, result, is_shared)):
            start, stop = number * count, (number + 1) * count
            grid, spans = rows.grid(start, stop, chunk.steps[number].start), rows.spans_of(start, stop)
            fields = {
                spec.name: grid.of_records(batch[spec.name], spec.field.pad or 0, spec.dtype is object)
                for spec in self._specs
            }
            fields |= {name: copy(spans) for name, copy in copiers.items()}
            batch._fields = {name: fields[name] for name in self._names}
            for by_name in (batch.lengths, batch.valid, *batch.extras.values()):
                by_name |= {name: grid.of_records(values) for name, values in by_name.items()}
            batch.lengths |= {name: rows.filled[start:stop].copy() for name in copiers}
            batch.index, batch.mask = grid.of_records(batch.index, -1), np.arange(count) < count - batch.pad
            batch.source = None if batch.source is None else grid.of_records(batch.source, -1)
            batch.segment_offsets = grid.of_segments(rows.starts)

            numberings = self._numberings.allocate(8 * count * self._length)
            batch.segment_ids, batch.positions = numberings.view(np.int32).reshape(2, count, self._length)
            kernels.number_segments(grid.of_segments(rows.sizes), batch.segment_ids, batch.positions)
            sequences = rows.spans[spans]
            batch.cu_seqlens = offsets_of(sequences[sequences > 0]).astype(np.int32)
            batch.max_seqlen = int(sequences.max())
            nbytes += numberings.nbytes + sum(fields[name].nbytes for name in copiers)
            records, items = int(rows.opened[stop - batch.pad] - rows.opened[start]), count * self._length
            yield Delivery(batch, after, records, nbytes, items, items - int(rows.filled[start:stop].sum()))

    def _copier(self, spec: FieldSpec, column: Column, rows: "_Rows") -> Callable[[slice], Array]:
        dtype, fill, allocate = column.values.dtype, self._fills[spec.name], self._padded[spec.name].allocate
        unit, sources = _items_per_place(spec) * dtype.itemsize, [column.values.view(np.uint8), fill]
        # The column ends early at a bad record, whose step is never reached.
        firsts = column.offsets.take(rows.reads, mode="clip") * dtype.itemsize + rows.starts * unit
        firsts, sizes = rows.with_padding(firsts, 0), rows.spans * unit
        shape: Any = (self._rows, self._length, *spec.shape[1:])

        def copy(spans: slice) -> Array:
            out = allocate(self._rows * len(fill))
            kernels.gather(sources, rows.is_padding[spans], firsts[spans], sizes[spans], out)
            return out.view(dtype).reshape(shape)

        return copy


def _items_per_place(spec: FieldSpec) -> int:
    return math.prod(size or 0 for size in spec.shape[1:])


class _Grid(NamedTuple):
    """A line for each of a step's rows, with a slot for each segment.

    A skipped record leaves its slot unused.
    """

    is_used: Flags
    segments: Numbers  # of the chunk, for the used slots
    records: Numbers  # of the step, likewise

    def of_segments(self, values: Numbers) -> Numbers:
        return self._spread(values[self.segments], 0)

    def of_records(self, values: Any, fill: float = 0, are_objects: bool = False) -> Any:
        if not isinstance(values, list):
            return self._spread(values[self.records], fill)
        ends = (self.is_used * np.arange(1, self.is_used.shape[1] + 1)).max(axis=1).tolist()
        lines = zip(self._spread(self.records, -1).tolist(), ends, strict=True)
        blank = None if are_objects else type(values[0])()
        return [[blank if record < 0 else values[record] for record in line[:end]] for line, end in lines]

    def _spread(self, values: Array, fill: float) -> Array:
        spread = np.full(self.is_used.shape + values.shape[1:], fill, values.dtype)
        spread[self.is_used] = values
        return spread


class _Rows:
    """A chunk's packed rows. `spans` are the sizes of each one's segments and then of its padding."""

    def __init__(self, segments: Segments, has_record: Flags, length: int) -> None:
        self._bounds, self.reads, starts, sizes = segments
        self._counts, self._is_sound = np.diff(self._bounds), has_record[self.reads]
        self.starts, self.sizes = starts * self._is_sound, sizes * self._is_sound
        self.filled = np.diff(offsets_of(self.sizes)[self._bounds])
        # How many records open before each row.
        self.opened = offsets_of(self._is_sound & (self.starts == 0))[self._bounds]
        self.spans = self.with_padding(self.sizes, length - self.filled)
        self.is_padding = self.with_padding(np.zeros_like(sizes), 1)

    def with_padding(self, by_segment: Numbers, padding: Numbers | int) -> Numbers:
        return np.insert(by_segment, self._bounds[1:], padding)

    def spans_of(self, start: int, stop: int) -> slice:
        return slice(self._bounds[start] + start, self._bounds[stop] + stop)

    def grid(self, start: int, stop: int, first_read: int) -> _Grid:
        counts, first = self._counts[start:stop], self._bounds[start]
        is_used = np.arange(counts.max()) < counts[:, None]
        is_used[is_used.copy()] = are_sound = self._is_sound[first : self._bounds[stop]]
        segments = first + are_sound.nonzero()[0]
        return _Grid(is_used, segments, self.reads[segments] - first_read)
