"""Which worker this is, and which of the user's functions each of its threads is in.

That keeps a slow function from being taken for a stalled worker.
"""

import threading
import time
from collections.abc import Callable

from workers.protocol.status import UserCall

_RUNNING: dict[int | None, "Running"] = {}  # by thread
_NUMBERS: dict[int | None, int] = {}  # by thread, or by None for a worker that is a process


class Running:
    """Entered by the thread that runs the function. Other threads call `describe` to learn how far it is."""

    def __init__(self, describe: Callable[[], str]) -> None:
        self.describe = describe
        self.called_at = time.monotonic()

    def __enter__(self) -> "Running":
        _RUNNING.setdefault(threading.get_ident(), self)  # the outermost, if it reads a dataset itself
        return self

    def __exit__(self, *exception: object) -> None:
        if _RUNNING[threading.get_ident()] is self:
            del _RUNNING[threading.get_ident()]


def user_call_in(thread: int | None) -> UserCall | None:
    running = _RUNNING.get(thread)
    return UserCall(running.describe(), time.monotonic() - running.called_at) if running else None


def set_worker_number(number: int, thread: int | None = None) -> None:
    _NUMBERS[thread] = number


def worker_number() -> int:
    return _NUMBERS.get(threading.get_ident(), _NUMBERS.get(None, 0))
