"""When to try again, and for how long."""

import math
import random
import time
from collections.abc import Callable
from typing import TypeVar

Answer = TypeVar("Answer")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_FIRST_THROTTLED_PAUSE = 0.1


def retry_seconds(timeout: float) -> float:
    return timeout / 30


class Backoff:
    """Growing pauses that use up `retry_seconds`. With `counts_attempts`, the time between them does too."""

    def __init__(self, timeout: float, counts_attempts: bool = True) -> None:
        self._left, self._pause = retry_seconds(timeout), _FIRST_PAUSE
        self._counts_attempts = counts_attempts
        self._resumed_at = math.inf

    def next_pause(self) -> float:
        """In seconds. 0 when it is time to give up."""
        now = time.monotonic()
        self._left -= max(now - self._resumed_at, 0.0) if self._counts_attempts else 0.0
        # Jitter keeps workers from all coming back at once. tenacity's would draw from the global generator.
        pause = max(min(self._pause * random.SystemRandom().uniform(0.5, 1.0), self._left), 0.0)
        self._left, self._resumed_at = self._left - pause, now + pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return pause


def throttled_pause(count: int, timeout: float) -> float:
    """After a store has said `count` times running that it is busy. These grow longer than other pauses."""
    longest = min(_FIRST_THROTTLED_PAUSE * 2 ** min(count - 1, 30), retry_seconds(timeout))
    return float(longest * random.SystemRandom().uniform(0.5, 1.0))


def retrying(
    work: Callable[[], Answer],
    timeout: float,
    should_retry: Callable[[object], bool],
    on_retry: Callable[[], None],
) -> Answer:
    """Repeat `work` while `should_retry` holds for its answer or error. Returns or raises the last one."""
    # Not tenacity: this runs for every read, and its 60 microseconds would slow `dataset[i]` by a quarter.
    backoff = Backoff(timeout)
    while True:
        try:
            answer = work()
            if not (should_retry(answer) and (pause := backoff.next_pause())):
                return answer
        except Exception as error:
            if not (should_retry(error) and (pause := backoff.next_pause())):
                raise
        on_retry()
        time.sleep(pause)


def polling(work: Callable[[], Answer], seconds: float, pause: float, *errors: type[Exception]) -> Answer:
    """Repeat `work` at even intervals while it raises one of `errors`. After `seconds`, that is raised."""
    import tenacity  # here, since it is slow to import

    stop, wait = tenacity.stop_after_delay(seconds), tenacity.wait_fixed(pause)
    retry = tenacity.retry_if_exception_type(errors)
    return tenacity.Retrying(stop=stop, wait=wait, retry=retry, reraise=True)(work)
