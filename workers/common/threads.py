"""Daemon threads. Unlike those of `concurrent.futures`, one that is stuck doesn't keep the process alive."""

import atexit
import contextvars
import functools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Waits are made in slices, which use a little CPU: a worker that uses none is taken for stalled.
WAIT_SLICE = 0.25
_EXIT_SECONDS = 5.0
_THREAD_NAME = "shardloader-io"

EXITING = threading.Event()
CLOSED_AT_EXIT: weakref.WeakSet[Any] = weakref.WeakSet()  # whose threads wait for work


def start(work: Callable[..., Result], *arguments: Any) -> "Future[Result]":
    """In a new thread, which sees the caller's context variables."""
    outcome: Future[Result] = Future()
    run = functools.partial(contextvars.copy_context().run, settle, outcome, work, *arguments)
    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    return outcome


def settle(outcome: "Future[Result]", work: Callable[..., Result], *arguments: Any) -> None:
    try:
        outcome.set_result(work(*arguments))
    except BaseException as error:
        outcome.set_exception(error)


def result_of(outcome: "Future[Result]") -> Result:
    while not outcome.done():
        wait([outcome], WAIT_SLICE)
    return outcome.result()


def in_threads(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """Each item's result, in order. After a failure no more are begun, and the earliest is raised."""
    if len(items) <= 1 or threads <= 1:
        return list(map(function, items))
    results: list[Any] = [None] * len(items)
    failures: dict[int, BaseException] = {}
    waiting = deque(range(len(items)))

    def serve() -> None:
        while not failures:
            try:
                place = waiting.popleft()
            except IndexError:
                return
            try:
                results[place] = function(items[place])
            except BaseException as error:
                failures[place] = error

    try:
        for server in [start(serve) for _ in range(min(threads, len(items)))]:
            result_of(server)
    finally:
        waiting.clear()
    if failures:
        raise failures[min(failures)]
    return results


@atexit.register
def _let_threads_end() -> None:
    """A thread that leaves native code while Python is finalising can abort the process."""
    EXITING.set()
    for owner in list(CLOSED_AT_EXIT):
        owner.close()
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME and thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))
