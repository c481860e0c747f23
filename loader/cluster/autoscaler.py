"""How many workers a service should have, from its workers' and trainers' counters. It knows nothing of Ray.

If 2 workers are busy and the trainers wait for 75% of the time, they would take batches 4 times as fast. So
their demand is 8 workers, and with headroom 9.
"""

import math
import time
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

_HEADROOM = 1.1
_STARVED, _BUSY = 0.04, 0.75  # shares of the trainers' time and of the workers'
_MOST_GROWTH = 4
_SURPLUS = 0.95  # a smaller change in demand is noise
_SETTLING_SECONDS, _LEAST_SECONDS, _MOST_SECONDS = 2.0, 4.0, 30.0
_LEAST_CALLS = 3  # for each worker, whose time is counted only as each call ends
_TRIAL_GROWTH, _LEAST_GAIN = 1.5, 1.1
_IDLE_MEASURES = 8  # for which new workers may be idle, while trainers find their node
_BOUND_PERIODS = 10  # of `shrink_after`, for which a change that had to be undone isn't tried again
_CHANGES_KEPT = 20


class WorkerTotals(NamedTuple):
    """`reading` includes unpacking shards, which `cpu` tells from waiting for storage."""

    time: float
    calls: int
    working: float
    reading: float
    cpu: float
    rows: float
    is_in_long_call: bool = False


class TrainerTotals(NamedTuple):
    """`usable` is the most workers that it uses."""

    time: float
    waiting: float
    worker_seconds: float
    records: int
    usable: int


class Sample(NamedTuple):
    """`size` is the workers that are asked for, and `workers` has those that run."""

    time: float
    size: int
    workers: dict[Hashable, WorkerTotals]
    trainers: dict[Hashable, TrainerTotals]


class Decision(NamedTuple):
    time: float
    previous: int
    workers: int
    reason: str


class _Load(NamedTuple):
    """Between two samples. `busy` and `occupied` are in workers, the second with the waits for storage.

    `rate` is the workers' rows a second. The trainers' would include what they had prefetched.
    """

    busy: float
    occupied: float
    wait: float
    rate: float


class _Trial(NamedTuple):
    """The workers and the rate before growing."""

    workers: int
    rate: float
    idle_measures: int = 0


class _Bound(NamedTuple):
    workers: int
    until: float


