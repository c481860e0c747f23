"""The session of a stream."""

import functools
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from loader.batching import Packed
from loader.executors.base import Pending
from loader.plans.planner import Chunk, Planner, Position
from loader.prefetch.collate_function import FunctionRequester
from loader.prefetch.pipeline import Pipeline, collator_for
from loader.prefetch.requests import Requester
from loader.prefetch.sizing import ChunkSizer
from loader.sessions.base import Changes
from loader.sessions.tree import TreeSession
from loader.settings import Settings
from loader.state import checkpoint
from loader.state.data_digest import DataDigest
from loader.state.history import History
from loader.streams import marks
from loader.streams.lanes import is_sound
from loader.streams.marks import Mark
from loader.streams.notes import Notes, StreamCollator
from loader.streams.planner import ENDLESS, StreamChunk, StreamPlanner, row_of
from loader.streams.reader import StreamReader
from loader.streams.resolve import resolve_stream
from loader.streams.rows import StreamOrder
from loader.streams.sources import Sources
from workers.common.errors import ConfigError, RangeError
from workers.ops.base import Op, digest_of
from workers.orders.lanes import Lanes
from workers.orders.schedule import Schedule
from workers.orders.shuffle import Order
from workers.protocol.messages import Request
from workers.schema.python_values import value_of
from workers.schema.schema import Schema

_RECORDS_AT_ONCE = 16
_LEAST_ROWS = 10_000  # that a share of bad records is taken of


class _Requester(Requester):
    reader: StreamReader

    def open(self) -> None:
        for tree in self.reader.trees:
            self._executor.open(tree)

    def submit(self, position: Position, chunk: Chunk) -> Pending:
        assert isinstance(chunk, StreamChunk)
        return self.reader.submit(chunk.records, chunk.notes)

    def close(self) -> None:
        self.reader.close()


class _FunctionRequester(FunctionRequester, _Requester):
    """The rows are made first, and then sent to be collated, as those of cached shards are."""


