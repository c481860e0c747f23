"""The session of a tree of ops: its executor, planner and pipeline, each made when it is first needed."""

import functools
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from loader.batching import Buckets, Packed, TokenBudget, batching_text
from loader.cluster.connect import uses_ray
from loader.cluster.protocol import RankSettings
from loader.cluster.registration import Registration
from loader.datasets.lengths import gather_lengths
from loader.datasets.plan_cache import remembered
from loader.datasets.resolve import as_resolved, resolve
from loader.descriptions import DataDesc
from loader.executors.base import Executor
from loader.executors.choose import choose_executor, is_misjudged
from loader.executors.inline import InlineExecutor
from loader.interop.ranks import find_rank
from loader.metrics.lanes import suggest_lanes
from loader.naming import NameManager
from loader.plans.choose import choose_planner
from loader.plans.lengths import Lengths
from loader.plans.packed_planner import UnitPlanner
from loader.plans.planner import Planner, Position
from loader.prefetch.collate import Delivery
from loader.prefetch.collate_packed import packed_specs
from loader.prefetch.pipeline import Pipeline, pipeline_for
from loader.prefetch.shapes import described
from loader.prefetch.sizing import LEAST_CHUNKS_KEPT
from loader.sessions.base import Changes, Session
from loader.settings import Settings
from loader.state import checkpoint
from loader.state.checkpoint import only_state
from loader.state.data_digest import DataDigest, advice_for, data_digest
from workers.common.errors import ConfigError, RangeError, StateError
from workers.common.machine import memory_limit
from workers.io.remote_cache import RemoteCache
from workers.ops.base import Op
from workers.ops.files import files_in, read_at_random
from workers.ops.map import Map
from workers.orders.lanes import are_local
from workers.orders.shuffle import Ordering, default_window
from workers.schema.schema import Schema

_PLAN_BYTES_PER_ROW = 32


