"""Reads the shards that a shuffle is coming to in sequence, when their pages aren't in memory.

Storage gives a few large reads many times as fast as the small scattered ones that would follow.
"""

import threading
from collections import deque
from contextlib import suppress

from workers.columns.buffers import fresh
from workers.columns.column import Numbers
from workers.common import threads
from workers.common.errors import DataError
from workers.common.machine import memory_available
from workers.io.files import open_file
from workers.orders.layout import Layout
from workers.readers.files import CatalogFiles

_PIECE_BYTES = 4 << 20


class ReadAhead:
    """For files whose index has their records' offsets."""

    def __init__(self, files: CatalogFiles) -> None:
        self._files, self._layout = files, Layout.of_files(files.catalog.files)
        self._spans = b""
        self._asked: set[int] = set()
        self._due: deque[int] = deque()
        self._lock, self.is_running = threading.Lock(), False

    def ask(self, spans: Numbers) -> None:
        """In place of what was asked for before. Shards that wouldn't stay in memory are left alone."""
        with self._lock:
            if self._spans == (given := spans.tobytes()):
                return
            self._spans, shards = given, self._layout.overlapping(spans)
            wanted = shards.tolist() if self._layout.sizes[shards].sum() < memory_available() / 2 else []
            begun = self._asked.difference(self._due)
            self._asked, self._due = set(wanted), deque(shard for shard in wanted if shard not in begun)
            starts, self.is_running = self._due and not self.is_running, self.is_running or bool(self._due)
        if starts:
            threads.start(self._serve)

    def _serve(self) -> None:
        piece = fresh(_PIECE_BYTES)
        while True:
            with self._lock:
                if not self._due or threads.EXITING.is_set():
                    self.is_running = False
                    return
                first, end = self._layout.bounds[self._due.popleft() :][:2].tolist()
            number = self._files.file_of(first)
            with (
                suppress(DataError),
                open_file(self._files.path_of(first)) as file,
            ):  # the read itself will say
                offsets = self._files.index(number, file).numbers[first - self._files.starts[number] :]
                start, stop = int(offsets[0]), int(offsets[end - first])
                for at in range(start, stop, _PIECE_BYTES):
                    file.read_into(piece[: stop - at], at)
