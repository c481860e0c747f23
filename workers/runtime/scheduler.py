"""Shares one worker's time among its callers."""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from workers.functions.running import user_call_in
from workers.io import files
from workers.protocol.messages import Caller
from workers.protocol.status import Activity

_HALF_LIFE_SECONDS = 2.0
_FORGOTTEN_SECONDS = 1e-4


@dataclass(eq=False)
class Task:
    caller: Caller
    method: str
    work: Callable[[], Any]
    outcome: "Future[Any]" = field(default_factory=Future)
    arrived: float = field(default_factory=time.monotonic)
    started: float = 0.0
    behind_others: float = 0.0  # seconds that it has waited for other callers' work


class Scheduler:
    """Runs calls one at a time, all in one thread.

    It picks the job that has used the least time lately, and then that job's least served loader. Taking
    calls as they come would favour the job with the most ranks, or with the longest calls.
    """

    def __init__(self) -> None:
        self.current: Task | None = None
        self.finished = 0
        self._waiting: list[Task] = []
        self._used: dict[str | Caller, float] = {}  # seconds, by job and by caller
        self._used_at = time.monotonic()
        self._arrived = threading.Condition()
        self.thread = threading.Thread(target=self._serve, name="shardloader-work", daemon=True)
        self.thread.start()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def take(self, caller: Caller, method: str, work: Callable[[], Any]) -> Any:
        """The result of `work`, once the scheduler has run it."""
        task = Task(caller, method, work)
        with self._arrived:
            self._waiting.append(task)
            self._arrived.notify()
        return task.outcome.result()

    def _serve(self) -> None:
        while True:
            self._run(self._next())

    def _next(self) -> Task:
        used = self._used
        with self._arrived:
            self._arrived.wait_for(lambda: self._waiting)
            task = min(self._waiting, key=lambda t: (used.get(t.caller.job, 0), used.get(t.caller, 0)))
            self._waiting.remove(task)
        return task

    def _run(self, task: Task) -> None:
        task.started = time.monotonic()
        self.current = task
        try:
            task.outcome.set_result(task.work())
        except BaseException as error:
            task.outcome.set_exception(error)
        self.current = None
        self.finished += 1
        self._charge(task)

    def _charge(self, task: Task) -> None:
        now = time.monotonic()
        kept = 0.5 ** ((now - self._used_at) / _HALF_LIFE_SECONDS)
        self._used = {key: used * kept for key, used in self._used.items() if used > _FORGOTTEN_SECONDS}
        self._used_at = now
        for other in self._waiting.copy():
            other.behind_others += (now - max(task.started, other.arrived)) * (other.caller != task.caller)
        for key in (task.caller.job, task.caller):
            self._used[key] = self._used.get(key, 0) + now - task.started


_BRIEF_SECONDS = 0.5
_FRAMES_SHOWN = 6


def long_activity(scheduler: Scheduler) -> Activity | None:
    """None unless a call has been running for a while."""
    task, thread = scheduler.current, scheduler.thread.ident
    if task is None or thread is None or time.monotonic() < task.started + _BRIEF_SECONDS:
        return None
    stack = traceback.format_stack(sys._current_frames()[thread], limit=_FRAMES_SHOWN)
    path, cpu_seconds = files.path_open_in(thread), _cpu_seconds(thread)
    return Activity(task.method, path, "".join(stack), cpu_seconds, user_call_in(thread))


def _cpu_seconds(thread: int) -> float:
    """Of the thread and of child processes. Storage that is slow, but answers, keeps this rising."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.process_time()
    seconds = time.clock_gettime(time.pthread_getcpuclockid(thread))
    with suppress(psutil.Error):
        seconds += sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    return seconds
