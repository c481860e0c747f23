"""Gives a batch of rows that the workers packed all that says where its documents lie."""

from collections.abc import Callable

import numpy as np

from loader.batch import Batch
from workers.columns.buffers import Allocate
from workers.columns.column import Column, offsets_of
from workers.native import kernels
from workers.schema.packed import filled_lengths


def segment_marker(
    segments: Column, length: int, names: list[str], allocate: Allocate
) -> Callable[[Batch, int, int], None]:
    """For a chunk's batches, each given with its rows there. `names` are the fields that are packed."""
    bounds, filled = segments.offsets // 2, filled_lengths(segments)
    counts = np.diff(bounds)
    grids = np.zeros((2, len(counts), max(counts.max(initial=0), 1)), np.int64)
    grids[:, np.arange(grids.shape[2]) < counts[:, None]] = segments.values.reshape(-1, 2).T
    # A row's padding counts as a sequence.
    spans = np.insert(segments.values[::2], bounds[1:], length - filled)
    sequences, firsts = spans[spans > 0], offsets_of(counts + (filled < length)).tolist()
    ends, listed = offsets_of(sequences), counts.tolist()

    def mark(batch: Batch, start: int, stop: int) -> None:
        numberings = allocate(8 * (stop - start) * length).view(np.int32).reshape(2, stop - start, length)
        batch.segment_ids, batch.positions = numberings
        kernels.number_segments(grids[0, start:stop], batch.segment_ids, batch.positions)
        batch.segment_offsets = grids[1, start:stop, : max(listed[start:stop])].copy()
        batch.cu_seqlens = (ends[firsts[start] : firsts[stop] + 1] - start * length).astype(np.int32)
        batch.max_seqlen = int(sequences[firsts[start] : firsts[stop]].max())
        batch.lengths |= {name: filled[start:stop].copy() for name in names}

    return mark
