"""Finds the record that takes a bad one's place. It depends on the data alone, and not on the batch."""

from collections.abc import Callable, Iterator

import numpy as np

from workers.columns.buffers import fresh
from workers.columns.random import Rows
from workers.common.errors import DamagedShardError, DataError
from workers.ops.base import Read
from workers.orders.layout import Layout
from workers.protocol.messages import Result

_NEAREST = 8


def substitute(
    read: Read, layout: Layout, keep: Callable[[Rows], object], row: Rows, error: DataError
) -> tuple[int, Result | None]:
    """The first good record among the candidates, with draws of its own. `keep` keeps its shard at hand."""
    bad = int(row.records[0])
    for record in _candidates(layout, bad, is_shard_lost=isinstance(error, DamagedShardError)):
        candidate = row.renumbered(np.array([record])).repeated(np.array([bad + 1]), "substitute")
        keep(candidate)
        result = read(candidate, fresh)
        if result.error is None or result.error.record is None:
            return record, result
    return bad, None


def _candidates(layout: Layout, bad: int, is_shard_lost: bool) -> Iterator[int]:
    """The records after it, or else some of the shards after its own, at ever greater distances."""
    if not is_shard_lost:
        yield from ((bad + step) % layout.count for step in _steps(layout.count))
        return
    own, counts = int(layout.shards_of(np.array([bad]))[0]), np.diff(layout.bounds)
    for step in _steps(len(counts)):
        shard = (own + step) % len(counts)
        yield int(layout.records_at(layout.bounds[[shard]] + (bad + step) % counts[shard])[0])


def _steps(count: int) -> Iterator[int]:
    step = 1
    while step < count:
        yield step
        step += 1 if step < _NEAREST else step
