"""Makes a request to a store until it succeeds or its deadline passes. Errors never show credentials."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from workers.common import threads
from workers.common.errors import LoaderError, UnreadableError
from workers.common.retry import Backoff
from workers.io.stores.base import Url
from workers.io.stores.urls import without_credentials

Answer = TypeVar("Answer")

DEFAULT_TIMEOUT = 300.0

# Of the loader's timeout. The executor may repeat a request, and must hear the outcome in time.
_DEADLINE_SHARE = 1 / 3
_USUAL_SECONDS, _SLOWEST_BYTES_PER_SECOND = 4.0, 1e6
_LASTING_ERRORS = (FileNotFoundError, IsADirectoryError, PermissionError, ImportError)

_timeout: ContextVar[float] = ContextVar("timeout", default=DEFAULT_TIMEOUT)


@contextmanager
def within(timeout: float) -> Iterator[None]:
    """Fit the deadlines of this thread's requests, and of the threads that it starts, to a loader's."""
    token = _timeout.set(timeout or DEFAULT_TIMEOUT)
    try:
        yield
    finally:
        _timeout.reset(token)


def with_retries(url: Url, request: Callable[[], Answer], size: int = 0, allowance: float = 0.0) -> Answer:
    """Failures are tried again after growing pauses. Beside a slow attempt, a second one is started.

    `size` is the bytes to come, and `allowance` is further seconds for a long job.
    """
    timeout, started = _timeout.get(), time.monotonic()
    deadline = _DEADLINE_SHARE * timeout + allowance
    patience = min(_USUAL_SECONDS + size / _SLOWEST_BYTES_PER_SECOND + allowance / 20, deadline / 4)
    attempts: set[Future[Answer]] = set()
    next_at, count, backoff = started, 0, Backoff(timeout, counts_attempts=False)
    while (now := time.monotonic()) < started + deadline and not threads.EXITING.is_set():
        if now >= next_at:
            attempts.add(threads.start(request))
            next_at, count = now + patience * 2 ** (len(attempts) - 1), count + 1
        seconds = min(threads.WAIT_SLICE, next_at - now)
        if not attempts:
            time.sleep(seconds)
        ended, attempts = wait(attempts, seconds, FIRST_COMPLETED)
        for attempt in sorted(ended, key=lambda attempt: attempt.exception() is not None):
            if (error := attempt.exception()) is None or isinstance(error, LoaderError):
                return attempt.result()
            if isinstance(error, _LASTING_ERRORS) or not (pause := backoff.next_pause()):
                raise _failure(url, error, count)
            next_at = time.monotonic() + pause
    raise _failure(url, TimeoutError(f"no answer in {deadline:.0f} s"), count)


def _failure(url: Url, error: BaseException, attempts: int) -> UnreadableError:
    cause = without_credentials(str(error) or type(error).__name__, url.store.secrets).rstrip(". \n")
    if isinstance(error, FileNotFoundError):
        cause, remedy = "no such file", "Check the name, and leave files in place while they are read."
    elif isinstance(error, PermissionError):
        remedy = url.store.advice
    else:
        remedy = "Check the store's address and the network. If they are just slow, raise timeout=."
    tries = f", in {attempts} attempts" if attempts > 1 else ""
    return UnreadableError(f"can't be read on host {os.uname().nodename}{tries}: {cause}. {remedy}", path=url)
