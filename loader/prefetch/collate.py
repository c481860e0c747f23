"""Turns a run's decoded pieces into batches."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from loader.batch import Batch, Output, converter
from loader.datasets.base import Source
from loader.datasets.narrowing import spec_of
from loader.datasets.scan_cache import census_folder
from loader.plans.planner import Position, Run
from loader.prefetch.slicers import cutter, varying_sizes
from workers.columns.buffers import Block, Recycler
from workers.columns.column import Flags
from workers.common.errors import DataError
from workers.protocol.messages import Piece
from workers.protocol.results import join
from workers.schema.schema import GEOMETRY, FieldSpec

# A slice keeps its whole run in memory, so a column this small, or this small a share, is copied out.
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
    ends_run: bool = False  # so the next may be long in coming


class Assembler:
    """`measured` is the field and axis whose lengths the plan was made from, if it was."""

    def __init__(self, source: Source, output: Output, measured: tuple[str, int] | None = None) -> None:
        schema = source.schema()
        self._source = source
        self._specs: Sequence[FieldSpec] = schema.fields
        self._measured = measured and (spec_of(schema, measured[0]), measured[1])
        self._pictures = schema.pictures
        self._text_fields = frozenset(spec.name for spec in schema.fields if spec.dtype is str)
        self._padded = {spec.name: Recycler(Block, _PADDED_BLOCKS_PER_FIELD) for spec in schema.fields}
        self._joined = Recycler(Block, keep=4 * len(schema.fields) + 1)
        self._convert = converter(output)

    def deliveries(self, run: Run, pieces: list[Piece]) -> Iterator[Delivery]:
        """The run's batches, up to the step that holds a bad record, where it raises."""
        piece = self._checked(run, join(pieces, self._joined.allocate))
        faults = deque(sorted((row, error) for row, error in piece.skipped.items() if run.mask[row]))
        batches = self._batches(run, piece, is_shared=len(pieces) == 1)
        for step in run.steps:
            if step.stop > piece.rows:
                assert piece.error is not None
                raise piece.error
            skipped = []
            while faults and faults[0][0] < step.stop:
                row, error = faults.popleft()
                skipped.append((int(run.records[row]), error))
            delivery = next(batches)
            if self._convert:
                delivery = delivery._replace(batch=self._convert(delivery.batch))
            ends_run = step is run.steps[-1]
            yield delivery._replace(skipped=skipped, ends_run=ends_run) if skipped or ends_run else delivery

    def _batches(self, run: Run, piece: Piece, is_shared: bool) -> Iterator[Delivery]:
        """With a row for each record. `is_shared`: the columns lie in one block of memory."""
        small, columns = max(_SMALL_BYTES, _SMALL_SHARE * piece.nbytes) * is_shared, piece.columns
        row_bytes, mask = piece.nbytes // max(piece.rows, 1), run.mask & self._is_sound(run, piece)
        cutters = {
            spec.name: cutter(
                spec, column, run, self._padded[spec.name].allocate, column.values.nbytes <= small
            )
            for spec in self._specs
            for column in [columns[spec.name]]
        }
        lengths = {spec.name: varying_sizes(spec, columns[spec.name]) for spec in self._specs if spec.varies}
        valid = {name: column.valid.copy() for name, column in columns.items() if column.valid is not None}
        geometry = {name: columns[name + GEOMETRY].values.reshape(-1, 8) for name in self._pictures}
        padded = {s.name: columns[s.name].offsets for s in self._specs if s.varies and not s.is_string}
        sources, is_whole = self._source.sources_of(run.records), mask.all()

        for start, stop, number, pad, carried, global_count, after, global_tokens, width in run.steps:
            fields = {name: cut(start, stop, width) for name, cut in cutters.items()}
            batch = Batch(
                fields,
                run.records[start:stop],
                mask[start:stop],
                pad,
                carried,
                global_count,
                {name: sizes[start:stop] for name, sizes in lengths.items()} if lengths else {},
                {name: flags[start:stop] for name, flags in valid.items()} if valid else {},
                after.epoch,
                number,
                self._text_fields,
            )
            for name, each in geometry.items():
                batch.crop[name], batch.scale[name] = (
                    each[start:stop, :4].copy(),
                    each[start:stop, 4:6].copy(),
                )
                batch.flip[name] = each[start:stop, 6:] > 0
            batch.global_tokens, batch.bucket_key = global_tokens, width
            if sources is not None:
                batch.source = sources[start:stop]
            nbytes, items, used = row_bytes * (stop - start), 0, 0
            for name, offsets in padded.items():
                nbytes, items = nbytes + fields[name].nbytes, items + fields[name].size
                used += offsets.item(stop) - offsets.item(start)
            records = stop - start if is_whole else int(np.count_nonzero(batch.mask))
            yield Delivery(batch, after, records, nbytes, items, items - used)

    def _checked(self, run: Run, piece: Piece) -> Piece:
        if not self._measured:
            return piece
        return self._with_planned_lengths(
            run,
            piece,
            *self._measured,
            lambda length: (
                f"had {length:,} when the lengths were gathered. If a map makes it, give that a new "
                f"version=, and see that its lengths aren't random. Otherwise delete {census_folder()}."
            ),
        )

    def _with_planned_lengths(
        self, run: Run, piece: Piece, spec: FieldSpec, axis: int, problem: Callable[[int], str]
    ) -> Piece:
        """Up to the first record that has another. That is never skipped, since the record isn't to blame."""
        assert run.lengths is not None
        found = piece.columns[spec.name].lengths(spec.shape, axis)[: piece.rows]
        differs = (found != run.lengths[: piece.rows]) & self._is_sound(run, piece)[: piece.rows]
        if not differs.any():
            return piece
        row = int(differs.argmax())
        error = self._source.blame(
            int(run.records[row]), f"has {found[row]:,} items, but {problem(run.lengths[row])}"
        )
        error.field = spec.name
        return replace(piece, rows=row, error=error)

    @staticmethod
    def _is_sound(run: Run, piece: Piece) -> Flags:
        is_sound = np.ones(len(run.records), bool)
        is_sound[list(piece.skipped)] = False
        return is_sound
