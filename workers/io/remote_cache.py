"""Keeps ranges of remote files on this node's disk, for `Loader(disk_cache=...)`.

An epoch reads everything once, so evicting the oldest would evict each range just before its next use. It
keeps what fits instead, and evicts only the datasets that nothing is reading.
"""

import hashlib
import os
import struct
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workers.columns.buffers import Memory
from workers.common.cache_dir import cache_folder, replace_file
from workers.common.disk_caches import REMOTE, on_disk, remove
from workers.io.stores.base import Url
from workers.native import kernels

_HEADER = struct.Struct("<8sQqI4x")  # magic, the file's size and version, and the bytes' CRC-32C
_MAGIC = b"SLRANGE1"
_IDLE_SECONDS, _RECOUNT_SECONDS, _LOCK_SECONDS = 600.0, 30.0, 2.0

_recounted_at: dict[Path, float] = defaultdict(lambda: -_RECOUNT_SECONDS)


class RemoteCache(NamedTuple):
    """A failure of any kind is only a miss. A span of None is the whole file."""

    limit: int
    dataset: str

    def has(self, url: Url, span: range | None) -> bool:
        return os.path.exists(self._place(url, span))

    def load(self, url: Url, stamp: tuple[int, int], span: range | None) -> Memory | None:
        place = self._place(url, span)
        with suppress(OSError, struct.error):
            content = np.fromfile(place, np.uint8)
            data = content[_HEADER.size :]
            is_whole = len(data) == (stamp[0] if span is None else len(span))
            if is_whole and _HEADER.unpack_from(content.data) == (_MAGIC, *stamp, kernels.crc32c(data)):
                _note_use(place.parent)
                return data
        return None

    def store(self, url: Url, stamp: tuple[int, int], span: range | None, data: Memory) -> None:
        import filelock

        place, size = self._place(url, span), on_disk(_HEADER.size + len(data))
        header, ledger = _HEADER.pack(_MAGIC, *stamp, kernels.crc32c(data)), place.parents[1] / "size"
        with suppress(OSError):
            place.parent.mkdir(parents=True, exist_ok=True)
            _note_use(place.parent)
            # The write is made under the lock, and counted before, so a writer that dies only wastes room.
            with filelock.FileLock(ledger.with_name("lock"), _LOCK_SECONDS, fallback_to_soft=False):
                used = _used(ledger)
                if used is not None and place.exists():
                    used -= on_disk(place.stat().st_size)
                remove(place)
                if used is None or (used + size > self.limit and _is_time_to_recount(ledger)):
                    used = _evict(self.limit - size)
                fits = used + size <= self.limit
                ledger.write_text(f"{used + size * fits}\n")
                if fits:
                    replace_file(place, header, data.data)

    def _place(self, url: Url, span: range | None) -> Path:
        return cache_folder() / "remote-v1" / _key(self.dataset) / _key(f"{url} {span}")


_current: ContextVar[RemoteCache | None] = ContextVar("remote_cache", default=None)


@contextmanager
def caching(cache: RemoteCache | None) -> Iterator[None]:
    """For this thread's requests, and those of the threads that it starts."""
    token = _current.set(cache)
    try:
        yield
    finally:
        _current.reset(token)


def current_cache() -> RemoteCache | None:
    return _current.get()


def _key(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=16).hexdigest()


def _note_use(folder: Path) -> None:
    with suppress(OSError):
        (folder / "used").touch()


def _used(ledger: Path) -> int | None:
    with suppress(OSError, ValueError):
        text = ledger.read_text()
        return int(text) if text.endswith("\n") and int(text) >= 0 else None
    return None


def _is_time_to_recount(ledger: Path) -> bool:
    if is_due := time.monotonic() - _recounted_at[ledger] >= _RECOUNT_SECONDS:
        _recounted_at[ledger] = time.monotonic()
    return is_due


def _evict(most: int) -> int:
    """Whole idle datasets, the longest unused first, until at most so many bytes are left. Gives those."""
    datasets: dict[Path, list[tuple[Path, int]]] = defaultdict(list)
    used_at: dict[Path, float] = defaultdict(float)
    for path, status in REMOTE.files():
        if path.suffix == ".partial":  # whose writer has died, since it would have the lock
            remove(path)
        elif path.name == "used":
            used_at[path.parent] = status.st_mtime
        elif path.name != "size":
            datasets[path.parent].append((path, on_disk(status.st_size)))
    used = sum(size for files in datasets.values() for _, size in files)
    for folder in sorted(datasets, key=used_at.__getitem__):
        if used > most and time.time() - used_at[folder] > _IDLE_SECONDS:
            for path, size in datasets[folder]:
                remove(path)
                used -= size
    return used
