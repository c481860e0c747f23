"""Turns away calls that lack the token, or that would take more than a client's share of the endpoint."""

import hmac
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from cachetools import LRUCache
from pyarrow import flight

from loader.flight.tokens import digest_of_token

CALLS_PER_SECOND, MOST_CALLS_AT_ONCE = 100, 200  # on one connection
MOST_TASKS, MOST_TASKS_OF_A_HOST = 512, 128

_CONNECTIONS_KEPT = 16_384


class TokenCheck(flight.ServerMiddlewareFactory):  # type: ignore[misc]
    """Flight runs it before any call's handler."""

    def __init__(self, digest: bytes) -> None:
        super().__init__()
        self._digest = digest

    def start_call(self, info: Any, headers: dict[str, list[str]]) -> None:
        scheme, _, token = str(headers.get("authorization", [""])[0]).partition(" ")
        if not (scheme.lower() == "bearer" and hmac.compare_digest(digest_of_token(token), self._digest)):
            raise flight.FlightUnauthenticatedError("The token is wrong or missing.")


class Limits:
    """A `peer` is a connection as gRPC names it, such as ipv4:10.0.0.7:51234."""

    def __init__(self) -> None:
        self._allowances: LRUCache[str, tuple[float, float]] = LRUCache(_CONNECTIONS_KEPT)  # calls, and when
        self._tasks: Counter[str] = Counter()  # by host
        self._lock = threading.Lock()

    def admit_call(self, peer: str) -> None:
        with self._lock:
            now = time.monotonic()
            left, then = self._allowances.get(peer, (MOST_CALLS_AT_ONCE, now))
            left = min(left + (now - then) * CALLS_PER_SECOND, MOST_CALLS_AT_ONCE)
            self._allowances[peer] = left - (left >= 1), now
        if left < 1:
            raise flight.FlightUnavailableError(
                f"A connection may make {CALLS_PER_SECOND} calls a second. Slow down."
            )

    def admit_task(self, peer: str) -> Callable[[], None]:
        """For a stream of steps, or an action that takes a thread. Call what it returns when that ends."""
        host = peer.rpartition(":")[0]
        with self._lock:
            if self._tasks[host] >= MOST_TASKS_OF_A_HOST or self._tasks.total() >= MOST_TASKS:
                raise flight.FlightUnavailableError(
                    f"An endpoint serves {MOST_TASKS} requests at a time, and {MOST_TASKS_OF_A_HOST} of one "
                    "host's. Close the loaders that aren't in use, or add nodes."
                )
            self._tasks[host] += 1

        def release() -> None:
            with self._lock:
                self._tasks -= Counter([host])

        return release
