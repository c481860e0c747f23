"""Makes a request to a store until it succeeds or its deadline passes. Errors never show credentials."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from workers.common import threads
from workers.common.errors import LoaderError, MissingFileError, UnreadableError
from workers.common.retry import Backoff, throttled_pause
from workers.io.stores.base import Url
from workers.io.stores.errors import BusyError, LastingError, ThrottledError
from workers.io.stores.urls import without_credentials

Answer = TypeVar("Answer")

DEFAULT_TIMEOUT = 300.0

# Of the loader's timeout. The executor may repeat a request, and must hear the outcome in time.
_DEADLINE_SHARE = 1 / 3
_THROTTLED_SHARE = 0.9  # and that request isn't repeated
_USUAL_SECONDS, _SLOWEST_BYTES_PER_SECOND = 4.0, 1e6
_LASTING_ERRORS = (FileNotFoundError, IsADirectoryError, PermissionError, ImportError, LastingError)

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

    A store that says it is busy is asked less and less often, and never before its Retry-After.
    `size` is the bytes to come, and `allowance` is further seconds for a long job.
    """
    timeout, started = _timeout.get(), time.monotonic()
    allowed = _DEADLINE_SHARE * timeout + allowance
    patience = min(_USUAL_SECONDS + size / _SLOWEST_BYTES_PER_SECOND + allowance / 20, allowed / 4)
    deadline, last_chance = started + allowed, started + _THROTTLED_SHARE * timeout
    attempts: set[Future[Answer]] = set()
    next_at, count, backoff = started, 0, Backoff(timeout, counts_attempts=False)
    refusals, quiet_until = 0, started
    while (now := time.monotonic()) < deadline and not threads.EXITING.is_set():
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
            now = time.monotonic()
            if isinstance(error, BusyError):
                refusals, quiet_until = refusals + 1, max(quiet_until, now + error.seconds)
                if quiet_until >= last_chance:
                    raise _throttled(url, error, count, now - started)
                next_at = min(quiet_until + throttled_pause(refusals, timeout), last_chance)
                deadline = next_at + allowed
            elif isinstance(error, _LASTING_ERRORS) or not (pause := backoff.next_pause()):
                raise _failure(url, error, count)
            else:
                next_at = max(now + pause, quiet_until)
    raise _failure(url, TimeoutError(f"no answer in {allowed:.0f} s"), count)


def _throttled(url: Url, error: BusyError, attempts: int, seconds: float) -> ThrottledError:
    asked = f", and asks for a pause of {error.seconds:,.0f} s" if error.seconds else ""
    remedy = f"The store has been throttling requests for {seconds:.0f} s{asked}. Raise timeout=."
    return ThrottledError(_message(_cause(url, error), remedy, attempts), path=url)


def _failure(url: Url, error: BaseException, attempts: int) -> UnreadableError:
    cause = _cause(url, error)
    if isinstance(error, FileNotFoundError):
        cause, remedy = "no such file", "Check the name, and leave files in place while they are read."
    elif isinstance(error, LastingError):
        remedy = error.remedy
    elif isinstance(error, PermissionError):
        remedy = url.store.advice
    else:
        remedy = "Check the store's address and the network. If they are just slow, raise timeout=."
    kind = MissingFileError if isinstance(error, FileNotFoundError | IsADirectoryError) else UnreadableError
    return kind(_message(cause, remedy, attempts), path=url)


def _cause(url: Url, error: BaseException) -> str:
    return without_credentials(str(error) or type(error).__name__, url.store.secrets).rstrip(". \n")


def _message(cause: str, remedy: str, attempts: int) -> str:
    tries = f", in {attempts} attempts" if attempts > 1 else ""
    return f"can't be read on host {os.uname().nodename}{tries}: {cause}. {remedy}"
