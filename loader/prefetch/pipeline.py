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
from loader.plans.planner import Chunk, Planner, Position, Share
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


class _Place(NamedTuple):
    position: Position
    passed: int = 0  # steps since the pipeline began, with those that aren't in its share


class _Asked(NamedTuple):
    start: _Place
    chunk: Chunk
    pending: Pending


class Deliveries(Protocol):
    def deliveries(self, chunk: Chunk, results: list[Result]) -> Iterator[Delivery]: ...


class Pipeline:
    """Gives the batch at any position. It is quick when that follows the last one given.

    With a `share` in its settings, it leaves out the other steps, and gives the next that is its own.
    """

    def __init__(
        self,
        planner: Planner,
        executor: Executor,
        sizer: ChunkSizer,
        requester: Requester,
        collator: Deliveries,
        settings: Settings,
        stats: Stats,
    ) -> None:
        self.sizer = sizer
        self._requester = requester
        self._requester.open()
        self._planner = planner
        self._executor = executor
        self._collator = collator
        self._stats = stats
        self._timeout = settings.timeout
        self._share = settings.share or Share()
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
        deliveries = self._deliveries(_Place(position), stop)
        if not workers.size:
            return deliveries
        return Prefetcher(deliveries, stop, self.sizer.chunk_bytes, self._executor, self._timeout)

    def _deliveries(self, place: _Place, stop: threading.Event) -> Generator[Delivery, None, None]:
        in_flight: deque[_Asked] = deque()
        self.sizer.restart()
        try:
            while True:
                place = self._top_up(in_flight, place)
                results = in_flight[0].pending.result(stop)
                start, chunk = in_flight.popleft()[:2]
                if any(result.is_over_budget for result in results):
                    self.sizer.note_over_budget(len(chunk.steps))
                    _cancel(in_flight)
                    place = start
                    continue
                self.sizer.observe(results, len(chunk.steps))
                self._stats.count_results(results)
                workers = self._executor.workers
                self._stats.workers, self._stats.retries = workers.size, workers.retries
                if workers.size:  # so that the workers go on while this chunk is assembled
                    place = self._top_up(in_flight, place)
                started = time.perf_counter()
                for delivery in self._collator.deliveries(chunk, results):
                    self._stats.assembly_seconds += time.perf_counter() - started
                    yield delivery
                    started = time.perf_counter()
                del results, delivery
        finally:
            self._requester.close()
            _cancel(in_flight)

    def _top_up(self, in_flight: deque[_Asked], place: _Place) -> _Place:
        self.sizer.workers = self._executor.workers
        while len(in_flight) < self.sizer.depth:
            others, own = self._share.next_run(place.passed)
            position = self._planner.next_with_steps(self._planner.advanced(place.position, others))
            if position is None:
                break
            start = _Place(position, place.passed + others)
            steps = min(self.sizer.next_steps(), self._planner.steps_left(position), own)
            chunk = self._planner.chunk(position, steps)
            in_flight.append(_Asked(start, chunk, self._requester.submit(position, chunk)))
            place = _Place(chunk.steps[-1].after, start.passed + steps)
        return place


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
        planner, executor, sizer, requester, collator_for(tree, settings, lengths), settings, stats
    )


def collator_for(tree: Op, settings: Settings, lengths: Lengths | None) -> Collator:
    if isinstance(settings.batching, Packed):
        return PackedCollator(tree, settings, lengths, settings.batching)
    return (FunctionCollator if settings.collate else Collator)(tree, settings, lengths)


def _cancel(in_flight: deque[_Asked]) -> None:
    while in_flight:
        in_flight.pop().pending.cancel()
