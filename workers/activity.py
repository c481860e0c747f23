"""What a worker is doing and whether it is getting anywhere, seen from another of its threads."""

import sys
import time
import traceback
from contextlib import suppress

import psutil

from workers import files
from workers.health import Activity
from workers.turns import Turns

_BRIEF_SECONDS = 0.5
_FRAMES_SHOWN = 6


def long_activity(turns: Turns) -> Activity | None:
    """None unless a call has been running for a while."""
    turn, thread = turns.current, turns.thread.ident
    if turn is None or thread is None or time.monotonic() < turn.started + _BRIEF_SECONDS:
        return None
    stack = traceback.format_stack(sys._current_frames()[thread], limit=_FRAMES_SHOWN)
    return Activity(turn.method, files.path_open_in(thread), "".join(stack), _cpu_seconds(thread))


def _cpu_seconds(thread: int) -> float:
    """Of the thread and of child processes. Storage that is slow, but answers, keeps this rising."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.process_time()
    seconds = time.clock_gettime(time.pthread_getcpuclockid(thread))
    with suppress(psutil.Error):
        seconds += sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    return seconds