class Autoscaler:
    def __init__(self, least: int, most: int, shrink_after: float) -> None:
        self.decision = Decision(time.time(), least, least, "Nothing has been measured yet.")
        self.changes: deque[Decision] = deque(maxlen=_CHANGES_KEPT)
        self._least, self._most, self._shrink_after = least, most, shrink_after
        self._start: Sample | None = None
        self._is_settled = False
        self._needed: deque[tuple[float, int]] = deque()  # lately, with the times
        self._changed_at: float | None = None
        self._trial: _Trial | None = None
        self._floor = self._ceiling = self._shrunk_from = _Bound(0, -math.inf)

    def decide(self, sample: Sample) -> int:
        """How many workers there should be. Call it about once a second."""
        self._changed_at = sample.time if self._changed_at is None else self._changed_at
        if (load := self._measure(sample)) is None:
            return max(sample.size, self._least)
        count, reason = self._grown(sample, load)
        if count == sample.size:
            count, reason = self._shrunk(sample, load) or (count, reason)
        self.decision = Decision(time.time(), sample.size, count, reason)
        if count != sample.size:
            self.changes.append(self.decision)
            self._changed_at, self._start = sample.time, None
        return count

    def _measure(self, sample: Sample) -> _Load | None:
        """None until the same workers have been watched for long enough."""
        start = self._start
        if start is None or start.workers.keys() != sample.workers.keys():
            self._start, self._is_settled = sample, False
            return None
        seconds = sample.time - start.time
        if not self._is_settled:  # new workers have yet to be sent their trees
            if seconds >= _SETTLING_SECONDS:
                self._start, self._is_settled = sample, True
            return None
        calls = sum(each.calls - start.workers[key].calls for key, each in sample.workers.items())
        is_coarse = sample.trainers and calls < _LEAST_CALLS * len(sample.workers)
        if seconds < (min(_MOST_SECONDS, self._shrink_after) if is_coarse else _LEAST_SECONDS):
            return None
        if start.trainers.keys() != sample.trainers.keys():  # whose rows may take more or less work
            self._trial, self._ceiling = None, _Bound(0, -math.inf)
        self._start = sample
        return _load_between(start, sample)

    def _grown(self, sample: Sample, load: _Load) -> tuple[int, str]:
        count, running = sample.size, len(sample.workers)
        facts = f"The trainers wait {load.wait:.0%} of the time, and "
        facts += f"{load.busy:.1f} of {running} workers are busy"
        if load.wait < _STARVED:
            self._trial, self._ceiling = None, _Bound(0, -math.inf)
            return count, f"{facts}, which is enough." if sample.trainers else "There are no trainers."
        if before := self._size_before_failed_trial(running, load):
            self._ceiling = _Bound(before, sample.time + _BOUND_PERIODS * self._shrink_after)
            return before, f"{facts}, but they deliver no more than {before} did."
        if load.busy < _BUSY * running:
            limit = "storage" if _waits_for_storage(load, running) else "in the trainers or the network"
            return count, f"{facts}. The limit is {limit}, so more workers wouldn't help."
        if running < count:
            return count, f"{facts}. Another {count - running} are waiting for room."
        usable = sum(trainer.usable for trainer in sample.trainers.values())
        limits = {self._most: "That is the max.", usable: "Their workers= lets them use no more."}
        if sample.time < self._ceiling.until:
            limits[self._ceiling.workers] = "More workers delivered no more when they were tried."
        demand = load.busy / (1 - load.wait)
        # Headroom is rounded to the nearest here and up for shrinking, so that noise moves it neither way.
        enough = max(math.ceil(demand), round(_HEADROOM * demand))
        wanted = min(enough, _MOST_GROWTH * count, *limits)
        if wanted <= count:
            return count, f"{facts}. {limits.get(wanted, 'That is about enough.')}"
        self._trial = self._trial or _Trial(count, load.rate)
        if sample.time < self._shrunk_from.until and wanted <= self._shrunk_from.workers + 1:
            self._floor = _Bound(wanted, sample.time + _BOUND_PERIODS * self._shrink_after)
        return wanted, f"{facts}, so they could use {demand:.1f}. {limits.get(wanted, '')}".rstrip()

    def _size_before_failed_trial(self, running: int, load: _Load) -> int | None:
        trial = self._trial
        if not trial or running < _TRIAL_GROWTH * trial.workers:
            return None
        self._trial = None
        if load.rate >= _LEAST_GAIN * trial.rate:
            return None
        if not _is_occupied(load, running) and trial.idle_measures < _IDLE_MEASURES:
            self._trial = trial._replace(idle_measures=trial.idle_measures + 1)
            return None
        return trial.workers

    def _shrunk(self, sample: Sample, load: _Load) -> tuple[int, str] | None:
        """To the most that it has needed lately, and by half at most."""
        now, count = sample.time, sample.size
        is_held_up = load.wait >= _STARVED and _is_occupied(load, len(sample.workers))
        self._needed.append((now, count if is_held_up else math.ceil(_HEADROOM * load.occupied)))
        while self._needed[0][0] < now - self._shrink_after:
            self._needed.popleft()
        peak = max(needed for _, needed in self._needed)
        floor = self._floor.workers if sample.trainers and now < self._floor.until else 0
        wanted = max(peak, floor, self._least, -(-count // 2))
        is_worthwhile = wanted <= (_SURPLUS * count if sample.trainers else count - 1)
        if not is_worthwhile or now < (self._changed_at or 0.0) + self._shrink_after:
            return None
        self._shrunk_from = _Bound(count, now + self._shrink_after)
        needs = f"needed at most {max(peak, 1)}" if sample.trainers else "had no trainers"
        return wanted, f"For {self._shrink_after:g} s the service has {needs}."


def _is_occupied(load: _Load, running: int) -> bool:
    return load.occupied >= _BUSY * running


def _waits_for_storage(load: _Load, running: int) -> bool:
    return load.occupied - load.busy > running - load.occupied


def _load_between(start: Sample, end: Sample) -> _Load:
    busy = occupied = rate = 0.0
    for key, now in end.workers.items():
        then = start.workers[key]
        seconds = max(now.time - then.time, 1e-9)
        working, reading, cpu, rows = ((b - a) / seconds for a, b in zip(then[2:6], now[2:6], strict=True))
        rate += rows
        busy += min(max(working, cpu), 1.0)
        occupied += min(max(working + reading, cpu, now.is_in_long_call), 1.0)
    # Each trainer counts by its use of the workers. The wait for a first batch says nothing of its demand.
    used = demanded = 0.0
    for key, latest in end.trainers.items():
        if (first := start.trainers.get(key)) and first.records and (seconds := latest.time - first.time) > 0:
            use = (latest.worker_seconds - first.worker_seconds) / seconds
            wait = min((latest.waiting - first.waiting) / seconds, 0.99)
            used, demanded = used + use, demanded + use / (1 - wait)
    return _Load(busy, occupied, 1 - used / demanded if demanded > 0 else 0.0, rate)
