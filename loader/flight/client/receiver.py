"""The steps from some state onwards, from several nodes in turn, whichever of them come and go."""

import os
import time
from collections import deque
from contextlib import suppress
from typing import Any

from loader.flight.client.address import LostError
from loader.flight.client.calls import Patience
from loader.flight.client.feed import Feed
from loader.flight.client.link import Link
from loader.flight.client.routes import Needs, Route
from loader.metrics.stats import Stats
from loader.settings import Settings
from workers.columns.buffers import Block, Recycler, fresh
from workers.common.errors import LoaderError, StateError
from workers.protocol.status import Usage

_ROUTE_SECONDS = 1.0
_POLL_SECONDS = 0.25
_LEAST_SILENCE, _MOST_SILENCE = 3.0, 10.0  # an endpoint that is well sends something each second
_LEAST_AHEAD = 32  # steps
_BLOCKS_KEPT = 256


class Receiver:
    """`request` is what all tickets have in common. Its state is that of the first step."""

    def __init__(
        self, link: Link, request: dict[str, Any], needs: Needs, settings: Settings, stats: Stats
    ) -> None:
        self._link, self._request, self._needs = link, request, needs
        self._settings, self._stats = settings, stats
        self._state: dict[str, Any] = request["state"]  # after the last step that was taken from a feed
        self._kept: deque[dict[str, Any]] = deque()  # from feeds that have been closed since
        self._route: Route = []
        self._feeds: list[Feed] = []
        self._turn = self._taken = 0
        self._route_at, self._route_seconds = 0.0, _ROUTE_SECONDS
        self._workers: dict[str, list[str]] = {}
        self._memory = Recycler(Block, _BLOCKS_KEPT)
        self._silence = min(max(settings.timeout / 4, _LEAST_SILENCE), _MOST_SILENCE)
        self._pid = os.getpid()
        self._is_closed = False
        _keep_freed_memory()

    def take(self) -> dict[str, Any]:
        if os.getpid() != self._pid:
            raise StateError("This loader was in use when its process forked. Connect after the fork.")
        patience: Patience | None = None
        silent, last = 0.0, time.monotonic()
        while not self._is_closed:
            try:
                if not self._feeds or last > self._route_at + self._route_seconds:
                    self._follow_route()
                if step := self._kept.popleft() if self._kept else self._next(_POLL_SECONDS):
                    if patience:
                        patience.note_answer()
                    return step
                # Time that this process spent suspended is not the endpoint's silence.
                feed, now = self._feeds[self._turn], time.monotonic()
                silent, last = 0.0 if feed.heard_at > last else silent + min(now - last, 1.0), now
                if silent > self._silence:
                    raise LostError(feed.endpoint, f"it has sent nothing for {silent:.0f} s")
            except LostError as error:
                self._link.routes.note_lost(error)
                self._close_feeds()
                self._stats.retries += 1
                patience = patience or Patience(self._link.calls.address, self._settings.timeout - silent)
                patience.bear(error)
                silent, last = 0.0, time.monotonic()
        raise StateError("The loader was closed while a batch was awaited. Connect again.")

    def close(self) -> None:
        self._is_closed = True
        if os.getpid() == self._pid:
            self._close_feeds()

    def _next(self, seconds: float) -> dict[str, Any] | None:
        if step := self._feeds[self._turn].take(seconds):
            self._state, self._taken = self._state | step["state"], self._taken + 1
            self._route_seconds = _ROUTE_SECONDS
            if self._taken == self._route[self._turn][1]:
                self._turn, self._taken = (self._turn + 1) % len(self._feeds), 0
        return step

    def _follow_route(self) -> None:
        """The steps that have arrived are kept, so that the trainer has them while new feeds start."""
        route, self._route_at = self._link.routes.choose(self._needs, waits=not self._route), time.monotonic()
        if self._feeds and route == self._route:
            return
        with suppress(LostError, LoaderError):  # the new feeds meet it again, if it lasts
            while self._feeds and len(self._kept) < _LEAST_AHEAD and (step := self._next(0.0)):
                self._kept.append(step)
        if self._feeds:  # or nodes that come and go could keep a slow first step from ever arriving
            self._route_seconds *= 2
        self._close_feeds()
        first, period, calls = 0, sum(steps for _, steps in route), self._link.calls
        self._route, self._turn, self._taken, self._workers = route, 0, 0, {}
        for endpoint, steps in route:
            ticket = self._request | {"state": self._state}
            ticket["share"] = [first, steps, period] if len(route) > 1 else None
            ticket["ahead"] = [max(2 * steps, _LEAST_AHEAD), self._settings.prefetch_bytes * steps // period]
            self._feeds.append(
                Feed(
                    calls.address, endpoint, calls.request(**ticket), self._memory.allocate, self._note_effort
                )
            )
            first += steps

    def _close_feeds(self) -> None:
        feeds, self._feeds = self._feeds, []
        for feed in feeds:
            feed.close()

    def _note_effort(self, endpoint: str, effort: dict[str, Any]) -> None:
        stats, self._workers[endpoint] = self._stats, effort["workers"]
        stats.worker_names = sorted({name for names in self._workers.values() for name in names})
        stats.workers, stats.retries = len(stats.worker_names), stats.retries + effort["retries"]
        stats.worker_seconds += effort["worker_seconds"]
        for name, usage in effort["by_worker"].items():
            stats.count_usage(name, Usage(**{key: usage[key] for key in Usage.__slots__}))


def _keep_freed_memory() -> None:
    """gRPC mallocs each message, and fresh pages for it would cost as much as receiving it.

    glibc stops giving memory back below twice the largest block, of up to 32 MiB, that has been freed.
    """
    fresh(31 << 20)
