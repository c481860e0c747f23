"""The batches from a position onwards, through the epochs, fetched ahead of need."""

import math
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from typing import NamedTuple, Protocol

from loader.batching import Packed
from loader.executors.base import Executor, Pending
from loader.metrics.stats import Stats
from loader.plans.lengths import Lengths
from loader.plans.planner import Chunk, Planner, Position
from loader.prefetch.collate import Collator, Delivery
from loader.prefetch.collate_function import FunctionCollator, FunctionRequester
from loader.prefetch.collate_packed import PackedCollator
from loader.prefetch.queue import Prefetcher
from loader.prefetch.requests import Requester, pinned_places
from loader.prefetch.sizing import ChunkSizer
from loader.settings import Settings
from workers.common.errors import StateError
from workers.ops.base import Op
from workers.protocol.messages import Result


class _Asked(NamedTuple):
    start: Position
    chunk: Chunk
    pending: Pending


class Deliveries(Protocol):
    def deliveries(self, chunk: Chunk, results: list[Result]) -> Iterator[Delivery]: ...


class Pipeline:
    """Gives the batch at any position. It is quick when that follows the last one given."""

    def __init__(
        self,
        planner: Planner,
        executor: Executor,
        sizer: ChunkSizer,
        requester: Requester,
        collator: Deliveries,
        timeout: float,
        stats: Stats,
    ) -> None:
        self.sizer = sizer
        self._requester = requester
        self._requester.open()
        self._planner = planner
        self._executor = executor
        self._collator = collator
        self._stats = stats
        self._timeout = timeout
        self._running: Generator[Delivery, None, None] | Prefetcher | None = None
        self._after: Position | None = None

    def take(self, position: Position) -> Delivery:
        if self._running is None or not self._continues_to(position):
            self._running = self._start(position)
        self._after = None  # if this fails or is interrupted, the next call starts afresh
        delivery = next(self._running, None)
        if delivery is None:
            raise StateError("The loader was closed while a batch was awaited. Make a new Loader.")
        self._after = delivery.after
        return delivery

    def close(self) -> None:
        running, self._running = self._running, None
        if isinstance(running, Prefetcher):
            running.close()

    def _continues_to(self, position: Position) -> bool:
        after = self._after
        return after is not None and (position is after or position == self._planner.next_with_steps(after))

    def _start(self, position: Position) -> Generator[Delivery, None, None] | Prefetcher:
        self.close()
        self.sizer.workers = workers = self._executor.workers
        stop = threading.Event()
        deliveries = self._deliveries(position, stop)
        if not workers.size:
            return deliveries
        return Prefetcher(deliveries, stop, self.sizer.chunk_bytes, self._executor, self._timeout)

    def _deliveries(self, position: Position, stop: threading.Event) -> Generator[Delivery, None, None]:
        in_flight: deque[_Asked] = deque()
        self.sizer.restart()
        try:
            while True:
                position = self._top_up(in_flight, position)
                results = in_flight[0].pending.result(stop)
                start, chunk = in_flight.popleft()[:2]
                if any(result.is_over_budget for result in results):
                    self.sizer.note_over_budget(len(chunk.steps))
                    _cancel(in_flight)
                    position = start
                    continue
                self.sizer.observe(results, len(chunk.steps))
                self._stats.count_results(results)
                workers = self._executor.workers
                self._stats.workers, self._stats.retries = workers.size, workers.retries
                if workers.size:  # so that the workers go on while this chunk is assembled
                    position = self._top_up(in_flight, position)
                started = time.perf_counter()
                for delivery in self._collator.deliveries(chunk, results):
                    self._stats.assembly_seconds += time.perf_counter() - started
                    yield delivery
                    started = time.perf_counter()
                del results, delivery
        finally:
            self._requester.close()
            _cancel(in_flight)

    def _top_up(self, in_flight: deque[_Asked], position: Position) -> Position:
        self.sizer.workers = self._executor.workers
        while len(in_flight) < self.sizer.depth:
            if (upcoming := self._planner.next_with_steps(position)) is None:
                break
            position = upcoming
            steps = min(self.sizer.next_steps(), self._planner.steps_left(position))
            chunk = self._planner.chunk(position, steps)
            in_flight.append(_Asked(position, chunk, self._requester.submit(position, chunk)))
            position = chunk.steps[-1].after
        return position


def pipeline_for(
    tree: Op,
    window: int,
    planner: Planner,
    executor: Executor,
    lengths: Lengths | None,
    settings: Settings,
    stats: Stats,
) -> Pipeline:
    """For a counted tree."""
    pinned = pinned_places(tree.layout, window, planner.lanes)
    # A rank that ran further ahead would have its workers let go of shards that others have yet to ask for.
    lead = math.inf if pinned in (0, tree.count) else planner.lanes * pinned / 2 / planner.world_size
    sizer = ChunkSizer(tree, executor.workers, settings, planner.usual_reads, lead)
    kind = FunctionRequester if settings.collate else Requester
    requester = kind(tree, planner, executor, sizer, settings, pinned, window)
    return Pipeline(
        planner, executor, sizer, requester, collator_for(tree, settings, lengths), settings.timeout, stats
    )


def collator_for(tree: Op, settings: Settings, lengths: Lengths | None) -> Collator:
    if isinstance(settings.batching, Packed):
        return PackedCollator(tree, settings, lengths, settings.batching)
    return (FunctionCollator if settings.collate else Collator)(tree, settings, lengths)


def _cancel(in_flight: deque[_Asked]) -> None:
    while in_flight:
        in_flight.pop().pending.cancel()
