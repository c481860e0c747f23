"""Has the workers make each step's batch with a user's function, and delivers what it returned."""

import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from loader.batch import Batch
from loader.executors.base import Pending
from loader.plans.planner import Chunk, Position, Step
from loader.prefetch.collate import Collator, Delivery
from loader.prefetch.requests import Requester
from loader.prefetch.skips import Skipped
from workers.columns.buffers import fresh
from workers.columns.column import Flags, Numbers, gather, offsets_of, ranges
from workers.ops.collate import Collate
from workers.protocol.collated import collated_value
from workers.protocol.messages import Result
from workers.protocol.results import join
from workers.protocol.steps import Steps


class FunctionRequester(Requester):
    """Each result has whole steps, and its `positions` are the chunk's rows that were asked for."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert self._settings.collate is not None
        self._collation = self._settings.collate
        self._collating = Collate(children=(self._tree,), code=self._collation.code).described()

    def open(self) -> None:
        if self._tree.layout.is_cached:
            super().open()
        self._executor.open(self._collating)

    def submit(self, position: Position, chunk: Chunk) -> Pending:
        if self._tree.layout.is_cached:
            return _ReadThenCollated(self, chunk, super().submit(position, chunk))
        return self.collate(chunk, chunk.steps, None)

    def collate(self, chunk: Chunk, steps: list[Step], read: Result | None) -> Pending:
        counts = [step.rows_collated(self._collation.keeps_filler) for step in steps]
        rows = ranges(np.array([step.start for step in steps]), np.array(counts))
        request = replace(
            self._request(chunk, rows, 1), steps=Steps(offsets_of(counts), self._settings.remedy)
        )
        if read:
            request = replace(request, given=_rows_of(read, rows))
        pending = self._executor.submit(self._collating, request, self._sizer.capacity(len(rows)))
        return _Placed(pending, rows)

    def collate_all(self, chunk: Chunk, read: Result) -> list[Pending]:
        """The steps are shared out among the workers."""
        shares = np.array_split(np.arange(len(chunk.steps)), max(self._executor.workers.size, 1))
        return [self.collate(chunk, chunk.steps[n[0] : n[-1] + 1], read) for n in shares if len(n)]


class FunctionCollator(Collator):
    def deliveries(self, chunk: Chunk, results: list[Result]) -> Iterator[Delivery]:
        assert self._settings.collate is not None
        steps, prepare = iter(chunk.steps), self._settings.collate.prepare
        for result in results:
            assert result.positions is not None
            used = result.columns["rows"]
            index, mask = chunk.records[result.positions], chunk.mask[result.positions]
            skipped = self._filled(result, index, mask) if result.skipped else {}
            sources, nbytes = self.tree.sources_of(index), result.nbytes // max(len(used), 1)
            for number, step in zip(range(len(used)), steps, strict=False):
                rows, value = used.numbers(number), collated_value(result, number)
                batch = self._batch(step, index[rows], mask[rows])
                batch.source = None if sources is None else sources[rows]
                yield Delivery(
                    batch,
                    step.after,
                    int(np.count_nonzero(batch.mask)),
                    nbytes,
                    skipped=[each for row, each in skipped.items() if step.start <= row < step.stop],
                    ends_chunk=step is chunk.steps[-1],
                    collated=prepare(value) if prepare else value,
                )
            if result.error:
                raise result.error

    def _filled(self, result: Result, index: Numbers, mask: Flags) -> dict[int, Skipped]:
        """Puts the substitutes in `index` and `mask`. Returns the bad records, by their rows in the chunk."""
        assert result.positions is not None
        skipped, is_substituted = {}, self._settings.remedy == "substitute"
        for row, error in result.skipped.items():
            substitute = result.substitutes.get(row)
            if mask[row]:
                counted = substitute if is_substituted else None
                skipped[int(result.positions[row])] = Skipped(int(index[row]), error, counted)
            index[row], mask[row] = (
                index[row] if substitute is None else substitute,
                mask[row] and is_substituted,
            )
        return skipped

    def _batch(self, step: Step, index: Numbers, mask: Flags) -> Batch:
        pad, epoch = len(mask) - int(np.count_nonzero(mask)), step.after.epoch
        batch = Batch(
            {}, index, mask, pad, step.carried, step.global_count, {}, {}, epoch, step.number, frozenset()
        )
        batch.global_tokens, batch.bucket_key = map(self._lengths.stated, (step.global_tokens, step.width))
        return batch


class _Placed(NamedTuple):
    pending: Pending
    rows: Numbers

    def result(self, stop: threading.Event) -> list[Result]:
        return [replace(result, positions=self.rows) for result in self.pending.result(stop)]

    def cancel(self) -> None:
        self.pending.cancel()


class _ReadThenCollated:
    """For cached shards, whose records are read by several owners, so that no worker has a whole step."""

    def __init__(self, requester: FunctionRequester, chunk: Chunk, reading: Pending) -> None:
        self._requester = requester
        self._chunk = chunk
        self._pendings = [reading]

    def result(self, stop: threading.Event) -> list[Result]:
        read = self._pendings[0].result(stop)
        if any(each.is_over_budget for each in read):
            return read
        self._pendings = self._requester.collate_all(self._chunk, join(read, fresh))
        results = [result for pending in self._pendings for result in pending.result(stop)]
        for each in read:
            results[0].usage.add(each.usage)
            results[0].seconds += each.seconds
            results[0].spent += each.spent
        return results

    def cancel(self) -> None:
        for pending in self._pendings:
            pending.cancel()


def _rows_of(read: Result, rows: Numbers) -> Result:
    """Up to its error."""
    kept = rows[rows < read.rows]
    places = {row: place for place, row in enumerate(kept.tolist())} if read.skipped else {}
    return Result(
        {name: gather([column], kept, fresh) for name, column in read.columns.items()},
        len(kept),
        read.error if len(kept) < len(rows) else None,
        skipped={places[row]: error for row, error in read.skipped.items() if row in places},
        substitutes={places[row]: record for row, record in read.substitutes.items() if row in places},
    )
