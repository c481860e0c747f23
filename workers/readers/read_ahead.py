"""Reads the shards that a shuffle is coming to in sequence, when their pages aren't in memory.

Storage gives a few large reads many times as fast as the small scattered ones that would follow.
"""

import functools
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from workers.columns.buffers import fresh
from workers.columns.column import Numbers
from workers.common import threads
from workers.common.errors import DataError
from workers.common.machine import memory_available
from workers.io.files import open_file
from workers.orders.layout import Layout
from workers.protocol.status import storage_reads
from workers.readers.files import CatalogFiles

_PIECE_BYTES = 4 << 20


class ReadAhead:
    """It does nothing until a read that it watches has waited for storage."""

    def __init__(self, files: CatalogFiles) -> None:
        self._files = files
        self._spans = b""
        self._asked: set[int] = set()
        self._due: deque[int] = deque()
        self._lock = threading.Lock()
        self._is_running = self._has_waited = False
        self._is_cold = True

    @functools.cached_property
    def _layout(self) -> Layout:
        return Layout.of_files(self._files.catalog.files)

    @property
    def needs_small_reads(self) -> bool:
        """Whether to ask for each record's pages, which takes a system call and breaks up large reads."""
        return self._is_cold and not self._is_running

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = storage_reads()
        yield
        self._is_cold = storage_reads() > before
        self._has_waited |= self._is_cold

    def ask(self, spans: Numbers) -> None:
        """In place of what was asked for before. Shards that wouldn't stay in memory are left alone."""
        with self._lock:
            if not (self._has_waited and len(spans)) or self._spans == (given := spans.tobytes()):
                return
            self._spans, shards = given, self._layout.overlapping(spans)
            wanted = shards.tolist() if self._layout.sizes[shards].sum() < memory_available() / 2 else []
            begun = self._asked.difference(self._due)
            self._asked, self._due = set(wanted), deque(shard for shard in wanted if shard not in begun)
            starts = self._due and not self._is_running
            self._is_running |= bool(self._due)
        if starts:
            threads.start(self._serve)

    def _serve(self) -> None:
        piece = fresh(_PIECE_BYTES)
        while True:
            with self._lock:
                if not self._due or threads.EXITING.is_set():
                    self._is_running = False
                    return
                path, start, stop = self._bytes_of(self._due.popleft())
            with suppress(DataError), open_file(path) as file:  # the read itself will say
                for at in range(start, stop, _PIECE_BYTES):
                    file.read_into(piece[: stop - at], at)

    def _bytes_of(self, shard: int) -> tuple[str, int, int]:
        """Its share of its file, which is near enough in any format that keeps records in order."""
        bounds, number = self._layout.bounds, self._files.file_of(self._layout.bounds[shard])
        first, end = np.searchsorted(bounds, self._files.starts[number : number + 2]).tolist()
        file, sizes = self._files.catalog.files[number], self._layout.sizes[first:end].tolist()
        start, stop = (file.size * sum(sizes[: n - first]) // max(sum(sizes), 1) for n in (shard, shard + 1))
        return file.path, start, stop
