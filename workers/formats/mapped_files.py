"""A catalog's files, mapped as they are needed, for the native kernels to read."""

import os
import resource
import time
from collections.abc import Sequence

import numpy as np

from workers.buffers import Memory
from workers.columns import Column, Numbers, offsets_of
from workers.errors import DataError, FileError, RowError
from workers.files import Stamp, current_stamp, open_file
from workers.formats.base import FindIndex
from workers.formats.faults import row_error
from workers.messages import Catalog
from workers.native import kernels

# Linux allows a process 65,530 mappings, and a file may take two.
_MOST_MAPPED = 12_000

# Reading a mapped file that has shrunk ends the process, so each read first looks for changes.
# When it spans many files that would cost more than the read, and each is looked at less often.
_ALWAYS_CHECKED = 256
_CHECK_SECONDS = 2.0


class MappedFiles:
    def __init__(self, catalog: Catalog, framing: kernels.Framing, find_index: FindIndex) -> None:
        self._catalog = catalog
        self._find_index = find_index
        self._table = kernels.FileTable(framing, len(catalog.files))
        self._starts = offsets_of(np.array([file.count for file in catalog.files], np.int64))
        self._mapped: dict[int, tuple[Stamp, Numbers]] = {}  # oldest first
        self._checked_at = np.full(len(catalog.files), -np.inf)
        self._is_cold = True

    def __len__(self) -> int:
        return int(self._starts[-1])

    def decode(self, kernel: kernels.Decoder, records: Numbers, lent: Sequence[Memory]) -> list[Column]:
        """The kernel's columns, then the keys. Raises a RowError for the first damaged record."""
        files = np.searchsorted(self._starts, records, side="right") - 1
        self._prepare(files)
        reads_before = _storage_reads()
        try:
            columns = self._table.decode(kernel, files, records - self._starts[files], lent, self._is_cold)
        except kernels.Fault as fault:
            raise row_error(fault, self._catalog.container) from None
        # Asking for pages ahead takes a system call per record, which pays only if they come from storage.
        self._is_cold = _storage_reads() > reads_before
        return [Column(*arrays) for arrays in columns]

    def folder_of(self, record: int) -> str:
        return os.path.dirname(self._catalog.files[self._file_of(record)].path)

    def place(self, error: RowError, record: int) -> DataError:
        """The error as users see it, given the number of the record in its row."""
        if isinstance(error, FileError):
            return error.cause
        number = self._file_of(record)
        if number not in self._mapped:
            try:
                self._map(number)
            except DataError as cause:
                return cause
        within = int(record - self._starts[number])
        return DataError(
            error.problem,
            path=self._catalog.files[number].path,
            record=within,
            offset=int(self._mapped[number][1][within]),
            field=error.field,
        )

    def _file_of(self, record: int) -> int:
        return int(np.searchsorted(self._starts, record, side="right")) - 1

    def _prepare(self, files: Numbers) -> None:
        is_needed = np.zeros(len(self._checked_at), bool)
        is_needed[files] = True
        due = np.flatnonzero(is_needed)
        now = time.monotonic()
        if len(due) > _ALWAYS_CHECKED:
            due = due[self._checked_at[due] < now - _CHECK_SECONDS]
        for number in due.tolist():
            try:
                self._map(number)
            except DataError as error:
                raise FileError(int((files == number).argmax()), error) from None
        self._checked_at[due] = now
        if (excess := len(self._mapped) - _MOST_MAPPED) > 0:
            for number in [number for number in self._mapped if not is_needed[number]][:excess]:
                self._unmap(number)

    def _map(self, number: int) -> None:
        summary = self._catalog.files[number]
        if number in self._mapped:
            if self._mapped[number][0] == current_stamp(summary.path):
                return
            self._unmap(number)
        with open_file(summary.path) as file:
            offsets = self._find_index(file, summary)
            self._table.attach(number, file.map(), offsets)
        self._mapped[number] = (file.stamp, offsets)

    def _unmap(self, number: int) -> None:
        self._table.detach(number)
        self._checked_at[number] = -np.inf
        del self._mapped[number]


def _storage_reads() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt
