"""Makes a loader's planner, and keeps what is costly to make again: the lengths, and the epochs' counts."""

import time

from loader.batching import Buckets, Packed, TokenBudget
from loader.datasets.base import GetExecutor, Source
from loader.datasets.lengths import gather_lengths
from loader.interop.ranks import ProcessRank
from loader.plans.buckets import BucketPlanner
from loader.plans.lengths import Lengths
from loader.plans.packed_planner import BudgetPlanner, PackingPlanner
from loader.plans.packing import BudgetBatches, CutRows, FittedRows, Units
from loader.plans.plain import PlainPlanner
from loader.plans.planner import Planner
from loader.settings import Settings
from workers.orders.shuffle import Ordering


class Planning:
    def __init__(self, source: Source, settings: Settings) -> None:
        self._source = source
        self._settings = settings
        self._lengths: Lengths | None = None
        self._order: tuple[int, Ordering] | None = None  # with its window
        self._units: Units | None = None  # of that order
        self._gathering_seconds = 0.0

    @property
    def seconds(self) -> float:
        return self._gathering_seconds + (self._units.seconds if self._units else 0.0)

    @property
    def nbytes(self) -> int:
        return self._lengths.nbytes if self._lengths else 0

    def lengths(self, get_executor: GetExecutor) -> Lengths:
        if self._lengths is None:
            settings, started = self._settings, time.perf_counter()
            assert settings.batching is not None
            self._lengths = gather_lengths(
                self._source, settings.batching, get_executor, settings.on_error == "skip"
            )
            self._gathering_seconds = time.perf_counter() - started
        return self._lengths

    def planner(self, window: int, process_rank: ProcessRank, get_executor: GetExecutor) -> Planner:
        settings, batching = self._settings, self._settings.batching
        if self._order is None or self._order[0] != window:
            self._order, self._units = (
                (window, self._source.order(settings.shuffle, settings.seed, window)),
                None,
            )
        order, rows = self._order[1], settings.batch_size
        rest = settings.last_batch, process_rank.rank, process_rank.world_size
        if batching is None:
            return PlainPlanner(order, rows, *rest)
        lengths = self.lengths(get_executor)
        if isinstance(batching, Buckets):
            return BucketPlanner(order, rows, *rest, lengths, batching.window_steps)
        if self._units is None:
            if isinstance(batching, TokenBudget):
                self._units = BudgetBatches(order, lengths, batching.window, batching.budget, rows)
            else:
                kind = FittedRows if batching.method == "best_fit" else CutRows
                self._units = kind(order, lengths, batching.window, batching.length)
        if isinstance(batching, Packed):
            return PackingPlanner(order, rows, *rest, self._units)
        return BudgetPlanner(order, 1, *rest, self._units)
