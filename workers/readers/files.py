"""A catalog's files by number: opening each with its index, and saying where a record is."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
from cachetools import LRUCache

from workers.columns.column import Numbers, located, offsets_of
from workers.common.errors import DamagedShardError, DataError, FileError, RowError, UnreadableError
from workers.common.limits import Limits
from workers.io.content import Content
from workers.io.files import OpenFile, Stamp, current_stamp, open_file
from workers.io.folders import sibling
from workers.io.mappings import mapping_failure
from workers.native import kernels
from workers.protocol.catalog import Catalog, FileSummary, Index
from workers.schema.infer import spread

# A record's byte offset and line, if it has them, given its number within its file.
Locate: TypeAlias = Callable[[Index, int], tuple[int | None, int | None]]
FindIndex: TypeAlias = Callable[[FileSummary, Limits, OpenFile | None], Index]

_INDEX_CACHE_BYTES = 64 << 20


def _cost(kept: tuple[Stamp | None, Index]) -> int:
    """In bytes, with its objects. A large index is mapped from its file, so it counts for only so much."""
    return min(2048 + kept[1].numbers.nbytes + kept[1].blob.nbytes, _INDEX_CACHE_BYTES // 256)


class CatalogFiles:
    """For any number of threads. `find_index` raises if a file is no longer as summarised.

    It watches every mapping that it gives out, so that `failure` can vouch for what was read from them.
    """

    def __init__(self, catalog: Catalog, find_index: FindIndex) -> None:
        self.catalog = catalog
        self.starts = offsets_of([file.count for file in catalog.files])
        self.mapped_stamps: dict[int, Stamp] = {}  # of each file when it was first mapped
        self._watch = kernels.Watch()  # a tag is twice the file's number, plus 1 within the cache folder
        self._failed: int | None = None
        self._find_index = find_index
        self._indexes: LRUCache[int, tuple[Stamp | None, Index]] = LRUCache(_INDEX_CACHE_BYTES, _cost)
        self._lock = threading.Lock()

    def files_of(self, records: Numbers) -> Numbers:
        return located(self.starts, records)

    def distinct_files_of(self, records: Numbers) -> Numbers:
        is_needed = np.zeros(len(self.catalog.files), bool)
        is_needed[self.files_of(records)] = True
        return np.flatnonzero(is_needed)

    def file_of(self, record: int) -> int:
        return int(self.starts.searchsorted(record, side="right")) - 1

    def path_of(self, record: int) -> str:
        return self.catalog.files[self.file_of(record)].path

    def folder_of(self, record: int) -> str:
        return sibling(self.path_of(record), "")

    def to_sample(self) -> Numbers:
        return spread(self.catalog.count, sum(file.size for file in self.catalog.files))

    @contextmanager
    def opened(self, number: int) -> Iterator[tuple[Content, Index]]:
        summary = self.catalog.files[number]
        with open_file(summary.path) as file:
            try:
                yield Content(file, summary.compression, self.catalog.limits), self.index(number, file)
            finally:
                for unpacked in file.unpacked:
                    self._watch.add(unpacked, 2 * number + 1)
                if file.mapping is not None:
                    self._watch.add(file.mapping, 2 * number)
                    self.mapped_stamps.setdefault(number, file.stamp)

    def index(self, number: int, file: OpenFile | None = None) -> Index:
        with self._lock:
            kept = self._indexes.get(number)
        if kept is None or (file and (kept[0] != file.stamp or not file.stamp.version)):
            index = self._find_index(self.catalog.files[number], self.catalog.limits, file)
            for body in (index.numbers.view(np.uint8), index.blob):
                self._watch.add(body, 2 * number + 1)
            kept = (file.stamp if file else None, index)
            with self._lock:
                self._indexes[number] = kept
        return kept[1]

    def failure(self, numbers: list[int]) -> UnreadableError | None:
        """Of any mapping so far, with a look at whether these files have changed. It is never forgotten."""
        files = self.catalog.files
        for number in numbers:
            if (stamp := self.mapped_stamps.get(number)) and stamp != current_stamp(files[number].path):
                self._failed = 2 * number
        tag = self._watch.failed if self._failed is None else self._failed
        return None if tag is None else mapping_failure(files[tag // 2].path, is_in_cache=tag % 2 == 1)

    def place(self, error: RowError, record: int, locate: Locate | None = None) -> DataError:
        """The error as users see it, given the number of the record in its row."""
        if isinstance(error, FileError) and not isinstance(error.cause, DamagedShardError):
            return error.cause
        number = self.file_of(record)
        within = int(record - self.starts[number])
        if isinstance(error, FileError):
            return DamagedShardError(error.cause.args[0], path=error.cause.path, record=within)
        try:
            offset, line = locate(self.index(number), within) if locate else (None, None)
        except DataError as cause:
            return cause
        path = self.catalog.files[number].path
        return DataError(error.problem, path=path, record=within, line=line, offset=offset, field=error.field)