class TreeSession(Session):
    """For counted data. Its subclasses are for named mixes and for streams."""

    def __init__(self, tree: Op, settings: Settings) -> None:
        self._check_settings(settings)
        self._tree = tree
        super().__init__(settings, str(tree))
        self._executor: Executor | None = None
        self._data_digest: DataDigest | None = None
        self._lengths: Lengths | None = None
        self._planner: tuple[tuple[int, int], Planner] | None = None  # with its window and lanes
        self._pipeline: Pipeline | None = None
        self._loaded: Position | None = None
        self._lengths_seconds = 0.0

    def executor(self) -> Executor:
        """Once the loader is closed, what is still asked of it is worked out in this thread."""
        if self._is_closed:
            return InlineExecutor()
        settings, registration = self.settings, self._registration
        with suppress(ConfigError):  # which the loader's first use raises
            registration.world_size = find_rank(settings.rank, settings.world_size).world_size
            registration.has_own_lanes = are_local(self.lanes, registration.world_size)
        registration.job = self._job()
        is_idle = self._pipeline is None
        if self._executor and is_idle and is_misjudged(as_resolved(self._tree), settings, registration):
            self._executor.close()
            self._executor, self._registration = None, self._new_registration(registration.names)
            return self.executor()
        if self._executor is None:
            self._executor = choose_executor(as_resolved(self._tree), settings, registration)
        return self._executor

    def schema(self) -> Schema:
        return resolve(self._tree, self._executor_at_hand()).schema

    @property
    def is_divisible(self) -> bool:
        """Whether several sessions could each make some of its steps, without reading anything twice."""
        return not self.is_stream and not as_resolved(self._tree).layout.is_cached

    def describe(self) -> list[DataDesc]:
        return described(self.schema(), self.settings.batching, self.settings.batch_size)

    def shuffle_window(self) -> int:
        return self.identity(may_use_workers=True).shuffle_window

    def default_bucket_key(self) -> float | None:
        lengths = self.lengths() if isinstance(self.settings.batching, Buckets) else None
        return lengths.stated(lengths.widest) if lengths else None

    def identity(self, may_use_workers: bool = False) -> checkpoint.Identity:
        tree = resolve(self._tree, self._executor_at_hand() if may_use_workers else None, with_schema=False)
        settings, versions = self.settings, (op.version for op in tree.walk() if isinstance(op, Map))
        self._data_digest = self._data_digest or data_digest(tree)
        return checkpoint.Identity(
            tree.count,
            self._data_digest,
            settings.shuffle,
            settings.seed,
            settings.last_batch,
            self._window(tree),
            checkpoint.brief(batching_text(settings.batching, settings.batch_size)),
            checkpoint.brief(", ".join(dict.fromkeys(map(repr, filter(None, versions))))),
            self.lanes,
        )

    def save(self, position: Position) -> dict[str, Any]:
        lengths = self.lengths_digest() if position.consumed or position.carry else None
        return checkpoint.save(self.identity(), position, lengths)

    def marks(self, position: Position) -> object:
        """What a state has of the position besides the position itself. It is equal while that is."""
        return None

    def load(self, states: Sequence[Any], changes: Changes) -> tuple[Position, Position]:
        advice = "Only a stream, or a mix whose sources have names, can change when it is resumed."
        if changes.exclude:
            raise ConfigError(f"exclude is given. {advice}")
        try:
            return self._load(only_state(states))
        except StateError as error:
            raise (StateError(f"{error} {advice}") if changes.are_allowed else error) from None

    def _load(self, state: Mapping[str, Any]) -> tuple[Position, Position]:
        identity, settings = self.identity(may_use_workers=True), self.settings
        chosen = ["shuffle_window"] * (settings.shuffle_window is not None) + ["lanes"] * isinstance(
            settings.lanes, int
        )
        position, window, lanes, lengths = checkpoint.load(
            identity, state, chosen, advice_for(as_resolved(self._tree))
        )
        following = position
        if position != Position(position.epoch):
            planner = self._planner_for(window, lanes)
            checkpoint.check_against_plan(position, planner, lengths, self.lengths_digest())
            following = planner.next_epoch(position)
        if (window, lanes) != (identity.shuffle_window, identity.lanes):
            self._drop_pipeline()
        settings.restored_window, settings.restored_lanes, self._loaded = window, lanes, position
        return position, following

    @property
    def lanes(self) -> int:
        settings = self.settings
        if isinstance(settings.lanes, int) or settings.restored_lanes or settings.lanes is None:
            return settings.lanes if isinstance(settings.lanes, int) else settings.restored_lanes or 1
        return self._rank().world_size

    def planner(self) -> Planner:
        found = self._check_rank()
        planner = self._planner_for(
            self._window(resolve(self._tree, self.executor(), with_schema=False)), self.lanes
        )
        return replace(planner, rank=found.rank, world_size=found.world_size)

    def lengths(self, executor: Executor | None = None) -> Lengths | None:
        batching, skips_bad = self.settings.batching, self.settings.skips_bad
        if self._lengths is None and batching:
            started = time.perf_counter()
            self._lengths = gather_lengths(self._tree, batching, executor or self.executor(), skips_bad)
            self._lengths_seconds = time.perf_counter() - started
        return self._lengths

    def prepare(self) -> Op:
        self._require_open()
        self._check_rank()
        settings, tree = self.settings, self._resolved()
        if isinstance(settings.batching, Packed) and tree.count:
            packed_specs(settings.batching, tree.schema)
        self._check_memory(tree.schema)
        return tree

    def _check_memory(self, schema: Schema) -> None:
        settings = self.settings
        needed = int(self.planner().usual_reads * (schema.row_bytes + _PLAN_BYTES_PER_ROW))
        kept = 1 if settings.is_inline else LEAST_CHUNKS_KEPT
        if kept * needed > memory_limit():
            ahead = f", or {kept * needed:,} with those fetched ahead" if kept > 1 else ""
            raise ConfigError(
                f"batch_size is {settings.batch_size:,}, so a batch needs about {needed:,} "
                f"bytes{ahead}, and this machine has {memory_limit():,}. Lower it, or read fewer fields."
            )

    def await_workers(self) -> None:
        """Have every worker open the files, and raise what the first that can't would."""
        tree = self.prepare()
        self.executor().await_workers(tree)

    def rank_settings(self, job: str, world_size: int) -> RankSettings:
        settings, identity = self.settings, self.identity()
        is_windowed = settings.shuffle and identity.shuffle_window < identity.records
        return RankSettings(
            job,
            identity.data.fingerprint + identity.data.shards * is_windowed,
            settings.shuffle,
            # Unshuffled, ranks with seeds of their own have always got the right batches.
            settings.seed if settings.shuffle or settings.service else None,
            identity.shuffle_window if settings.shuffle else None,
            settings.batch_size,
            settings.last_batch,
            world_size,
            identity.batching,
            self.lengths_digest(),
            identity.map_versions,
            identity.lanes,
        )

    def _compare(self, settings: RankSettings, waits: bool) -> bool:
        return bool(self._executor and self._executor.compare_ranks(settings, waits))

    def require_steps(self, epoch: int) -> None:
        planner, settings = self.planner(), self.settings
        size, needed = planner.size(epoch), planner.batch_size * planner.world_size
        if size == 0 or (settings.last_batch == "discard" and not planner.steps_left(Position(epoch))):
            units = {Packed: "packed rows", TokenBudget: "batches"}.get(type(settings.batching), "records")
            raise ConfigError(
                f"forever() would never give a batch: the dataset has {size} {units}, and a step takes "
                f"{needed}. Add data, or use last_batch='pad' if there is some."
            )

    def fetch(self, position: Position) -> Delivery:
        if self._pipeline is None:
            self.prepare()
            planner = self.planner()
            self._registration.rank, self.settings.restored_lanes = planner.rank, planner.lanes
            self._pipeline = self._new_pipeline(planner)
            self._bottleneck.is_over_budget = self._pipeline.sizer.is_over_budget
        return self._pipeline.take(position)

    def position_of(self, step: int, epoch: int | None, current: Position) -> Position:
        planner = self.planner()
        start, done = current.rewound() if current.epoch == epoch else planner.start_of(epoch or 0), 0
        # After a change of batch size, steps lie a whole number of steps from the state that was loaded.
        known = self._loaded if self._loaded and _leads_to(planner, self._loaded, current) else current
        number = planner.steps_done(known) + (planner.total_steps(known.epoch) if epoch is None else 0)
        if epoch in (None, known.epoch) and step >= number:
            start, done = known, number
        if epoch is not None and step >= (steps := done + planner.steps_left(start)):
            raise RangeError(f"There is no step {step:,}: epoch {epoch} has {steps:,}, numbered from 0.")
        planner.advanced(position := planner.advanced(start, step - done), 1)  # which raises if there's none
        return planner.next_with_steps(position) or position

    def stats(self) -> dict[str, Any]:
        stats, executor = self._stats, self._executor
        if executor is not None:
            stats.worker_names, stats.workers, stats.retries = executor.workers[:3]
        stats.plan_seconds = self._lengths_seconds + (self._planner[1].seconds if self._planner else 0.0)
        stats.plan_bytes = self._lengths.nbytes if self._lengths else 0
        return super().stats()

    def close(self) -> None:
        super().close()
        if self._pipeline is not None:
            self._pipeline.close()
        self.stats()
        executor, self._executor, self._pipeline = self._executor, None, None
        if executor:
            executor.close()

    def _new_registration(self, names: NameManager) -> Registration:
        # Parts of one dataset share its cache.
        first = next((str(each.paths[0]) for each in files_in(self._tree)), str(self._tree))
        registration, size = super()._new_registration(names), self.settings.disk_cache
        registration.disk_cache = RemoteCache(int(size), first) if size else None
        if share := self.settings.share:  # whose trainer reports for itself
            registration.is_listed, registration.stays_near = False, share.steps < share.period
        return registration

    def _check_settings(self, settings: Settings) -> None:
        if settings.steps_per_epoch:
            raise ConfigError(
                "steps_per_epoch is for streams, and this dataset has a length. Call its stream(), or leave "
                "that out."
            )

    def _resolved(self) -> Op:
        return resolve(self._tree, self.executor(), not (self.settings.collate and self._tree.has_items))

    def rows_of_epoch(self, position: Position) -> int:
        return self.planner().order.size

    def _new_pipeline(self, planner: Planner) -> Pipeline:
        tree, settings = self.prepare(), self.settings
        suggest_lanes(
            tree, planner, settings.lanes is not None, settings.is_inline or settings.executor != "ray"
        )
        window = self._window(tree)
        if settings.shuffle and window == tree.count > default_window(tree.layout):
            tree = read_at_random(tree)
        return pipeline_for(tree, window, planner, self.executor(), self.lengths(), settings, self._stats)

    def _drop_pipeline(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline:
            pipeline.close()

    def _order(self, window: int, lanes: int) -> Ordering:
        return as_resolved(self._tree).order(self.settings.shuffle, self.settings.seed, window, lanes)

    def _planner_for(self, window: int, lanes: int) -> Planner:
        if self._planner is None or self._planner[0] != (window, lanes):
            settings = self.settings
            order = self._order(window, lanes)
            usual = functools.partial(
                choose_planner, batching=settings.batching, lengths=self.lengths(), lanes=lanes, window=window
            )
            make = (settings.collate and settings.collate.planner) or usual
            planner = make(order, settings.batch_size, settings.last_batch)
            if isinstance(planner, UnitPlanner):
                identity = (
                    replace(self.identity(), shuffle_window=window, lanes=lanes),
                    planner.units.lengths.digest,
                )
                planner.units.remember = lambda epoch, count: remembered(
                    lambda: (identity, epoch), order.size, count
                )
            self._planner = (window, lanes), planner
        return self._planner[1]

    def lengths_digest(self) -> str | None:
        lengths = self._lengths or (self.lengths(InlineExecutor()) if self.settings.batching else None)
        return lengths.digest if lengths else None

    def _window(self, tree: Op) -> int:
        chosen = self.settings.shuffle_window or self.settings.restored_window
        return min(chosen or default_window(tree.layout, self.lanes), -(-tree.count // self.lanes))

    def _executor_at_hand(self) -> Executor:
        """This thread, if using the loader's would start a Ray, which would forestall the user's own."""
        if self.settings.service is not None or uses_ray():
            return self.executor()
        return InlineExecutor(disk_cache=self._registration.disk_cache)


def _leads_to(planner: Planner, earlier: Position, later: Position) -> bool:
    if earlier.epoch != later.epoch:
        return earlier.epoch < later.epoch
    steps = planner.steps_done(later) - planner.steps_done(earlier)
    return steps >= 0 and planner.advanced(earlier, steps) == later
