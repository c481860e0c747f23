"""Makes any of a stream's rows for one rank, each from its source and lane."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from loader.executors.base import Executor, Pending
from loader.streams.block_rows import BlockRows
from loader.streams.counted_rows import CountedRows
from loader.streams.marks import Marks
from loader.streams.notes import Notes
from loader.streams.rows import Job, SourceRows, StreamOrder, Tools, Wanted
from workers.columns.buffers import Allocate, Block, Recycler
from workers.columns.column import Numbers
from workers.common.errors import StateError
from workers.common.terminal import warn
from workers.ops.base import Op
from workers.ops.concat import as_common
from workers.orders.named_mix import DROPPED
from workers.protocol.messages import Request, Result
from workers.protocol.results import join
from workers.schema.schema import Schema


class StreamReader:
    """For one thread at a time. `resumed_at` is the rank's first row after a state was loaded."""

    def __init__(
        self,
        order: StreamOrder,
        executor: Executor,
        blank: Request,
        lanes: range,
        marks: Marks,
        note: Callable[[list[Result]], None],
    ) -> None:
        self.resumed_at: int | None = None
        self._order, self._is_resuming, self._is_open = order, False, False
        self._tools = tools = Tools(executor, blank, lanes, marks, note, Recycler(Block, keep=16).allocate)
        self._sources: list[SourceRows] = [
            BlockRows(order, number, tools, self._warn)
            if each.has_blocks
            else CountedRows(order, number, tools)
            for number, each in enumerate(order.stream.sources)
        ]

    @property
    def trees(self) -> list[Op]:
        return [tree for source in self._sources for tree in source.trees]

    def submit(self, rows: Numbers, notes: Notes) -> Pending:
        if not self._is_open:
            self._is_open, self._is_resuming = True, self.resumed_at == rows[0]
        wanted: dict[int, list[Wanted]] = {}
        for number, lane, places, own in self._order.schedule.dealt(rows):
            if number < 0:
                raise StateError(DROPPED)
            wanted.setdefault(number, []).append(Wanted(lane, places, own))
        sources = [self._sources[number] for number in wanted]
        jobs = [(each.source.schema, each.submit(wanted[each.number], rows, notes)) for each in sources]
        return _Assembling(jobs, len(rows), self._order.stream.rows.schema, self._tools.allocate)

    def close(self) -> None:
        """Another run of chunks may follow, from anywhere."""
        self._is_open = False
        for source in self._sources:
            source.close()

    def _warn(self) -> None:
        if self._is_resuming:
            self._is_resuming, self.resumed_at = False, None
            warn(
                "The state doesn't say where some of this rank's lanes are, so their blocks are read again "
                "from earlier on. The batches will be right. To resume at once, give load_state_dict a list "
                "of all the ranks' states; or load through torch.distributed.checkpoint, into a loader that "
                "has the run's lanes=; or let the nodes share SHARDLOADER_CACHE_DIR.",
                stacklevel=2,
            )


class _Assembling(NamedTuple):
    """Blocks are taken in order, so the rows are made only when they are waited for."""

    jobs: list[tuple[Schema, Job]]
    rows: int
    schema: Schema
    allocate: Allocate

    def result(self, stop: threading.Event) -> list[Result]:
        for _, job in self.jobs:
            job.begin()
        for _, job in self.jobs:
            job.go_on(stop)
        results = [(own, each) for own, job in self.jobs for each in job.results(stop)]
        errors = [(int(_places(each)[each.rows]), each.error) for _, each in results if each.error]
        count, error = min(errors, key=lambda each: each[0], default=(self.rows, None))
        parts = [part for own, each in results if (part := self._before(count, each, own))]
        if len(parts) == 1:
            parts[0].positions = None
        return [replace(join(parts, self.allocate) if parts else Result({}, 0), error=error, worker="")]

    def cancel(self) -> None:
        for _, job in self.jobs:
            job.cancel()

    def _before(self, place: int, result: Result, own: Schema) -> Result | None:
        """Its rows before that place in the chunk, if any, as the stream's schema has them."""
        if not (rows := int(np.searchsorted(_places(result)[: result.rows], place))):
            return None
        columns = {name: column.head(rows) for name, column in result.columns.items()}
        return Result(
            as_common(columns, own, self.schema, self.allocate),
            rows,
            positions=_places(result)[:rows],
            skipped={row: each for row, each in result.skipped.items() if row < rows},
            substitutes={row: each for row, each in result.substitutes.items() if row < rows},
        )


def _places(result: Result) -> Numbers:
    assert result.positions is not None
    return result.positions
