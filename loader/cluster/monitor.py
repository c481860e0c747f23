"""Keeps the workers running. Only this kills one, since a trainer can't tell stalled from busy."""

import bisect
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError

from loader.cluster.protocol import Replacement
from loader.cluster.ray_private import OWNER_DIED
from workers.common.errors import LoaderError
from workers.common.version import __version__
from workers.protocol.status import Status, WorkerLocation
from workers.runtime.growth import VARIABLE

# A worker may make no progress for a tenth of its trainers' timeout, which leaves time to try others.
_SHARE_OF_TIMEOUT = 0.1
_LEAST_PATIENCE = 5.0


@dataclass
class StallDetector:
    """Watches one worker process. Its times are in seconds, counted only while the monitor was running."""

    status: Status
    silent: float = 0.0
    still: float = 0.0  # in a call, and using no CPU
    in_call: float = 0.0

    def hear(self, status: Status) -> None:
        before, now = self.status.activity, status.activity
        has_finished_one = status.calls_finished != self.status.calls_finished
        if not (before and now) or has_finished_one or now.method != before.method or now.user_call:
            self.still = self.in_call = 0.0
        elif now.cpu_seconds != before.cpu_seconds:
            self.still = 0.0
        self.status, self.silent = status, 0.0

    def wait(self, seconds: float) -> None:
        self.silent += seconds
        self.still += seconds
        self.in_call += seconds

    def stall(self, timeout: float) -> str | None:
        """What is wrong, if the worker should be replaced."""
        patience, activity = max(_SHARE_OF_TIMEOUT * timeout, _LEAST_PATIENCE), self.status.activity
        longest = max(timeout, patience)
        if grown := self.status.excess_growth:
            return f"kept growing, by {grown:,} bytes, while it ran your code ({VARIABLE} sets the limit)"
        # A function that holds the GIL keeps the worker from answering.
        if self.silent > (longest if activity and activity.user_call else patience):
            return f"gave no sign of life for {self.silent:.0f} s (frozen or cut off){self._doing()}"
        # The user's own code may wait for whatever it likes, for as long as a trainer waits for it.
        if activity and activity.user_call and activity.user_call.seconds > longest:
            return f"passed timeout={timeout:g}: {activity.user_call}"
        # Measured up to the last status: nothing is known of the time since.
        if activity and self.still - self.silent > patience:
            return f"made no progress for {self.still:.0f} s{self._doing()}"
        # A scan may take any time. A read that outlasts the timeout has no trainer waiting for it.
        if activity and activity.method == "read" and self.in_call - self.silent > longest:
            return f"was still at work after {self.in_call:.0f} s{self._doing()}"
        return None

    def _doing(self) -> str:
        activity = self.status.activity
        if activity is None:
            return f", last heard from after {self.status.calls_finished:,} calls"
        return f", in a call to {activity.method}" + (f", on {activity.path}" if activity.path else "")


_STATUS_SECONDS = 1.0
_MOST_STATUSES_PER_SECOND = 200
_LONGEST_TICK = 2.0  # a longer gap means that this process was suspended, not that a worker stalled
_MOST_FAILED_STARTS = 3
_FAILED_START_PAUSE = 10.0
_LEAST_START_SECONDS = 60.0
_MOST_REMEMBERED = 50


@dataclass(eq=False)
class Watched:
    """A worker's number and its current actor. `detector` is None while the actor isn't running."""

    number: int
    actor: Any
    detector: StallDetector | None = None
    asked: "Future[Any] | None" = None
    ask_at: float = 0.0
    down_seconds: float = 0.0
    killed: WorkerLocation | None = None
    failed_starts: int = 0
    problem: str = ""

    @property
    def cannot_start(self) -> bool:
        return self.failed_starts >= _MOST_FAILED_STARTS

    @property
    def node(self) -> str | None:
        return self.detector.status.where.node_id if self.detector else None

    @property
    def state(self) -> str:
        return "running" if self.detector else "failing" if self.cannot_start else "waiting"


