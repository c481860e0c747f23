"""Keeps a number of workers running. Nothing else kills one: a trainer's wait includes others' queues."""

import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError

from loader.cluster.placement import Hiring
from loader.cluster.protocol import Replacement
from workers.common.errors import LoaderError
from workers.common.version import __version__
from workers.protocol.status import Pulse, Whereabouts

# A worker may stand still for a tenth of its trainers' timeout, which leaves time to try others.
_SHARE_OF_TIMEOUT = 0.1
_LEAST_PATIENCE = 5.0


@dataclass
class Vitals:
    """One process's. The three times are seconds that were counted while the watcher itself was running."""

    pulse: Pulse
    silent: float = 0.0
    still: float = 0.0  # in a call, and using no CPU
    in_call: float = 0.0

    def hear(self, pulse: Pulse) -> None:
        before, now = self.pulse.activity, pulse.activity
        if before is None or now is None or pulse.calls_finished != self.pulse.calls_finished:
            self.still = self.in_call = 0.0
        elif now.cpu_seconds != before.cpu_seconds:
            self.still = 0.0
        self.pulse, self.silent = pulse, 0.0

    def wait(self, seconds: float) -> None:
        self.silent += seconds
        self.still += seconds
        self.in_call += seconds

    def stall(self, timeout: float) -> str | None:
        """What is wrong, if the worker should be replaced."""
        patience, activity = max(_SHARE_OF_TIMEOUT * timeout, _LEAST_PATIENCE), self.pulse.activity
        if self.silent > patience:
            return f"gave no sign of life for {self.silent:.0f} s (frozen or cut off){self._doing()}"
        # Measured up to the last pulse: nothing is known of the time since.
        if activity and self.still - self.silent > patience:
            return f"made no progress for {self.still:.0f} s{self._doing()}"
        # A scan may take any time. A read that outlasts every trainer's wait is of use to none.
        if activity and activity.method == "read" and self.in_call - self.silent > max(timeout, patience):
            return f"was still at work after {self.in_call:.0f} s{self._doing()}"
        return None

    def _doing(self) -> str:
        activity = self.pulse.activity
        if activity is None:
            return f", last heard from after {self.pulse.calls_finished:,} calls"
        return f", in a call to {activity.method}" + (f", on {activity.path}" if activity.path else "")


_PULSE_SECONDS = 1.0
_MOST_PULSES_PER_SECOND = 200
_LONGEST_TICK = 2.0  # more than this was time that we were suspended, and is not the workers' fault
_MOST_FAILED_STARTS = 3
_FAILED_START_PAUSE = 10.0
_LEAST_START_SECONDS = 60.0
_MOST_REMEMBERED = 50


@dataclass(eq=False)
class Post:
    """A worker's number, and the actor that holds it. `vitals` is None while that isn't running."""

    number: int
    actor: Any
    vitals: Vitals | None = None
    asked: "Future[Any] | None" = None
    ask_at: float = 0.0
    down_seconds: float = 0.0
    killed: Whereabouts | None = None
    failed_starts: int = 0
    trouble: str = ""

    @property
    def cannot_start(self) -> bool:
        return self.failed_starts >= _MOST_FAILED_STARTS


class Staff:
    def __init__(self, hiring: Hiring) -> None:
        self.posts: list[Post] = []
        self.replaced: deque[Replacement] = deque(maxlen=_MOST_REMEMBERED)
        self._hiring = hiring
        self._ticked_at = time.monotonic()
        self.scale(hiring.inherited())

    def scale(self, count: int) -> None:
        # From the top down, so that a manager that dies halfway leaves no gap for the next to fill.
        while len(self.posts) > count:
            ray.kill(self.posts.pop().actor)
        for number in range(len(self.posts), count):
            self.posts.append(Post(number, self._hiring.start(number)))

    def tick(self, timeout: float) -> None:
        """Take in pulses, ask for more, and replace the dead and the stalled. `timeout` is the trainers'."""
        now = time.monotonic()
        elapsed, self._ticked_at = min(now - self._ticked_at, _LONGEST_TICK), now
        for post in self.posts:
            if post.vitals:
                post.vitals.wait(elapsed)
            if post.asked and post.asked.done():
                future, post.asked = post.asked, None
                self._hear(post, future)
            self._judge(post, elapsed, timeout)
            if post.asked is None and now >= post.ask_at:
                post.asked = post.actor.pulse.remote(__version__).future()
                post.ask_at = now + max(_PULSE_SECONDS, len(self.posts) / _MOST_PULSES_PER_SECOND)

    def _hear(self, post: Post, future: "Future[Any]") -> None:
        answer = future.exception() or future.result()
        if isinstance(answer, Pulse):
            if post.vitals and post.vitals.pulse.where != answer.where:
                self._note(post, "died")
            if answer.where != post.killed:
                post.vitals = post.vitals or Vitals(answer)
                post.vitals.hear(answer)
                post.down_seconds, post.failed_starts, post.trouble = 0.0, 0, ""
            return
        self._note(post, "died, or lost its node")
        post.trouble = str(answer).strip()
        if isinstance(answer, LoaderError):
            post.failed_starts = _MOST_FAILED_STARTS
        # Ray restarts a worker that crashes. This one was removed, lost its node or never started.
        elif isinstance(answer, ActorDiedError | ActorUnschedulableError):
            post.failed_starts += "owner has died" not in post.trouble  # as when a team's rank has finished
            post.actor = self._hiring.start(post.number)
            post.ask_at += _FAILED_START_PAUSE * post.cannot_start

    def _judge(self, post: Post, elapsed: float, timeout: float) -> None:
        if post.vitals is None:
            post.down_seconds += elapsed
            # It may have frozen while starting.
            if post.down_seconds > max(timeout / 2, _LEAST_START_SECONDS):
                post.down_seconds = 0.0
                ray.kill(post.actor, no_restart=False)
        elif reason := post.vitals.stall(timeout):
            pulse = post.vitals.pulse
            self._note(post, reason, pulse.activity.stack if pulse.activity else None)
            post.killed = pulse.where
            ray.kill(post.actor, no_restart=False)

    def _note(self, post: Post, reason: str, stack: str | None = None) -> None:
        if post.vitals:
            where, post.vitals = post.vitals.pulse.where, None
            self.replaced.append(Replacement(time.time(), post.number, where.host, where.pid, reason, stack))
