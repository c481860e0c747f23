"""Turns a chunk's decoded results into batches."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from loader.batch import Batch, Output, converter
from loader.datasets.scan_cache import scan_cache_folder
from loader.executors.inline import error_at
from loader.plans.planner import Chunk, Position
from loader.prefetch.slicers import slicer, varying_sizes
from workers.columns.buffers import Block, Recycler
from workers.columns.column import Flags
from workers.common.errors import DataError
from workers.ops.base import Op
from workers.protocol.messages import Result
from workers.protocol.results import join
from workers.schema.schema import FieldSpec, extra_column

# A slice keeps its whole chunk in memory, so a column this small, or this small a share, is copied out.
_SMALL_BYTES, _SMALL_SHARE = 1 << 18, 1 / 8

_PADDED_BLOCKS_PER_FIELD = 64


class Delivery(NamedTuple):
    batch: Batch
    after: Position
    records: int  # that count
    nbytes: int
    padded_items: int  # in the fields that are padded, and how many of them are padding
    padding_items: int
    skipped: Sequence[tuple[int, DataError]] = ()  # by record number; filler rows aren't among them
    ends_chunk: bool = False  # so the next may be long in coming


class Collator:
    """`measured` is the field and axis whose lengths the plan was made from, if it was."""

    def __init__(self, tree: Op, output: Output, measured: tuple[str, int] | None = None) -> None:
        schema = tree.schema
        self._tree = tree
        self._specs: Sequence[FieldSpec] = schema.fields
        self._measured = measured and (schema[measured[0]], measured[1])
        self._text_fields = frozenset(spec.name for spec in schema.fields if spec.dtype is str)
        self._object_fields = frozenset(spec.name for spec in schema.fields if spec.dtype is object)
        self._padded = {spec.name: Recycler(Block, _PADDED_BLOCKS_PER_FIELD) for spec in schema.fields}
        self._joined = Recycler(Block, keep=4 * len(schema.fields) + 1)
        self._convert = converter(output)

    def deliveries(self, chunk: Chunk, results: list[Result]) -> Iterator[Delivery]:
        """The chunk's batches, up to the step that holds a bad record, where it raises."""
        result = self._checked(chunk, join(results, self._joined.allocate))
        bad_rows = deque(sorted((row, error) for row, error in result.skipped.items() if chunk.mask[row]))
        batches = self._batches(chunk, result, is_shared=len(results) == 1)
        for step in chunk.steps:
            if step.stop > result.rows:
                assert result.error is not None
                raise result.error
            skipped = []
            while bad_rows and bad_rows[0][0] < step.stop:
                row, error = bad_rows.popleft()
                skipped.append((int(chunk.records[row]), error))
            delivery = next(batches)
            if self._convert:
                delivery = delivery._replace(batch=self._convert(delivery.batch))
            if skipped or step is chunk.steps[-1]:
                delivery = delivery._replace(skipped=skipped, ends_chunk=step is chunk.steps[-1])
            yield delivery

    def _batches(self, chunk: Chunk, result: Result, is_shared: bool) -> Iterator[Delivery]:
        """With a row for each record. `is_shared`: the columns lie in one block of memory."""
        small, columns = max(_SMALL_BYTES, _SMALL_SHARE * result.nbytes) * is_shared, result.columns
        row_bytes, mask = result.nbytes // max(result.rows, 1), chunk.mask & self._is_sound(chunk, result)
        slicers = {}
        for spec in self._specs:
            column, allocate = columns[spec.name], self._padded[spec.name].allocate
            slicers[spec.name] = slicer(spec, column, chunk, allocate, column.values.nbytes <= small)
        lengths = {spec.name: varying_sizes(spec, columns[spec.name]) for spec in self._specs if spec.varies}
        valid = {name: column.valid.copy() for name, column in columns.items() if column.valid is not None}
        extras = [
            (extra.name, name, columns[extra_column(name, extra.name)].values.reshape(-1, *extra.shape))
            for name, each in self._tree.schema.decoded.items()
            for extra in each
        ]
        padded = {s.name: columns[s.name].offsets for s in self._specs if s.varies and not s.is_string}
        sources, is_whole = self._tree.sources_of(chunk.records), mask.all()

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
                self._text_fields,
                _object_fields=self._object_fields,
            )
            for extra, name, values in extras:
                batch.extras.setdefault(extra, {})[name] = values[start:stop].copy()
            batch.global_tokens, batch.bucket_key = global_tokens, width
            if sources is not None:
                batch.source = sources[start:stop]
            nbytes, items, used = row_bytes * (stop - start), 0, 0
            for name, offsets in padded.items():
                nbytes, items = nbytes + fields[name].nbytes, items + fields[name].size
                used += offsets.item(stop) - offsets.item(start)
            records = stop - start if is_whole else int(np.count_nonzero(batch.mask))
            yield Delivery(batch, after, records, nbytes, items, items - used)

    def _checked(self, chunk: Chunk, result: Result) -> Result:
        def problem(length: int) -> str:
            return (
                f"had {length:,} when the lengths were gathered. If a map makes it, give that a new "
                f"version=, and see that its lengths aren't random. Otherwise delete {scan_cache_folder()}."
            )

        return self._up_to_mismatch(chunk, result, *self._measured, problem) if self._measured else result

    def _up_to_mismatch(
        self, chunk: Chunk, result: Result, spec: FieldSpec, axis: int, problem: Callable[[int], str]
    ) -> Result:
        """Up to the first record whose length isn't the plan's. It isn't to blame, so is never skipped."""
        assert chunk.lengths is not None
        found = result.columns[spec.name].lengths(spec.shape, axis)[: result.rows]
        differs = (found != chunk.lengths[: result.rows]) & self._is_sound(chunk, result)[: result.rows]
        if not differs.any():
            return result
        row = int(differs.argmax())
        text = f"has {found[row]:,} items, but {problem(chunk.lengths[row])}"
        return replace(result, rows=row, error=error_at(self._tree, int(chunk.records[row]), spec.name, text))

    @staticmethod
    def _is_sound(chunk: Chunk, result: Result) -> Flags:
        is_sound = np.ones(len(chunk.records), bool)
        is_sound[list(result.skipped)] = False
        return is_sound
