"""Who has a claim on which shards and caches. Each stays in a worker's memory for as long as anyone does."""

import threading
import time
from typing import NamedTuple

from workers.common.machine import return_free_memory
from workers.protocol.messages import Lease
from workers.readers.shard_cache import Claim, Slot

# A loader renews its leases well within this. One that was killed can't end them.
_LEASE_SECONDS = 60.0
_BRIEF_SECONDS = 3.0
_RECENT_BYTES = 256 << 20


class _Granted(NamedTuple):
    serial: int
    kept: object
    at: float


class Leases:
    """For any number of threads."""

    def __init__(self) -> None:
        self._granted: dict[str, _Granted] = {}
        self._recent: dict[Slot, None] = {}  # for reads with no lease, oldest first
        self._lock = threading.Lock()

    def grant(self, lease: Lease, kept: object) -> bool:
        """In place of its holder's earlier one. False if a later one has overtaken it."""
        with self._lock:
            other = self._granted.get(lease.holder)
            if other is not None and other.serial > lease.serial:
                return False
            kept = None if lease.spans is None else kept
            self._granted[lease.holder] = _Granted(lease.serial, kept, time.monotonic())
            return True

    def keep_briefly(self, kept: object) -> None:
        """For a read that has come ahead of its loader's lease."""
        with self._lock:
            self._granted[""] = _Granted(0, kept, time.monotonic() - _LEASE_SECONDS + _BRIEF_SECONDS)

    def keep_recent(self, claims: list[Claim]) -> None:
        needed = [slot for claim in claims for slot in claim.needed]
        with self._lock:
            older = [slot for slot in self._recent if slot not in needed]
            size = sum(slot.nbytes for slot in (*older, *needed))
            while older and size > _RECENT_BYTES:
                size -= older.pop(0).nbytes
            self._recent = dict.fromkeys([*older, *needed])

    def drop_expired(self) -> None:
        since = time.monotonic() - _LEASE_SECONDS
        with self._lock:
            before = len(self._granted)
            self._granted = {key: each for key, each in self._granted.items() if each.at > since}
        if len(self._granted) < before:
            return_free_memory()
