"""Sets up a loader's planner, pool and feed, each when it is first needed."""

import time
from dataclasses import replace

from loader.assembly import Assembler, Delivery
from loader.feed import Feed
from loader.machine import memory_limit
from loader.order import Order
from loader.pacing import Pacing
from loader.plan import PlainPlanner, Planner, Position
from loader.pool import InlinePool, Pool
from loader.ranks import Seat, find_seat
from loader.service.connection import connect
from loader.settings import Settings
from loader.skips import Skips
from loader.source import GetPool, Source
from loader.state import Identity
from loader.stats import Stats
from workers.columns import Numbers
from workers.errors import ConfigError, DataError, StateError
from workers.messages import Request

_PLAN_BYTES_PER_ROW = 32


class Engine:
    def __init__(self, source: Source, settings: Settings) -> None:
        self._source = source
        self._settings = settings
        self._seat: Seat | None = None
        self._pool: Pool | None = None
        self._feed: Feed | None = None
        self._stats = Stats()
        self._skips = Skips(settings.max_skipped)
        self._is_closed = False

    def identity(self) -> Identity:
        source, settings = self._source, self._settings
        return Identity(
            source.count(), source.fingerprint(), settings.shuffle, settings.seed, settings.last_batch
        )

    def planner(self) -> Planner:
        settings, seat = self._settings, self._check_seat()
        count = self._source.count(self._scanning_pool())
        order = Order(count, settings.shuffle, settings.seed)
        return PlainPlanner(order, settings.batch_size, settings.last_batch, seat.rank, seat.world_size)

    def prepare(self) -> None:
        """Raise whatever is wrong with the settings or the schema, before a loop moves the cursor."""
        self._check_open()
        self._check_seat()
        schema = self._source.schema(self._scanning_pool())
        needed = int(self._settings.batch_size * (schema.row_bytes + _PLAN_BYTES_PER_ROW))
        if needed > memory_limit():
            raise ConfigError(
                f"batch_size is {self._settings.batch_size:,}, so a batch needs about {needed:,} bytes, and "
                f"this machine has {memory_limit():,}. Lower it, or read fewer fields."
            )

    def require_steps(self) -> None:
        count, settings = self._source.count(), self._settings
        needed = settings.batch_size * self._check_seat().world_size
        if count == 0 or (count < needed and settings.last_batch == "discard"):
            raise ConfigError(
                f"forever() would never give a batch: the dataset has {count} records, and a step takes "
                f"{needed}. Add data, or use last_batch='pad' if there is some."
            )

    def take(self, position: Position) -> Delivery:
        started = time.perf_counter()
        try:
            delivery = (self._feed or self._start_feed()).take(position)
            if delivery.skipped:
                self._skips.admit(position.epoch, delivery.skipped)
        except DataError as error:
            if self._seat and self._seat.world_size > 1:
                error.rank = self._seat.rank
            raise
        self._stats.wait_seconds += time.perf_counter() - started
        self._stats.batches += 1
        self._stats.records += delivery.rows
        return delivery

    def stats(self) -> Stats:
        if self._pool is not None:
            self._stats.workers, self._stats.retries = self._pool.size, self._pool.retries
        self._stats.skipped = list(self._skips.listed)
        return self._stats

    def close(self) -> None:
        self._is_closed = True
        if self._feed is not None:
            self._feed.close()
        self.stats()
        self._feed = self._pool = None

    def _start_feed(self) -> Feed:
        self._check_open()
        planner, schema, pool = self.planner(), self._source.schema(), self._get_pool()
        self._source.open_on(pool)
        pacing = Pacing(self._settings.prefetch_bytes, pool.size, planner.most_rows, schema.row_bytes)
        assembler = Assembler(schema, self._settings.output)
        source, skips_bad = self._source, self._settings.on_error == "skip"

        def request(records: Numbers) -> Request:
            return replace(source.request(records), skips_bad=skips_bad)

        self._feed = Feed(request, planner, pool, assembler, pacing, self._stats)
        return self._feed

    def _scanning_pool(self) -> GetPool:
        return None if self._is_closed or self._settings.workers == 0 else self._get_pool

    def _get_pool(self) -> Pool:
        settings = self._settings
        if self._pool is None and settings.workers == 0:
            self._pool = InlinePool()
        if self._pool is None:
            crew = connect(settings.workers, settings.timeout)
            from loader.ray_pool import RayPool  # after connect, which imports Ray while Ray starts

            self._pool = RayPool(crew, settings.workers, settings.timeout, settings.transport == "auto")
        return self._pool

    def _check_seat(self) -> Seat:
        found = find_seat(self._settings.rank, self._settings.world_size)
        if self._seat not in (None, found):
            raise ConfigError(
                f"This loader was first used as {self._seat}, but the process is now {found}. Initialise "
                "distributed training before the loader's first use, len() included, or give rank= and "
                "world_size=."
            )
        self._seat = found
        return found

    def _check_open(self) -> None:
        if self._is_closed:
            raise StateError(
                "This loader is closed. Make a new Loader; state_dict() carries the position over."
            )
