"""A store that keeps what has been read of one file, so that a scan and a later read fetch it once."""

import bisect
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import IO

from workers.common.cache_dir import scratch_folder
from workers.io.stores.base import Entry, Remote, Url


class KeptStore:
    """The bytes lie in a file with no name, which goes with it. A full disk only costs another fetch."""

    def __init__(self, url: Url) -> None:
        self._key = url.key
        self.is_keeping = True
        self._store = url.store
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._stamp: tuple[int, int] | None = None
        self._edges: list[int] = []  # the starts and stops of the spans that are kept, in order

    def __repr__(self) -> str:
        return repr(self._store)

    @property
    def secrets(self) -> Iterable[str]:
        return self._store.secrets

    @property
    def advice(self) -> str:
        return self._store.advice

    def look(self, key: str) -> Entry | None:
        return self._store.look(key)

    def entries(self, folder: str) -> list[Entry]:
        return self._store.entries(folder)

    def open(self, key: str, ahead: int = 0) -> Remote:
        remote = self._store.open(key, ahead)
        if key == self._key:
            self._stamp = self._stamp or remote[:2]
        if (key, remote[:2]) != (self._key, self._stamp):
            return remote

        def read(start: int, size: int) -> bytes:
            if (kept := self._load(start, size)) is not None:
                return kept
            data = remote.read(start, size)
            if self.is_keeping and len(data) == size:
                self._keep(start, data)
            return data

        return remote._replace(read=read)

    def _load(self, start: int, size: int) -> bytes | None:
        edges = self._edges
        place = bisect.bisect_right(edges, start)
        with suppress(OSError):
            if self._file and place % 2 and start + size <= edges[place]:
                return os.pread(self._file.fileno(), size, start)
        return None

    def _keep(self, start: int, data: bytes) -> None:
        with self._lock, suppress(OSError):
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            edges, stop = self._edges, start + os.pwrite(self._file.fileno(), data, start)
            low, high = bisect.bisect_left(edges, start), bisect.bisect_right(edges, stop)
            self._edges = [*edges[:low], *[start] * (1 - low % 2), *[stop] * (1 - high % 2), *edges[high:]]


def keeping(path: str) -> str:
    """The same file. If it is remote, it is in a `KeptStore` of its own."""
    return Url(str(path), KeptStore(path), path.key, path.size) if isinstance(path, Url) else path


def stop_keeping(path: str) -> None:
    """What has been kept stays."""
    if isinstance(path, Url) and isinstance(path.store, KeptStore):
        path.store.is_keeping = False
