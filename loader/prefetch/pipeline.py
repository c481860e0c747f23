"""The batches from a position onwards, through the epochs, fetched ahead of need."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator

from loader.executors.base import Pending, Pool
from loader.metrics.stats import Stats
from loader.plans.planner import Planner, Position, Run
from loader.prefetch.collate import Assembler, Delivery
from loader.prefetch.queue import Prefetcher
from loader.prefetch.requests import Fetcher
from loader.prefetch.sizing import Pacing
from workers.common.errors import StateError


class Feed:
    """Gives the batch at any position. It is quick when that follows the last one given."""

    def __init__(
        self,
        new_fetcher: Callable[[], Fetcher],
        planner: Planner,
        pool: Pool,
        assembler: Assembler,
        pacing: Pacing,
        stats: Stats,
    ) -> None:
        self._new_fetcher = new_fetcher
        self._planner = planner
        self._pool = pool
        self._assembler = assembler
        self._pacing = pacing
        self._stats = stats
        self._stream: Generator[Delivery, None, None] | Prefetcher | None = None
        self._after: Position | None = None

    def take(self, position: Position) -> Delivery:
        if self._stream is None or not self._continues_to(position):
            self._stream = self._start(position)
        self._after = None  # if this fails or is interrupted, the next call starts afresh
        delivery = next(self._stream, None)
        if delivery is None:
            raise StateError("The loader was closed while a batch was awaited. Make a new Loader.")
        self._after = delivery.after
        return delivery

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if isinstance(stream, Prefetcher):
            stream.close()

    def _continues_to(self, position: Position) -> bool:
        after = self._after
        return after is not None and (position is after or position == self._planner.next_with_steps(after))

    def _start(self, position: Position) -> Generator[Delivery, None, None] | Prefetcher:
        self.close()
        stop = threading.Event()
        deliveries = self._deliveries(position, stop)
        return Prefetcher(deliveries, stop, self._pacing.run_bytes) if self._pool.size else deliveries

    def _deliveries(self, position: Position, stop: threading.Event) -> Generator[Delivery, None, None]:
        in_flight: deque[tuple[Run, Pending]] = deque()
        self._pacing.restart()
        fetcher = self._new_fetcher()
        try:
            while True:
                position = self._top_up(fetcher, in_flight, position)
                run, pieces = in_flight[0][0], in_flight[0][1].result(stop)
                in_flight.popleft()
                self._pacing.observe(pieces)
                self._stats.count_pieces(pieces)
                self._stats.workers, self._stats.retries = self._pool.size, self._pool.retries
                if self._pool.size:  # so that the workers go on while this run is assembled
                    position = self._top_up(fetcher, in_flight, position)
                started = time.perf_counter()
                for delivery in self._assembler.deliveries(run, pieces):
                    self._stats.assembly_seconds += time.perf_counter() - started
                    yield delivery
                    started = time.perf_counter()
                del pieces, delivery
        finally:
            fetcher.close()
            for _, pending in in_flight:
                pending.cancel()

    def _top_up(
        self, fetcher: Fetcher, in_flight: deque[tuple[Run, Pending]], position: Position
    ) -> Position:
        self._pacing.workers = self._pool.size
        while len(in_flight) < self._pacing.depth:
            if (upcoming := self._planner.next_with_steps(position)) is None:
                break
            position = upcoming
            run = self._planner.run(
                position, min(self._pacing.next_steps(), self._planner.steps_left(position))
            )
            in_flight.append((run, fetcher.submit(position, run)))
            position = run.steps[-1].after
        return position
