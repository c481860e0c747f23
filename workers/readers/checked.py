"""Makes sure, after each read, that the mappings which it used were sound."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Numbers
from workers.common.errors import DataError, RowError, UnreadableError
from workers.native import kernels
from workers.protocol.catalog import Catalog
from workers.protocol.location import Location
from workers.protocol.messages import Result
from workers.readers.base import Container, Reader
from workers.readers.files import CatalogFiles, FindIndex
from workers.readers.shard_cache import Pin
from workers.schema.conform import Stored
from workers.schema.schema import Schema, Selection

Answer = TypeVar("Answer")

_ATTEMPTS = 3

# When a read spans many files, looking for changes would cost more than the read. So each is looked at less
# often, unless a record is to be called bad.
_ALWAYS_CHECKED = 256
_CHECK_SECONDS = 2.0


class CheckedReader(Reader):
    """A container's reader, which is replaced with all that it holds if a mapping fails or a file changes.

    Such a mapping gives zeros or other bytes, so neither the values nor the errors of that read can be used.
    """

    def __init__(self, container: Container, catalog: Catalog, find_index: FindIndex) -> None:
        self._container = container
        self._catalog = catalog
        self._find_index = find_index
        self._checked_at = np.full(len(catalog.files), -np.inf)
        self._current = self._open()

    def describe(self, selection: Selection) -> Schema:
        return self._checked(lambda reader: reader.describe(selection), None)

    def stored(self, schema: Schema, records: Numbers, allocate: Allocate) -> Mapping[str, Stored]:
        return self._checked(lambda reader: reader.stored(schema, records, allocate), records)

    def place(self, bad_row: RowError, record: int) -> DataError:
        try:
            return self._checked(lambda reader: reader.place(bad_row, record), np.array([record], np.int64))
        except UnreadableError as error:
            return error

    def locate(self, record: int) -> list[Location]:
        return self._checked(lambda reader: reader.locate(record), np.array([record], np.int64))

    def pin(self, schema: Schema, records: Numbers, upcoming: Numbers) -> list[Pin]:
        return self._current[1].pin(schema, records, upcoming)

    def read(self, schema: Schema, records: Numbers, allocate: Allocate, allows_missing: bool) -> Result:
        try:
            return self._checked(lambda inner: inner.read(schema, records, allocate, allows_missing), records)
        except UnreadableError as error:
            return replace(self._current[1].read(schema, records[:0], allocate, allows_missing), error=error)

    def _open(self) -> tuple[CatalogFiles, Reader]:
        files = CatalogFiles(self._catalog, self._find_index)
        return files, self._container.reader(files)

    def _checked(self, read: Callable[[Reader], Answer], records: Numbers | None) -> Answer:
        """With no `records`, it may read any."""
        for _ in range(_ATTEMPTS):
            files, reader = self._current
            kernels.catch_mapping_failures()
            try:
                answer = read(reader)
            except Exception:
                if (failure := self._failure(files, records, is_thorough=True)) is None:
                    raise
            else:
                has_error = isinstance(answer, Result) and answer.error is not None
                if (failure := self._failure(files, records, has_error)) is None:
                    return answer
            if self._current[0] is files:  # or another thread has replaced it
                self._current = self._open()
        assert failure is not None
        raise failure

    def _failure(self, files: CatalogFiles, records: Numbers | None, is_thorough: bool) -> DataError | None:
        if not files.mapped_stamps:
            return files.failure([])
        if records is None:
            return files.failure(list(files.mapped_stamps))
        if len(records) == 1:  # as for `data[i]`, where NumPy's overhead would show
            return files.failure([files.file_of(records[0])])
        due, now = files.distinct_files_of(records), time.monotonic()
        if len(due) > _ALWAYS_CHECKED and not is_thorough:
            due = due[self._checked_at[due] < now - _CHECK_SECONDS]
        failure = files.failure(due.tolist())
        self._checked_at[due] = now
        return failure
