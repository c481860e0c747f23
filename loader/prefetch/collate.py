"""Turns a chunk's decoded results into batches."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from loader.batch import Batch, converter
from loader.batching import GroupBy
from loader.metrics.sources import Tally
from loader.plans.lengths import Lengths
from loader.plans.planner import Chunk, Position
from loader.prefetch.mismatches import up_to_other_group, up_to_other_length
from loader.prefetch.segments import segment_marker
from loader.prefetch.skips import Skipped, is_sound, with_substitutes
from loader.prefetch.slicers import slicer, varying_sizes
from loader.settings import Settings
from workers.columns.buffers import Block, Recycler, fresh
from workers.columns.column import Column
from workers.ops.base import Op
from workers.protocol.messages import Result
from workers.protocol.results import join
from workers.schema.packed import SEGMENTS, packed_field, segments_name
from workers.schema.schema import FieldSpec, Schema

# A slice keeps its whole chunk in memory, so a column this small, or this small a share, is copied out.
_SMALL_BYTES, _SMALL_SHARE = 1 << 18, 1 / 8

_PADDED_BLOCKS_PER_FIELD = 64
_NUMBERINGS_KEPT = 128


class Delivery(NamedTuple):
    batch: Batch
    after: Position
    records: int  # that count
    nbytes: int
    padded_items: int = 0  # in the fields that are padded, and how many of them are padding
    padding_items: int = 0
    skipped: Sequence[Skipped] = ()  # filler rows aren't among them
    ends_chunk: bool = False  # so the next may be long in coming
    collated: Any = None  # what a collate function made. The batch then has no fields.
    tally: Tally | None = None  # of a stream's sources


def field_kinds(schema: Schema) -> dict[str, frozenset[str]]:
    """The arguments of `Batch` that list the fields of some kind."""
    return {
        "_text_fields": frozenset(spec.name for spec in schema.fields if spec.dtype is str),
        "_object_fields": frozenset(spec.name for spec in schema.fields if spec.dtype is object),
        "_left_padded": frozenset(spec.name for spec in schema.fields if spec.field.pad_side == "left"),
    }


class Collator:
    """`lengths` are those that the plan was made from, if it was."""

    def __init__(self, tree: Op, settings: Settings, lengths: Lengths | None) -> None:
        schema = tree.schema
        self.tree = tree
        self._specs: Sequence[FieldSpec] = schema.fields
        self._settings = settings
        self._lengths = lengths or Lengths(np.arange(0))
        self._kinds: dict[str, Any] = field_kinds(schema)
        self._padded = {spec.name: Recycler(Block, _PADDED_BLOCKS_PER_FIELD) for spec in schema.fields}
        self._joined = Recycler(Block, keep=4 * len(schema.fields) + 1)
        extras = ((name, extra) for name, each in schema.decoded.items() for extra in each)
        self._extras = [(extra.name, name, extra.spec(name)) for name, extra in extras if extra != SEGMENTS]
        self._lead = packed_field(schema)
        self._numberings = Recycler(Block, _NUMBERINGS_KEPT)
        self.convert = converter(settings.output)

    def deliveries(self, chunk: Chunk, results: list[Result]) -> Iterator[Delivery]:
        """The chunk's batches, up to the step that holds a bad record, where it raises."""
        result = self._checked(chunk, join(results, self._joined.allocate))
        filled, result = with_substitutes(chunk, result, self._settings.remedy)
        bad_rows = deque(sorted(row for row in result.skipped if chunk.mask[row]))
        batches = self._batches(filled, result, is_shared=len(results) == 1)
        for step in chunk.steps:
            if step.stop > result.rows:
                assert result.error is not None
                raise result.error
            skipped = []
            while bad_rows and bad_rows[0] < step.stop:
                row = bad_rows.popleft()
                skipped.append(
                    Skipped(int(chunk.records[row]), result.skipped[row], result.substitutes.get(row))
                )
            delivery = next(batches)
            if self.convert:
                delivery = delivery._replace(batch=self.convert(delivery.batch))
            if skipped or step is chunk.steps[-1]:
                delivery = delivery._replace(skipped=skipped, ends_chunk=step is chunk.steps[-1])
            yield delivery

    def _batches(self, chunk: Chunk, result: Result, is_shared: bool) -> Iterator[Delivery]:
        """With a row for each record. `is_shared`: the columns lie in one block of memory."""
        small, columns = max(_SMALL_BYTES, _SMALL_SHARE * result.nbytes) * is_shared, result.columns
        row_bytes, mask = result.nbytes // max(result.rows, 1), chunk.mask & is_sound(chunk, result)
        slicers = {}
        for spec in self._specs:
            column, allocate = columns[spec.name], self._padded[spec.name].allocate
            slicers[spec.name] = slicer(spec, column, chunk, allocate, column.values.nbytes <= small)
        lengths = {spec.name: varying_sizes(spec, columns[spec.name]) for spec in self._specs if spec.varies}
        valid = {name: column.valid.copy() for name, column in columns.items() if column.valid is not None}
        extras = [
            (extra, name, slicer(spec, columns[spec.name], chunk, fresh, is_small=False))
            for extra, name, spec in self._extras
        ]
        padded = {
            s.name: columns[s.name].offsets
            for s in self._specs
            if s.varies and not (s.is_string or s.field.ragged)
        }
        sources, is_whole = self.tree.sources_of(chunk.records), mask.all()
        mark_segments = self._segment_marker(columns)

        for start, stop, number, pad, carried, global_count, after, global_tokens, width in chunk.steps:
            fields = {name: cut(start, stop, width) for name, cut in slicers.items()}
            batch = Batch(
                fields,
                chunk.records[start:stop],
                mask[start:stop],
                pad,
                carried,
                global_count,
                {name: sizes[start:stop] for name, sizes in lengths.items()} if lengths else {},
                {name: flags[start:stop] for name, flags in valid.items()} if valid else {},
                after.epoch,
                number,
                **self._kinds,
            )
            for extra, name, cut in extras:
                batch.extras.setdefault(extra, {})[name] = cut(start, stop, width).copy()
            if global_tokens is not None:
                batch.global_tokens, batch.bucket_key = map(self._lengths.stated, (global_tokens, width))
            if sources is not None:
                batch.source = sources[start:stop]
            nbytes, items, used = row_bytes * (stop - start), 0, 0
            if mark_segments:
                mark_segments(batch, start, stop)
            for name, offsets in padded.items():
                nbytes, items = nbytes + fields[name].nbytes, items + fields[name].size
                used += offsets.item(stop) - offsets.item(start)
            records = stop - start if is_whole else int(np.count_nonzero(batch.mask))
            yield Delivery(batch, after, records, nbytes, items, items - used)

    def _segment_marker(self, columns: dict[str, Column]) -> Callable[[Batch, int, int], None] | None:
        if (lead := self._lead) is None or not (length := lead.shape[0]):
            return None
        names = [spec.name for spec in self._specs if spec.shape[:1] == (length,)]
        return segment_marker(columns[segments_name(lead.name)], length, names, self._numberings.allocate)

    def _checked(self, chunk: Chunk, result: Result) -> Result:
        """Up to the first record that isn't as the plan took it to be."""
        if isinstance(batching := self._settings.batching, GroupBy):
            return up_to_other_group(self.tree, chunk, result, batching.field)
        return up_to_other_length(self.tree, chunk, result, self._lengths.measured)
