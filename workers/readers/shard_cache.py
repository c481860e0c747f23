"""Shards that must be fetched or decompressed, loaded once and kept in memory while they are pinned."""

import functools
import itertools
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from workers.columns.buffers import Pool
from workers.columns.column import Numbers
from workers.common import threads
from workers.common.errors import DamagedShardError, DataError, FileError
from workers.common.machine import Trimmer, memory_available, memory_limit
from workers.io.files import Stamp
from workers.orders.layout import Layout, distinct

LOADS_AT_ONCE, _LOADS_AHEAD = 8, 4
_SMALL_BYTES = 1 << 20
_SPARE_SHARDS = 8

# Shares of the node's memory. A Ray cluster ends workers once less than the first is left. A worker that
# holds less than the second isn't the cause.
_SPARE_SHARE, _NOTABLE_SHARE = 1 / 20, 1 / 256


class Loaded(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=Loaded)


@dataclass(eq=False)
class CachedShard:
    """One shard, loaded by whichever thread comes to it first."""

    load: Callable[[], Any]
    stamp: Stamp | None
    outcome: "Future[Any]" = field(default_factory=Future)
    _begun: threading.Lock = field(default_factory=threading.Lock)

    def begin(self) -> None:
        if self._begun.acquire(blocking=False):
            threads.settle(self.outcome, self.load)

    @property
    def has_failed(self) -> bool:
        return self.outcome.done() and self.outcome.exception() is not None

    @property
    def may_recover(self) -> bool:
        return self.has_failed and not isinstance(self.outcome.exception(), DamagedShardError)

    @property
    def nbytes(self) -> int:
        return self._loaded_bytes if self.outcome.done() and not self.has_failed else 0

    @functools.cached_property
    def _loaded_bytes(self) -> int:
        return int(self.outcome.result().nbytes)


@dataclass(frozen=True, eq=False)
class Pin:
    """Keeps shards in memory for as long as it is referenced."""

    needed: list[CachedShard]
    upcoming: list[CachedShard]
    _load_ahead: Callable[[list[CachedShard]], None]
    keeps: object = None  # as well

    def load(self) -> None:
        """Wait for the shards that are needed now, and start on the others. Reading raises any failure."""
        _finish(self.needed)
        self._load_ahead(self.upcoming)


class ShardCache(ABC, Generic[Value]):
    """For any number of threads. Shards are kept apart by what is wanted of them."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._trimmer = Trimmer()
        self._start_afresh()

    def pin(self, records: Numbers, upcoming: Numbers, wanted: Hashable) -> Pin:
        needed = [self._entry(shard, wanted, renews=True) for shard in self._distinct(records)]
        ahead = [self._entry(shard, wanted) for shard in self.layout.overlapping(upcoming).tolist()]
        return Pin(needed, ahead, self._load_ahead)

    def get(self, records: Numbers, wanted: Hashable) -> dict[int, Value]:
        """The records' shards by number. Raises a FileError for the first row whose shard can't be had."""
        entries = {shard: self._entry(shard, wanted) for shard in self._distinct(records)}
        _finish(list(entries.values()))
        if failed := [shard for shard, entry in entries.items() if entry.has_failed]:
            shards = self.layout.shards_of(records)
            row = int(np.isin(shards, failed).argmax())
            error = entries[shards[row]].outcome.exception()
            assert error is not None
            raise FileError(row, error) if isinstance(error, DataError) else error
        return {shard: entry.outcome.result() for shard, entry in entries.items()}

    @property
    def nbytes(self) -> int:
        shards = [ref() for ref in self._entries.valuerefs()]
        return self.pool.unused_bytes + sum(shard.nbytes for shard in shards if shard)

    def _distinct(self, records: Numbers) -> list[int]:
        shards: list[int] = distinct(self.layout.shards_of(records)).tolist()
        return shards

    def _start_afresh(self) -> None:
        self._entries: weakref.WeakValueDictionary[Hashable, CachedShard] = weakref.WeakValueDictionary()
        self._ahead: deque[weakref.ref[CachedShard]] = deque()
        self._queued: weakref.WeakSet[CachedShard] = weakref.WeakSet()
        self.pool = Pool()  # for the shards, since fresh pages would cost as much as decoding them
        self._loaders = 0
        self._lock = threading.Lock()
        self._pid = os.getpid()
        _CACHES[id(self)] = self

    def _entry(self, shard: int, wanted: Hashable, renews: bool = False) -> CachedShard:
        """`renews` one whose failure may pass, or whose file on a disk has been written since."""
        if self._pid != os.getpid():  # the threads that were loading didn't survive the fork
            self._start_afresh()
        with self._lock:
            entry = self._entries.get((shard, wanted))
            if entry is None or (renews and (entry.may_recover or entry.stamp != self._stamp(shard))):
                entry = CachedShard(functools.partial(self._read_to_cache, shard, wanted), self._stamp(shard))
                self._entries[shard, wanted] = entry
            return entry

    @abstractmethod
    def _load(self, shard: int, wanted: Hashable) -> Value: ...

    def _stamp(self, shard: int) -> Stamp | None:
        """Which changes if it has to be loaded again."""
        return None

    def _read_to_cache(self, shard: int, wanted: Hashable) -> Value:
        _check_memory(int(self.layout.sizes[shard]))
        value = self._load(shard, wanted)
        if (size := value.nbytes) > _SMALL_BYTES:
            self._trimmer.trim(cached_bytes() + size, _SPARE_SHARDS * size)
        return value

    def _load_ahead(self, entries: list[CachedShard]) -> None:
        with self._lock:
            new = [entry for entry in entries if entry not in self._queued and not entry.outcome.done()]
            self._queued.update(new)
            self._ahead.extend(map(weakref.ref, new))
            more = min(_LOADS_AHEAD - self._loaders, len(self._ahead))
            self._loaders += more
        for _ in range(more):
            threads.start(self._serve_ahead)

    def _serve_ahead(self) -> None:
        while True:
            with self._lock:
                if not self._ahead or threads.EXITING.is_set():
                    self._loaders -= 1
                    return
                entry = self._ahead.popleft()()
            if entry:
                entry.begin()


_CACHES: "weakref.WeakValueDictionary[int, ShardCache[Any]]" = weakref.WeakValueDictionary()


def cached_bytes() -> int:
    """In this process, of all datasets."""
    return sum(cache.nbytes for ref in _CACHES.valuerefs() if (cache := ref()))


def _check_memory(needed: int) -> None:
    """Other workers' shards, and everything else on the node, show in what is available."""
    cached, limit = cached_bytes(), memory_limit()
    if cached > limit // 2:
        problem = "over half the memory there"
    elif cached > _NOTABLE_SHARE * limit and (left := memory_available()) < needed + _SPARE_SHARE * limit:
        problem = f"with only {left:,} of the {limit:,} bytes there still available"
    else:
        return
    raise DataError(
        f"A worker on host {os.uname().nodename} holds {cached:,} bytes of shards for the shuffle, "
        f"{problem}, and needs more. Lower shuffle_window, or spread the workers over more machines."
    )


def _finish(entries: list[CachedShard]) -> None:
    """Load them in order, up to the first with a failure that may pass, past which no read can go."""
    sound = itertools.takewhile(lambda entry: not entry.may_recover, entries)
    due = [entry for entry in sound if not entry.outcome.done()]

    def load(entry: CachedShard) -> None:
        entry.begin()
        with suppress(DamagedShardError):
            threads.result_of(entry.outcome)

    with suppress(Exception):  # it stays in its entry
        threads.in_threads(load, due, LOADS_AT_ONCE)
