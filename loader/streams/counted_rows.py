"""A stream's source whose rows are a counted dataset's records. Their numbers are simply worked out."""

import math
import threading
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from loader.state.sources import rows_before
from loader.streams.held import Documents
from loader.streams.notes import Made, Notes
from loader.streams.rows import Job, SourceRows, StreamOrder, Tools, Wanted
from workers.columns.column import Numbers
from workers.ops.base import Op
from workers.protocol.messages import NO_SPANS, Request, Result
from workers.protocol.results import join
from workers.schema.packed import filled_lengths, packed_field, segments_name


class CountedRows(SourceRows):
    def __init__(self, order: StreamOrder, number: int, tools: Tools) -> None:
        super().__init__(order, number, tools)
        self._passes = self.passes(order.exclusions(number))

    @property
    def trees(self) -> list[Op]:
        return [self.source.stored]

    def submit(self, wanted: list[Wanted], rows: Numbers, notes: Notes) -> Job:
        order = np.argsort(places := np.concatenate([each.places for each in wanted]))
        drawn = [self._passes.draws(each.lane, each.rows) for each in wanted]
        (records, epochs), tree = np.concatenate(drawn, axis=1)[:, order], self.source.stored
        spans = self._spans(wanted, int(rows[0]))
        request = replace(
            self.blank,
            records=records.copy(),
            epochs=epochs.copy(),
            upcoming=spans if tree.layout.is_cached else None,
            ahead=None if tree.layout.is_cached else spans,
        )
        passes = {each.lane: self._passes.done(each.lane, int(each.rows[-1]) + 1) for each in wanted}
        documents = Documents(np.arange(len(records) + 1), np.c_[records, records, records], 0 * records)
        return _Reading(self, request, Made(self.source, places[order], documents, passes), notes)

    def _spans(self, wanted: list[Wanted], first_row: int) -> Numbers:
        """Of all the rank's lanes. The next window is fetched during the second half of this one."""
        known, spans = {each.lane: each.rows[[0, -1]].tolist() for each in wanted}, [NO_SPANS]
        for lane in self.tools.lanes:
            start, last = (
                known.get(lane) or [rows_before(self.order.schedule, self.number, first_row, lane)] * 2
            )
            spans += self._passes.spans(lane, start, last + math.ceil(self.sizes[0] / 2))
        return np.concatenate(spans)


class _Reading(Job):
    def __init__(self, rows: CountedRows, request: Request, made: Made, notes: Notes) -> None:
        self._rows, self._made, self._notes = rows, made, notes
        self._pending = rows.tools.executor.submit(
            rows.source.stored, request, rows.capacity(len(made.places))
        )

    def results(self, stop: threading.Event) -> Iterator[Result]:
        self._rows.tools.note(results := self._pending.result(stop))
        result = join(results, self._rows.tools.allocate)
        if lead := packed_field(self._rows.source.schema):
            self._made.documents.items[: result.rows] = filled_lengths(
                result.columns[segments_name(lead.name)]
            )
        self._notes.made.append(self._made)
        yield replace(result, positions=self._made.places)

    def cancel(self) -> None:
        self._pending.cancel()
