"""Gives a batch of rows that the workers packed all that says where its documents lie."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from loader.batch import Batch, defer_segments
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

    def outputs(start: int, stop: int) -> tuple[Any, ...]:
        ids, positions = allocate(8 * (stop - start) * length).view(np.int32).reshape(2, stop - start, length)
        kernels.number_segments(grids[0, start:stop], ids, positions)
        return (
            ids,
            positions,
            grids[1, start:stop, : max(listed[start:stop])].copy(),
            (ends[firsts[start] : firsts[stop] + 1] - start * length).astype(np.int32),
            int(sequences[firsts[start] : firsts[stop]].max()),
        )

    def mark(batch: Batch, start: int, stop: int) -> None:
        defer_segments(batch, functools.partial(outputs, start, stop))
        for name in names:
            batch.lengths[name] = filled[start:stop].copy()

    return mark
