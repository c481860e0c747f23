"""Which worker should get a call now, if any."""

import time
from collections import Counter, defaultdict

from loader.executors.calls import Attempt, Call
from loader.executors.handles import Handles, WorkerHandle

_MOST_OUTSTANDING = 3  # per worker, so that one loader can't bury the others' calls
_OWNER_START_SECONDS = 15.0


class Router:
    """Made for one round of sending. An attempt older than `patience` is overdue, and its worker stuck."""

    def __init__(self, handles: Handles, attempts: list[Attempt], patience: float) -> None:
        self._handles = handles
        self._patience = patience
        self._now = time.monotonic()
        self._loads = Counter(attempt.worker for attempt in attempts if not attempt.call.is_brief)
        late = (a for a in attempts if a.is_overtaken or a.seconds > patience + a.call.allowance)
        self._stuck = {attempt.worker for attempt in late}
        self._attempts: dict[Call, list[Attempt]] = defaultdict(list)
        for attempt in attempts:
            self._attempts[attempt.call].append(attempt)

    def choose(self, call: Call) -> WorkerHandle | None:
        """The choice is counted as made."""
        if self._now < call.not_before:
            return None
        sound = [worker for worker in self._handles.ready(call.needs_trees) if worker not in self._stuck]
        sound = [worker for worker in sound if worker not in call.unreadable_on] or sound
        if not call.is_cached:
            sound = [worker for worker in sound if worker.latency.rests_until <= self._now] or sound
        choose = self._for_another_try if call in self._attempts else self._for_first
        workers = choose(call, sound)
        chosen = min(workers, key=lambda w: (self._loads[w], not self._handles.is_near(w)), default=None)
        if chosen:
            self._loads[chosen] += not call.is_brief
        return chosen

    def _for_first(self, call: Call, sound: list[WorkerHandle]) -> list[WorkerHandle]:
        if (owner := call.owner) and (owner in sound or self._is_starting(owner, call)):
            sound = [worker for worker in sound if worker is owner]
        elif owner and call.is_cached:  # every rank turns to the same stand-in
            sound = sorted(sound, key=lambda worker: (worker.number < owner.number, worker.number))[:1]
        return [worker for worker in sound if call.is_brief or self._loads[worker] < _MOST_OUTSTANDING]

    def _is_starting(self, worker: WorkerHandle, call: Call) -> bool:
        is_unready = worker not in self._handles.ready(call.needs_trees)
        is_expected = worker in self._handles.workers and is_unready and not worker.problem
        return is_expected and self._now < worker.silent_since + _OWNER_START_SECONDS

    def _for_another_try(self, call: Call, sound: list[WorkerHandle]) -> list[WorkerHandle]:
        """Only idle workers, so that it delays no first try."""
        attempts = self._attempts[call]
        # Each further try waits twice as long, so that a call that hangs doesn't soon take every worker.
        waited = (attempts[-1].seconds - call.allowance) / 2 ** (len(attempts) - 1)
        idle = [worker for worker in sound if not self._loads[worker]]
        if waited > self._patience:
            return idle
        is_movable = call.rows > 0 and call.goes_by_rows and not call.is_cached
        return [worker for worker in idle if is_movable and worker.latency.outpaces(waited, call.rows)]
