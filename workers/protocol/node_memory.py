"""Memory that all of a node's workers share.

It is a memfd, found by name through /proc, and so vanishes with the last worker that holds it.
"""

import glob
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from workers.common.retry import polling
from workers.protocol import shared_memory

_PAUSE_SECONDS = 0.002


def open_shared(name: str, fill: Callable[[int], object], seconds: float) -> int | None:
    """A descriptor of the node's one with this name. If there is none, one is made and given to `fill`.

    None if it can't be had within `seconds`, since the worker that is making it may be frozen.
    """
    if not shared_memory.SUPPORTED:
        return None
    with suppress(OSError), socket.socket(socket.AF_UNIX) as lock:
        # An abstract address is a lock that leaves nothing behind.
        polling(lambda: lock.bind(f"\0{name}"), seconds, _PAUSE_SECONDS, OSError)
        if (found := _find(name)) is not None:
            return found
        with open(os.memfd_create(name), "rb") as made:
            fill(made.fileno())
            return os.dup(made.fileno())
    return None


def _find(name: str) -> int | None:
    def is_it(path: str) -> bool:
        return os.readlink(path) == f"/memfd:{name} (deleted)" and os.stat(path).st_uid == os.getuid()

    for path in glob.iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            if is_it(path):
                descriptor = os.open(path, os.O_RDWR)
                if is_it(f"/proc/self/fd/{descriptor}"):  # the number may just have been reused
                    return descriptor
                os.close(descriptor)
    return None
