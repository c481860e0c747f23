"""Sets up a loader's planner, executor and feed, each when it is first needed."""

import functools
import math
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from loader.batching import Packed, TokenBudget, batching_text
from loader.datasets.base import GetExecutor, Source
from loader.datasets.mapped import MappedSource
from loader.executors.base import Executor
from loader.hookup import Hookup
from loader.interop.ranks import ProcessRank, find_rank
from loader.metrics.bottleneck import BottleneckFinder
from loader.metrics.stats import Stats
from loader.planning import Planning
from loader.plans.lengths import Lengths
from loader.plans.planner import Planner, Position
from loader.prefetch.collate import Collator, Delivery
from loader.prefetch.collate_packed import PackedCollator, packed_specs
from loader.prefetch.pipeline import Pipeline
from loader.prefetch.requests import Requester, reach_of
from loader.prefetch.sizing import LEAST_CHUNKS_KEPT, ChunkSizer
from loader.prefetch.skips import Skips
from loader.settings import Settings
from loader.state import checkpoint as saved_state
from loader.state.checkpoint import Identity
from workers.common.errors import ConfigError, DataError, StateError
from workers.common.machine import memory_limit
from workers.orders.shuffle import default_window
from workers.schema.schema import Schema

_PLAN_BYTES_PER_ROW = 32


