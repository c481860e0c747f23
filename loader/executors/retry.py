"""When to try again after the system failed to read a file."""

import time

from workers.common.errors import UnreadableError
from workers.protocol.messages import Result

_SHARE_OF_TIMEOUT = 1 / 30
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0


def retry_seconds(timeout: float) -> float:
    return _SHARE_OF_TIMEOUT * timeout


def is_unreadable(answer: object) -> bool:
    """Whether an error, a result or a list of results tells of such a failure."""
    if isinstance(answer, list):
        return any(map(is_unreadable, answer))
    return isinstance(answer.error if isinstance(answer, Result) else answer, UnreadableError)


class Backoff:
    def __init__(self, timeout: float) -> None:
        self._left = retry_seconds(timeout)
        self._last_at: float | None = None  # when the last pause ended
        self._pause = _FIRST_PAUSE

    def next_pause(self) -> float:
        """In seconds. 0 when it is time to give up."""
        now = time.monotonic()
        # A store takes its time to fail, having tried several times itself.
        self._left -= 0.0 if self._last_at is None else max(now - self._last_at, 0.0)
        pause = max(min(self._pause, self._left), 0.0)
        self._left, self._last_at = self._left - pause, now + pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return pause
