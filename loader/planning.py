"""Makes a loader's planner, and keeps what is costly to make again: the lengths, and the epochs' counts."""

import time

from loader.batching import Buckets, Packed, TokenBudget
from loader.bucket_plan import BucketPlanner
from loader.lengths import Lengths, gather_lengths
from loader.plain_plan import PlainPlanner
from loader.plan import Planner
from loader.ranks import Seat
from loader.settings import Settings
from loader.source import GetPool, Source
from loader.unit_plan import BudgetPlanner, PackingPlanner
from loader.units import BudgetBatches, CutRows, FittedRows, Units


class Planning:
    def __init__(self, source: Source, settings: Settings) -> None:
        self._source = source
        self._settings = settings
        self._lengths: Lengths | None = None
        self._units: tuple[int, Units] | None = None  # with their shuffle's window
        self._gathering_seconds = 0.0

    @property
    def seconds(self) -> float:
        return self._gathering_seconds + (self._units[1].seconds if self._units else 0.0)

    @property
    def nbytes(self) -> int:
        return self._lengths.nbytes if self._lengths else 0

    def lengths(self, get_pool: GetPool) -> Lengths:
        if self._lengths is None:
            settings, started = self._settings, time.perf_counter()
            assert settings.batching is not None
            self._lengths = gather_lengths(
                self._source, settings.batching, get_pool, settings.on_error == "skip"
            )
            self._gathering_seconds = time.perf_counter() - started
        return self._lengths

    def planner(self, window: int, seat: Seat, get_pool: GetPool) -> Planner:
        settings, batching = self._settings, self._settings.batching
        order, rows = self._source.order(settings.shuffle, settings.seed, window), settings.batch_size
        rest = settings.last_batch, seat.rank, seat.world_size
        if batching is None:
            return PlainPlanner(order, rows, *rest)
        lengths = self.lengths(get_pool)
        if isinstance(batching, Buckets):
            return BucketPlanner(order, rows, *rest, lengths, batching.window_steps)
        if self._units is None or self._units[0] != window:
            if isinstance(batching, TokenBudget):
                self._units = window, BudgetBatches(order, lengths, batching.window, batching.budget, rows)
            else:
                kind = FittedRows if batching.method == "best_fit" else CutRows
                self._units = window, kind(order, lengths, batching.window, batching.length)
        if isinstance(batching, Packed):
            return PackingPlanner(order, rows, *rest, self._units[1])
        return BudgetPlanner(order, 1, *rest, self._units[1])
