"""Keeps the files that a reader is using mapped, within the number that a process may map."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

import numpy as np

from workers.columns.column import Numbers
from workers.common.errors import DataError, FileError
from workers.io.content import Content
from workers.protocol.catalog import Catalog, Index
from workers.readers.files import CatalogFiles
from workers.readers.read_ahead import ReadAhead

Attach: TypeAlias = Callable[[int, Content, Index], None]

# Linux allows a process 65,530 mappings unless it is set otherwise, and a file may take two.
MOST_MAPPED = 12_000
with suppress(OSError):
    MOST_MAPPED = MOST_MAPPED * int(Path("/proc/sys/vm/max_map_count").read_text()) // 65_530

# A shuffle of everything comes back to a file about once in as many rows as there are files.
_IDLE_ROWS_PER_FILE = 32


def can_all_be_mapped(catalog: Catalog) -> bool:
    return len(catalog.files) <= MOST_MAPPED


class MappedFiles:
    """`attach` maps a file for the reader, and `detach` lets it go.

    Mapping takes a hundred times as long as a read. So while all the mapped files are in use, a reader that
    has `attach_path` reads the others without mapping them.
    """

    def __init__(
        self,
        files: CatalogFiles,
        attach: Attach,
        detach: Callable[[int], object],
        attach_path: Attach | None = None,
    ) -> None:
        self._files, self.read_ahead = files, ReadAhead(files)
        self._attach, self._detach, self._attach_path = attach, detach, attach_path
        self._mapped: set[int] = set()
        self._is_attached = np.zeros(len(files.catalog.files), bool)
        self._rows = 0  # read so far
        self._used_at = np.zeros(len(self._is_attached), np.int64)  # as counted in those
        self._preparing = threading.Lock()
        self._reads: queue.Queue[None] = queue.Queue()  # one for each read in progress

    @contextmanager
    def attached(self, numbers: Numbers) -> Iterator[None]:
        """Keeps each row's file attached. Raises a FileError for one that can't be."""
        with self._preparing:
            self._prepare(numbers)
            self._reads.put(None)
        try:
            with self.read_ahead.watching():
                yield
        finally:
            self._reads.get()
            self._reads.task_done()

    def forget(self, number: int) -> None:
        """So that it is opened and checked again."""
        with self._preparing:
            self._let_go(number)

    def _prepare(self, numbers: Numbers) -> None:
        if not can_all_be_mapped(self._files.catalog):
            self._rows += len(numbers)
            self._used_at[numbers] = self._rows
        if (is_attached := self._is_attached[numbers]).all():
            return
        missing = np.unique(numbers[~is_attached]).tolist()
        if (excess := len(self._mapped) + len(missing) - MOST_MAPPED) > 0:
            self._make_room(excess)
        for number in missing:
            attach = self._attach_path if len(self._mapped) >= MOST_MAPPED else None
            try:
                with self._files.opened(number) as (content, index):
                    (attach or self._attach)(number, content, index)
            except DataError as error:
                raise FileError(int((numbers == number).argmax()), error) from None
            self._is_attached[number] = True
            if not attach:
                self._mapped.add(number)

    def _make_room(self, excess: int) -> None:
        idle_rows = _IDLE_ROWS_PER_FILE * len(self._used_at) if self._attach_path else 0
        idle = np.flatnonzero(self._is_attached & (self._used_at < self._rows - idle_rows))
        if not self._attach_path:
            idle = idle[np.argsort(self._used_at[idle])[:excess]]
        for number in idle.tolist():
            self._let_go(number)

    def _let_go(self, number: int) -> None:
        self._reads.join()  # another thread may be reading it
        self._detach(number)
        self._is_attached[number] = False
        self._mapped.discard(number)
