"""Decoded values, such as pixels, in one shared buffer that all of a node's workers fill and read.

Nothing is ever evicted: every epoch reads every record, so keeping the first that fit does as well as can be.
"""

import fcntl
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from workers.columns.buffers import ALIGNMENT
from workers.columns.column import Numbers
from workers.common.machine import memory_limit
from workers.common.retry import polling
from workers.native import kernels
from workers.protocol.node_memory import open_shared

_MOST_OF_MEMORY = 2 / 3
_BUDGET_PER_SLOT = 256
_FILLING = -1

# Past this wait a lock's holder may be frozen, and going without costs only misses.
_LOCK_SECONDS, _PAUSE_SECONDS = 0.1, 0.002


class DecodedCache:
    """It opens with where its free space starts, then has each slot's place, or 0 if that isn't kept."""

    def __init__(self, descriptor: int, slots: int) -> None:
        self._descriptor = descriptor
        self._lock = threading.Lock()  # since threads share the descriptor, and so its lock
        weakref.finalize(self, os.close, descriptor)
        self.memory = kernels.map_writable(descriptor, os.fstat(descriptor).st_size)
        numbers = self.memory[: 8 * (1 + min(slots, len(self.memory) // _BUDGET_PER_SLOT))].view(np.int64)
        self._used, self._places, self._first = numbers[:1], numbers[1:], numbers.nbytes

    @classmethod
    def open(cls, key: str, slots: int, budget: int) -> "DecodedCache | None":
        """The node's one for this key, made if there is none. None if it can't be had just now."""
        name = f"shardloader-pixels-{os.getuid()}-{key}"
        size = min(budget, int(_MOST_OF_MEMORY * memory_limit()))
        if size < _BUDGET_PER_SLOT:
            return None
        descriptor = open_shared(name, lambda made: os.ftruncate(made, size), _LOCK_SECONDS)
        return None if descriptor is None else cls(descriptor, slots)

    def find(self, slots: Numbers) -> Numbers:
        """Where each is in `memory`, or 0."""
        places = self._places[np.minimum(slots, len(self._places) - 1)]
        return np.where(slots < len(self._places), np.maximum(places, 0), 0)

    def reserve(self, slots: Numbers, sizes: Numbers) -> Numbers:
        """Room for each that nobody has taken on and that fits, or 0. `publish` it once it is filled."""
        places = np.zeros(len(slots), np.int64)
        with suppress(OSError), self._locked():
            rows = np.unique(slots, return_index=True)[1]
            rows = rows[slots[rows] < len(self._places)]
            rows = rows[self._places[slots[rows]] == 0]
            start, sizes = max(int(self._used[0]), self._first), sizes + -sizes % ALIGNMENT
            rows = rows[start + sizes[rows] <= len(self.memory)]
            ends = start + np.cumsum(sizes[rows])
            rows, ends = rows[ends <= len(self.memory)], ends[ends <= len(self.memory)]
            places[rows], self._used[0] = ends - sizes[rows], ends.max(initial=start)
            self._places[slots[rows]] = _FILLING
        return places

    def publish(self, slots: Numbers, places: Numbers) -> None:
        with self._lock:  # as any lock, it orders the values' writes before these
            self._places[slots] = places

    def slots_for(self, numbers: Numbers, digests: Numbers) -> Numbers:
        """For stored values that may change. Each number has two slots, and the first holds a digest.

        The value that is seen first gets the second slot. Any other gets one that is never kept.
        """
        slots, none = 2 * numbers + 1, len(self._places)
        rows = np.flatnonzero(slots < none)
        holders, digests = slots[rows] - 1, digests[rows] | 1
        if not self._places[holders].all():
            with suppress(OSError), self._locked():
                is_free = self._places[holders] == 0
                self._places[holders[is_free]] = digests[is_free]
        slots[rows[self._places[holders] != digests]] = none
        return slots

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Raises an OSError if another process holds the lock for too long."""
        with self._lock:
            mode = fcntl.LOCK_EX | fcntl.LOCK_NB
            polling(lambda: fcntl.flock(self._descriptor, mode), _LOCK_SECONDS, _PAUSE_SECONDS, OSError)
            try:
                yield
            finally:
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