class Monitor:
    def __init__(self, start_worker: Callable[[int], Any]) -> None:
        self.workers: list[Watched] = []
        self.replaced: deque[Replacement] = deque(maxlen=_MOST_REMEMBERED)
        self._start_worker = start_worker
        self._ticked_at = time.monotonic()

    def scale(self, count: int) -> None:
        # From the top down, so that a manager that dies halfway leaves no gap for the next to fill.
        self.remove(self.workers[count:][::-1])
        used = {worker.number for worker in self.workers}
        self.add([number for number in range(count) if number not in used][: count - len(used)])

    def add(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            worker = Watched(number, self._start_worker(number))
            bisect.insort(self.workers, worker, key=lambda each: each.number)

    def remove(self, workers: Iterable[Watched]) -> None:
        for worker in workers:
            self.workers.remove(worker)
            ray.kill(worker.actor)

    def move(self, worker: Watched, reason: str) -> None:
        """It is placed anew once Ray says that it has gone."""
        worker.killed = worker.detector.status.where if worker.detector else None
        self._note(worker, reason)
        ray.kill(worker.actor)

    def tick(self, timeout: float) -> None:
        """Poll the workers, and replace those that have died or stalled. `timeout` is the trainers'."""
        now = time.monotonic()
        elapsed, self._ticked_at = min(now - self._ticked_at, _LONGEST_TICK), now
        for worker in self.workers:
            if worker.detector:
                worker.detector.wait(elapsed)
            if worker.asked and worker.asked.done():
                future, worker.asked = worker.asked, None
                self._hear(worker, future)
            self._judge(worker, elapsed, timeout)
            if worker.asked is None and now >= worker.ask_at:
                worker.asked = worker.actor.status.remote(__version__).future()
                worker.ask_at = now + max(_STATUS_SECONDS, len(self.workers) / _MOST_STATUSES_PER_SECOND)

    def _hear(self, worker: Watched, future: "Future[Any]") -> None:
        answer = future.exception() or future.result()
        if isinstance(answer, Status):
            if worker.detector and worker.detector.status.where != answer.where:
                self._note(worker, "died")
            if answer.where != worker.killed:
                worker.detector = worker.detector or StallDetector(answer)
                worker.detector.hear(answer)
                worker.down_seconds, worker.failed_starts, worker.problem = 0.0, 0, ""
            return
        self._note(worker, "died, or lost its node")
        worker.problem = str(answer).strip()
        if isinstance(answer, LoaderError):
            worker.failed_starts = _MOST_FAILED_STARTS
        # Ray restarts a worker that crashes. This one was removed, lost its node or never started.
        elif isinstance(answer, ActorDiedError | ActorUnschedulableError):
            worker.failed_starts += OWNER_DIED not in worker.problem  # as when a group's rank has finished
            worker.actor = self._start_worker(worker.number)
            worker.ask_at += _FAILED_START_PAUSE * worker.cannot_start

    def _judge(self, worker: Watched, elapsed: float, timeout: float) -> None:
        if worker.detector is None:
            worker.down_seconds += elapsed
            # It may have frozen while starting.
            if worker.down_seconds > max(timeout / 2, _LEAST_START_SECONDS):
                worker.down_seconds = 0.0
                ray.kill(worker.actor, no_restart=False)
        elif reason := worker.detector.stall(timeout):
            status = worker.detector.status
            self._note(worker, reason, status.activity.stack if status.activity else None)
            worker.killed = status.where
            ray.kill(worker.actor, no_restart=False)

    def _note(self, worker: Watched, reason: str, stack: str | None = None) -> None:
        if worker.detector:
            where, worker.detector = worker.detector.status.where, None
            replacement = Replacement(time.time(), worker.number, where.host, where.pid, reason, stack)
            self.replaced.append(replacement)
