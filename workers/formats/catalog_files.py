"""A catalog's files by number: opening each with its index, and saying where a record is."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeAlias

import numpy as np
from cachetools import LRUCache

from workers.columns import Numbers, located, offsets_of
from workers.content import Content
from workers.errors import DataError, FileError, RowError
from workers.files import OpenFile, Stamp, open_file
from workers.limits import Limits
from workers.messages import Catalog, FileSummary, Index

# A record's byte offset and line, if it has them, given its number within its file.
Locate: TypeAlias = Callable[[Index, int], tuple[int | None, int | None]]

_MOST_INDEXES = 256


class FindIndex(Protocol):
    def __call__(self, expected: FileSummary, limits: Limits, file: OpenFile | None = None) -> Index:
        """Raises if the file is no longer as summarised."""


class CatalogFiles:
    """For any number of threads."""

    def __init__(self, catalog: Catalog, find_index: FindIndex) -> None:
        self.catalog = catalog
        self.starts = offsets_of(np.array([file.count for file in catalog.files], np.int64))
        self._find_index = find_index
        self._indexes: LRUCache[int, tuple[Stamp | None, Index]] = LRUCache(_MOST_INDEXES)
        self._lock = threading.Lock()

    def files_of(self, records: Numbers) -> Numbers:
        return located(self.starts, records)

    def file_of(self, record: int) -> int:
        return int(np.searchsorted(self.starts, record, side="right")) - 1

    def path_of(self, record: int) -> str:
        return self.catalog.files[self.file_of(record)].path

    @contextmanager
    def opened(self, number: int) -> Iterator[tuple[Content, Index]]:
        summary = self.catalog.files[number]
        with open_file(summary.path) as file:
            yield Content(file, summary.compression, self.catalog.limits), self.index(number, file)

    def index(self, number: int, file: OpenFile | None = None) -> Index:
        with self._lock:
            kept = self._indexes.get(number)
        if kept is None or (file and (kept[0] != file.stamp or not file.stamp.version)):
            index = self._find_index(self.catalog.files[number], self.catalog.limits, file)
            kept = (file.stamp if file else None, index)
            with self._lock:
                self._indexes[number] = kept
        return kept[1]

    def place(self, error: RowError, record: int, locate: Locate | None = None) -> DataError:
        """The error as users see it, given the number of the record in its row."""
        if isinstance(error, FileError):
            return error.cause
        number = self.file_of(record)
        within = int(record - self.starts[number])
        try:
            offset, line = locate(self.index(number), within) if locate else (None, None)
        except DataError as cause:
            return cause
        path = self.catalog.files[number].path
        return DataError(error.problem, path=path, record=within, line=line, offset=offset, field=error.field)
