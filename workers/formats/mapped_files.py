"""A catalog's files on a disk, mapped as they are needed."""

import time
from collections.abc import Callable

import numpy as np

from workers.columns import Numbers
from workers.content import Content
from workers.errors import DataError, FileError
from workers.files import Stamp, current_stamp
from workers.formats.catalog_files import CatalogFiles
from workers.messages import Index

# Linux allows a process 65,530 mappings, and a file may take two.
_MOST_MAPPED = 12_000

# Reading a mapped file that has shrunk ends the process, so each read first looks for changes.
# When it spans many files that would cost more than the read, and each is looked at less often.
_ALWAYS_CHECKED = 256
_CHECK_SECONDS = 2.0


class MappedFiles:
    """`attach` maps a file for the reader, and `detach` lets it go."""

    def __init__(
        self,
        files: CatalogFiles,
        attach: Callable[[int, Content, Index], None],
        detach: Callable[[int], object],
    ) -> None:
        self._files = files
        self._attach = attach
        self._detach = detach
        self._mapped: dict[int, Stamp] = {}  # oldest first
        self._checked_at = np.full(len(files.catalog.files), -np.inf)

    def prepare(self, numbers: Numbers) -> None:
        """Have each row's file attached, and unchanged. Raises a FileError for one that can't be."""
        is_needed = np.zeros(len(self._checked_at), bool)
        is_needed[numbers] = True
        due = np.flatnonzero(is_needed)
        now = time.monotonic()
        if len(due) > _ALWAYS_CHECKED:
            due = due[self._checked_at[due] < now - _CHECK_SECONDS]
        for number in due.tolist():
            try:
                self._map(number)
            except DataError as error:
                raise FileError(int((numbers == number).argmax()), error) from None
        self._checked_at[due] = now
        if (excess := len(self._mapped) - _MOST_MAPPED) > 0:
            for number in [number for number in self._mapped if not is_needed[number]][:excess]:
                self._unmap(number)

    def _map(self, number: int) -> None:
        if number in self._mapped:
            if self._mapped[number] == current_stamp(self._files.catalog.files[number].path):
                return
            self._unmap(number)
        with self._files.opened(number) as (content, index):
            self._attach(number, content, index)
        self._mapped[number] = content.file.stamp

    def _unmap(self, number: int) -> None:
        self._detach(number)
        self._checked_at[number] = -np.inf
        del self._mapped[number]
