"""Assembles packed rows, and all that says what is in them. It works out a whole chunk's at once."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from loader.batching import Packed
from loader.plans.lengths import Lengths
from loader.plans.planner import Chunk
from loader.prefetch.collate import Collator, Delivery
from loader.prefetch.mismatches import up_to_other_length
from loader.prefetch.skips import is_sound
from loader.prefetch.slicers import fill_of
from loader.settings import Settings
from workers.columns.column import Array, Column, Flags, Numbers, offsets_of, ranges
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
        slots, edges = _Slots(rows, count), np.arange(len(chunk.steps) + 1) * count
        records, sources = slots.of_segments(rows.reads, -1), self.tree.sources_of(chunk.records)
        index, starts = slots.of_segments(chunk.records[rows.reads], -1), slots.of_segments(rows.starts)
        sizes, source = (
            slots.of_segments(rows.sizes),
            None if sources is None else slots.of_segments(sources[rows.reads], -1),
        )
        pads = np.array([step.pad for step in chunk.steps])
        masks = np.arange(count) < count - pads[:, None]
        opened = (rows.opened[edges[1:] - pads] - rows.opened[edges[:-1]]).tolist()
        spans, items = (rows.bounds[edges] + edges).tolist(), count * self._length
        padding = (items - rows.filled.reshape(-1, count).sum(axis=1)).tolist()
        sequences = _sequences(rows.spans, spans, items)
        for number, (batch, after, _, nbytes, *_) in enumerate(super()._batches(chunk, result, is_shared)):
            own, first = records(number), chunk.steps[number].start
            fields = {
                spec.name: _by_slot(batch[spec.name], own, first, spec.field.pad or 0, spec.dtype is object)
                for spec in self._specs
            }
            fields |= {name: copy(slice(*spans[number : number + 2])) for name, copy in copiers.items()}
            batch._fields = {name: fields[name] for name in self._names}
            for by_name in (batch.lengths, batch.valid, *batch.extras.values()):
                by_name |= {name: _by_slot(values, own, first) for name, values in by_name.items()}
            batch.lengths |= {name: rows.filled[number * count :][:count].copy() for name in copiers}
            batch.index, batch.mask, batch.segment_offsets = index(number), masks[number], starts(number)
            batch.source, (batch.cu_seqlens, batch.max_seqlen) = source and source(number), sequences[number]

            numberings = self._numberings.allocate(8 * items)
            batch.segment_ids, batch.positions = numberings.view(np.int32).reshape(2, count, self._length)
            kernels.number_segments(sizes(number), batch.segment_ids, batch.positions)
            nbytes += numberings.nbytes + sum(fields[name].nbytes for name in copiers)
            yield Delivery(batch, after, opened[number], nbytes, items, padding[number])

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


def _by_slot(values: Any, records: Numbers, first: int, fill: float = 0, are_objects: bool = False) -> Any:
    """`values` are those of a step's records, from the chunk's `first`. An unused slot's record is -1."""
    is_used = records >= 0
    if not isinstance(values, list):
        spread = np.full(records.shape + values.shape[1:], fill, values.dtype)
        spread[is_used] = values[records[is_used] - first]
        return spread
    ends = (is_used * np.arange(1, is_used.shape[1] + 1)).max(axis=1).tolist()
    blank, lines = None if are_objects else type(values[0])(), zip(records.tolist(), ends, strict=True)
    return [[blank if record < 0 else values[record - first] for record in line[:end]] for line, end in lines]


def _sequences(spans: Numbers, edges: list[int], items: int) -> list[tuple[Array, int]]:
    """Each step's `cu_seqlens` and `max_seqlen`, given where its spans start and how many items it has."""
    ends, firsts = offsets_of(spans[spans > 0]), offsets_of(spans > 0)[edges].tolist()
    longest = np.maximum.reduceat(spans, edges[:-1]).tolist()
    return [
        ((ends[firsts[step] : firsts[step + 1] + 1] - step * items).astype(np.int32), most)
        for step, most in enumerate(longest)
    ]


class _Rows:
    """A chunk's packed rows. `spans` are the sizes of each one's segments and then of its padding."""

    def __init__(self, segments: Segments, has_record: Flags, length: int) -> None:
        self.bounds, self.reads, starts, sizes = segments
        self.is_sound = has_record[self.reads]
        self.starts, self.sizes = starts * self.is_sound, sizes * self.is_sound
        self.filled = np.diff(offsets_of(self.sizes)[self.bounds])
        # How many records open before each row.
        self.opened = offsets_of(self.is_sound & (self.starts == 0))[self.bounds]
        self.spans = self.with_padding(self.sizes, length - self.filled)
        self.is_padding = self.with_padding(np.zeros_like(sizes), 1)

    def with_padding(self, by_segment: Numbers, padding: Numbers | int) -> Numbers:
        return np.insert(by_segment, self.bounds[1:], padding)


class _Slots:
    """Each step has a line for each of its rows, with as many slots as any of them has segments.

    A skipped record leaves its slot unused.
    """

    def __init__(self, rows: _Rows, rows_in_step: int) -> None:
        counts = np.diff(rows.bounds)
        starts = offsets_of(np.repeat(counts.reshape(-1, rows_in_step).max(axis=1), rows_in_step))
        self._places, self._is_sound = ranges(starts[:-1], counts), rows.is_sound
        self._edges, self._rows = starts[::rows_in_step].tolist(), rows_in_step

    def of_segments(self, values: Array, fill: int = 0) -> Callable[[int], Array]:
        """Gives a step's lines."""
        spread, edges = np.full(self._edges[-1], fill, values.dtype), self._edges
        spread[self._places] = np.where(self._is_sound, values, fill)
        return lambda step: spread[edges[step] : edges[step + 1]].reshape(self._rows, -1)