class StreamSession(TreeSession):
    is_stream = True

    def __init__(self, tree: Op, settings: Settings) -> None:
        super().__init__(tree, settings)
        self._ordered: StreamOrder | None = None
        self._marks = marks.Marks(settings.restored_marks, self._lineage)
        self._resumed_at: int | None = None

    def schema(self) -> Schema:
        return self._stream().rows.schema

    @property
    def lanes(self) -> int:
        given = self.settings.lanes
        chosen = given if isinstance(given, int) else self.settings.restored_lanes
        return chosen or self._rank().world_size

    def identity(self, may_use_workers: bool = False) -> checkpoint.Identity:
        settings, data = self.settings, DataDigest(digest_of(self._current().history.text))
        return checkpoint.Identity(0, data, settings.shuffle, settings.seed, "pad", 0, None, None, self.lanes)

    def save(self, position: Position) -> dict[str, Any]:
        settings = self.settings
        shared: dict[str, Any] = {
            "version": checkpoint.VERSION,
            "shuffle": settings.shuffle,
            "seed": settings.seed,
            "lanes": self.lanes,
        }
        shared |= {"mix": self._current().history.text, **checkpoint.stream_keys(position)}
        return shared | {"marks": self._marks_at(position)}

    def settings_at(self, position: Position) -> Settings:
        if self._ordered is None or not row_of(position):
            return replace(self.settings)
        texts = marks.texts_in([{"marks": self._marks_at(position)}])
        return replace(self.settings, restored_marks=(*self.settings.restored_marks, *texts))

    def marks(self, position: Position) -> dict[int, dict[str, Mark]]:
        found = self._rank()
        own = Lanes(self.lanes, 0).read_by(found.rank, found.world_size)
        return {lane: self._marks_of(lane, row_of(position)) for lane in own}

    def _marks_at(self, position: Position) -> dict[str, str | None]:
        found, knows_lanes = self._rank(), isinstance(self.settings.lanes, int)
        return marks.by_key(self.marks(position), self.lanes, found.rank, found.world_size, knows_lanes)

    def load(self, states: Sequence[Any], changes: Changes) -> tuple[Position, Position]:
        settings, state = (
            self.settings,
            checkpoint.checked(checkpoint.only_state(states), (), has_history=True),
        )
        saved, lanes = History.parsed(state["mix"]), checkpoint.lanes_in(state)
        position = Position(0)
        if not saved.epoch_size:
            position = checkpoint.stream_position_in(state, settings.steps_per_epoch)
        history = saved.continued(self._declared(lanes), row := row_of(position), changes.are_allowed)
        checkpoint.checked(state, names := ["shuffle", "seed", "lanes"], has_history=True)
        checkpoint.check_alike(self.identity(), state, names[: 2 + isinstance(settings.lanes, int)])
        paths = {source.name: source.paths for source in self._stream().sources}
        history, texts = history.excluding(changes.exclude, paths, row), marks.texts_in(states)
        self._drop_pipeline()
        settings.restored_history, settings.restored_lanes, settings.restored_marks = (
            history.text,
            lanes,
            texts,
        )
        # An outside trainer's marks can't be checked, so those that follow from them are kept from others.
        self._marks = marks.Marks(texts, self._lineage, adds_to_cache=not (settings.share and texts))
        self._ordered, self._resumed_at, self._loaded = None, row, position
        return position, Position(position.epoch + 1, row)

    def planner(self) -> StreamPlanner:
        found, settings = self._check_rank(), self.settings
        order = Order(ENDLESS, settings.shuffle, settings.seed)
        return StreamPlanner(
            order,
            settings.batch_size,
            "pad",
            found.rank,
            found.world_size,
            settings.steps_per_epoch,
            lanes=self.lanes,
        )

    def position_of(self, step: int, epoch: int | None, current: Position) -> Position:
        """Counted from where the loader stands, at the size of its steps now."""
        planner, steps = self.planner(), self.settings.steps_per_epoch
        if epoch is not None and step >= (steps or ENDLESS * (epoch == 0)):
            raise RangeError(
                f"There is no step {step:,} in epoch {epoch}. Leave out epoch=, to count all steps."
            )
        step += (epoch or 0) * (steps or 0)

        def number(position: Position) -> int:
            return position.epoch * (steps or 0) + position.steps

        def row_at(step: int) -> int:
            return row_of(current) + (step - number(current)) * planner.batch_size * planner.world_size

        known = (Position(0), self._loaded or current, current.rewound(), current)
        if step < (first := min(number(each) for each in known if row_at(number(each)) == row_of(each))):
            raise RangeError(
                f"Step {step:,} can't be found, since steps or epochs before step {first:,} were of another "
                "size. Load a state from before it, into a loader of that time's size."
            )
        return Position(step // (steps or ENDLESS), row_at(step), steps=step % (steps or ENDLESS))

    def await_workers(self) -> None:
        self.prepare()
        for tree in self.new_reader(self.planner(), Request(np.arange(0))).trees:
            self.executor().await_workers(tree)

    def _check_settings(self, settings: Settings) -> None:
        if isinstance(settings.batching, Packed):
            raise ConfigError("batching is Packed, which needs counted data. Call the stream's pack instead.")
        if settings.batching:
            raise ConfigError("batching needs counted data, and this is a stream. Leave it out, or use pack.")

    def _stream(self) -> Sources:
        return resolve_stream(self._tree, self._executor or self._executor_at_hand())

    def _resolved(self) -> Op:
        return resolve_stream(self._tree, self.executor()).rows

    def _declared(self, lanes: int) -> History:
        stream = self._stream()
        sources = {each.name: each.state(self.settings.shuffle_window, lanes) for each in stream.sources}
        return History(sources, stream.phases, stream.phases)

    def _current(self) -> StreamOrder:
        settings, lanes = self.settings, self.lanes
        if self._ordered is None or self._ordered.schedule.lanes != lanes:
            restored, stream = settings.restored_history, self._stream()
            history = History.parsed(restored) if restored else self._declared(lanes)
            names = [source.name for source in stream.sources]
            schedule = Schedule(history.phases, names, lanes, settings.seed * settings.shuffle)
            self._ordered = StreamOrder(stream, history, schedule, settings.shuffle, settings.seed)
        return self._ordered

    def _lineage(self, name: str) -> str:
        order = self._current()
        (source,) = (each for each in order.stream.sources if each.name == name)
        terms = order.history.sources[name], order.schedule.lanes, order.shuffle, order.seed
        return ascii((name, source.lineage, terms))

    def _marks_of(self, lane: int, row: int) -> dict[str, Mark]:
        order, found = self._current(), {}
        counts = order.schedule.counts(lane, order.schedule.turns_before(row, lane))
        for number, source in enumerate(order.stream.sources):
            fits = functools.partial(is_sound, exclusions=order.lane_exclusions(number, lane))
            if mark := self._marks.latest((source.name, lane), counts[number], fits):
                found[source.name] = mark
        return found

    def rows_of_epoch(self, position: Position) -> int:
        planner = self.planner()
        steps = self.settings.steps_per_epoch or position.steps
        return max(steps * planner.batch_size, _LEAST_ROWS) * planner.world_size

    def new_reader(self, planner: Planner, blank: Request) -> StreamReader:
        own = Lanes(planner.lanes, 0).read_by(planner.rank, planner.world_size)
        return StreamReader(
            self._current(), self.executor(), blank, own, self._marks, self._stats.count_results
        )

    def _new_pipeline(self, planner: Planner) -> Pipeline:
        tree, executor, settings = self.prepare(), self.executor(), self.settings
        sizer = ChunkSizer(tree, executor.workers, settings, planner.usual_reads, math.inf)
        requester = (_FunctionRequester if settings.collate else _Requester)(
            tree, planner, executor, sizer, settings, 0, 0
        )
        requester.reader = self.new_reader(planner, requester.blank)
        requester.reader.resumed_at = (
            None if self._resumed_at is None else self.planner().first_row(self._resumed_at)
        )
        collator = StreamCollator(collator_for(tree, settings, None), self._current().stream.sources)
        return Pipeline(planner, executor, sizer, requester, collator, settings, self._stats)


def records_of(tree: Op) -> Iterator[dict[str, Any]]:
    """A stream's, unshuffled and in one lane. They are read in this thread."""
    with closing(StreamSession(tree, Settings(1, False, 0, "pad", 0, 1, 0, name=str(tree)))) as session:
        planner, specs = session.planner(), session.schema().fields
        reader = session.new_reader(planner, Request(np.arange(0)))
        for first in itertools.count(0, _RECORDS_AT_ONCE):
            (result,) = reader.submit(first + np.arange(_RECORDS_AT_ONCE), Notes()).result(threading.Event())
            for row in range(result.rows):
                yield {spec.name: value_of(result.columns[spec.name], spec, row) for spec in specs}
            if result.error:
                raise result.error