class Session:
    def __init__(self, source: Source, settings: Settings) -> None:
        self._source = source
        self._settings = settings
        self._process_rank: ProcessRank | None = None
        self._pipeline: Pipeline | None = None
        self._stats = Stats(settings.name)
        self._watch = BottleneckFinder(self._stats)
        self._hookup = Hookup(source, settings, self._stats, self._watch)
        self._planning = Planning(source, settings)
        self._skips = Skips(settings.max_skipped)
        self._is_closed = False

    def identity(self, may_use_workers: bool = False) -> Identity:
        source, settings = self._source, self._settings
        count = source.count(
            self._scanning_executor() if may_use_workers and self._hookup.is_at_hand else None
        )
        versions = [each.version for each in source.family() if isinstance(each, MappedSource)]
        return Identity(
            count,
            source.fingerprint(),
            settings.shuffle,
            settings.seed,
            settings.last_batch,
            self._window(),
            saved_state.brief(batching_text(settings.batching, settings.batch_size)),
            saved_state.brief(", ".join(dict.fromkeys(map(repr, filter(None, versions))))),
        )

    def save(self, position: Position) -> dict[str, Any]:
        has_begun = position.consumed or position.carry
        return saved_state.save(self.identity(), position, self._lengths_digest() if has_begun else None)

    def load(self, state: Mapping[str, Any]) -> tuple[Position, Position]:
        """Its position, and where to go on from.

        It fixes no rank, and a state that is refused changes nothing.
        """
        identity, settings = self.identity(may_use_workers=True), self._settings
        position, window, lengths = saved_state.load(identity, state, settings.shuffle_window is not None)
        following = position
        if position != Position(position.epoch):
            planner = self._planning.planner(window, ProcessRank(0, 1, "a state"), self._scanning_executor())
            saved_state.check_against_plan(position, planner, lengths, self._lengths_digest())
            following = planner.next_epoch(position)
        if window != self._window() and self._pipeline is not None:
            self._pipeline.close()
            self._pipeline = None
        settings.restored_window = window
        return position, following

    def planner(self) -> Planner:
        process_rank = self._check_rank()
        self._source.count(self._scanning_executor())
        return self._planning.planner(self._window(), process_rank, self._scanning_executor())

    def lengths(self) -> Lengths:
        return self._planning.lengths(self._scanning_executor())

    def prepare(self) -> None:
        """Raise whatever is wrong with the settings or the schema, before a loop moves the cursor."""
        self._check_open()
        self._check_rank()
        schema = self._source.schema(self._scanning_executor())
        if isinstance(self._settings.batching, Packed) and self._source.count():
            packed_specs(self._settings.batching, schema)
        needed = int(self.planner().usual_reads * (schema.row_bytes + _PLAN_BYTES_PER_ROW))
        held = 1 if self._settings.workers == 0 else LEAST_CHUNKS_KEPT
        if held * needed > memory_limit():
            ahead = f", or {held * needed:,} with those fetched ahead" if held > 1 else ""
            raise ConfigError(
                f"batch_size is {self._settings.batch_size:,}, so a batch needs about {needed:,} "
                f"bytes{ahead}, and this machine has {memory_limit():,}. Lower it, or read fewer fields."
            )

    def executor(self) -> Executor:
        return self._hookup.get_executor()

    def try_workers(self) -> None:
        """Have every worker open the files, and raise what the first that can't would."""
        self.prepare()
        executor = self.executor()
        self._source.open_on(executor)
        executor.await_all()

    def schema(self) -> Schema:
        return self._source.schema(self._scanning_executor() if self._hookup.is_at_hand else None)

    def compare_ranks(self) -> None:
        """For a loop that has proved more than a peek, which one rank may take alone."""
        self._hookup.compare_ranks(self.identity(), self._lengths_digest())

    def require_steps(self, epoch: int) -> None:
        planner, settings = self.planner(), self._settings
        size, needed = planner.size(epoch), planner.batch_size * planner.world_size
        if size == 0 or (size < needed and settings.last_batch == "discard"):
            units = {Packed: "packed rows", TokenBudget: "batches"}.get(type(settings.batching), "records")
            raise ConfigError(
                f"forever() would never give a batch: the dataset has {size} {units}, and a step takes "
                f"{needed}. Add data, or use last_batch='pad' if there is some."
            )

    def take(self, position: Position) -> Delivery:
        started = time.perf_counter()
        self._hookup.check_ranks()
        try:
            delivery = (self._pipeline or self._start_pipeline()).take(position)
            if delivery.skipped:
                self._stats.skipped_records += self._skips.admit(position.epoch, delivery.skipped)
        except DataError as error:
            if self._process_rank and self._process_rank.world_size > 1:
                error.rank = self._process_rank.rank
            raise
        stats, now = self._stats, time.perf_counter()
        stats.wait_seconds += now - started
        stats.batches += 1
        stats.records += delivery.records
        stats.padded_items += delivery.padded_items
        stats.padding_items += delivery.padding_items
        self._watch.note_batch(now)
        return delivery

    def stats(self) -> dict[str, Any]:
        if (executor := self._hookup.executor) is not None:
            self._stats.workers, self._stats.retries = executor.size, executor.retries
            self._stats.worker_names = executor.worker_names
        self._stats.plan_seconds, self._stats.plan_bytes = self._planning.seconds, self._planning.nbytes
        self._stats.skipped = list(self._skips.listed)
        return asdict(self._stats) | self._watch.findings()

    def close(self) -> None:
        self._is_closed = True
        if self._pipeline is not None:
            self._pipeline.close()
        self.stats()
        self._pipeline = None
        self._hookup.close()

    def _start_pipeline(self) -> Pipeline:
        self._check_open()
        planner, schema, executor = self.planner(), self._source.schema(), self.executor()
        source, settings, process_rank = self._source, self._settings, self._check_rank()
        self._hookup.set_rank(process_rank)
        source.open_on(executor)
        reach = reach_of(source.layout(), self._window())
        # A rank that ran further ahead would have its workers let go of shards that the others have yet to
        # ask for.
        lead = reach and (math.inf if reach == source.count() else reach / 2 / process_rank.world_size)
        sizer = ChunkSizer(
            settings.prefetch_bytes, executor.size, planner.usual_reads, schema.row_bytes, lead
        )
        self._watch.is_over_budget = lambda: sizer.is_over_budget
        new_requester = functools.partial(Requester, source, planner, executor, sizer, settings, reach)
        self._pipeline = Pipeline(new_requester, planner, executor, self._collator(), sizer, self._stats)
        return self._pipeline

    def _collator(self) -> Collator:
        source, settings, batching = self._source, self._settings, self._settings.batching
        if isinstance(batching, Packed):
            return PackedCollator(source, settings.output, batching, settings.batch_size)
        return Collator(
            source, settings.output, (batching.field, self.lengths().rule.axis) if batching else None
        )

    def _lengths_digest(self) -> str | None:
        return self._planning.lengths(None).digest if self._settings.batching else None

    def _window(self) -> int:
        layout, settings = self._source.layout(), self._settings
        return min(
            settings.shuffle_window or settings.restored_window or default_window(layout), layout.count
        )

    def _scanning_executor(self) -> GetExecutor:
        return None if self._is_closed else self._hookup.get_executor

    def _check_rank(self) -> ProcessRank:
        found = find_rank(self._settings.rank, self._settings.world_size)
        if self._process_rank not in (None, found):
            raise ConfigError(
                f"This loader was first used as {self._process_rank}, but the process is now {found}. "
                "Initialise distributed training before the loader's first use, len() included, or give "
                "rank= and world_size=."
            )
        self._process_rank = found
        return found

    def _check_open(self) -> None:
        if self._is_closed:
            raise StateError(
                "This loader is closed. Make a new Loader; state_dict() carries the position over."
            )
