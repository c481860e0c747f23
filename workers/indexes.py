"""Finds a file's index: in the cache, else by scanning the file."""

import numpy as np

from workers import formats, index_cache
from workers.columns import Numbers
from workers.errors import DataError
from workers.files import OpenFile, Stamp, open_file
from workers.messages import FileSummary


class Indexes:
    def __init__(self) -> None:
        # Only used when the cache can't be written.
        self._unsaved: dict[str, tuple[Stamp, FileSummary, Numbers]] = {}
        self.scans = 0

    def summarise(self, path: str, container: str | None) -> FileSummary:
        with open_file(path) as file:
            return self._known_summary(file, container) or self._scan(file, container)[0]

    def cached_summary(self, path: str, container: str | None) -> FileSummary | None:
        with open_file(path) as file:
            return self._known_summary(file, container)

    def offsets(self, file: OpenFile, expected: FileSummary) -> Numbers:
        _check_unchanged(file, expected)
        found = self._from_memory(file) or index_cache.load(file)
        if not found or found[0] != expected:
            found = self._scan(file, expected.container)
        if found[0] != expected:
            raise _changed(expected)
        return found[1]

    def adopt(self, summary: FileSummary, offsets: Numbers) -> None:
        """Keep an index that another node made."""
        with open_file(summary.path) as file:
            _check_unchanged(file, summary)
            self._keep(file, summary, np.array(offsets))

    def _known_summary(self, file: OpenFile, container: str | None) -> FileSummary | None:
        if file.stamp.size == 0:
            return FileSummary(file.path, 0, file.digest, 0, "")
        found = self._from_memory(file)
        summary = found[0] if found else index_cache.load_summary(file)
        return summary if summary and container in (None, summary.container) else None

    def _from_memory(self, file: OpenFile) -> tuple[FileSummary, Numbers] | None:
        kept = self._unsaved.get(file.path)
        return kept[1:] if kept and (kept[0], kept[1].digest) == (file.stamp, file.digest) else None

    def _scan(self, file: OpenFile, name: str | None) -> tuple[FileSummary, Numbers]:
        container = formats.CONTAINERS[name] if name else formats.detect(file)
        offsets = container.index(file)
        self.scans += 1
        summary = FileSummary(file.path, file.stamp.size, file.digest, len(offsets) - 1, container.name)
        self._keep(file, summary, offsets)
        return summary, offsets

    def _keep(self, file: OpenFile, summary: FileSummary, offsets: Numbers) -> None:
        if not index_cache.store(file, summary, offsets):
            self._unsaved[file.path] = (file.stamp, summary, offsets)


def _check_unchanged(file: OpenFile, expected: FileSummary) -> None:
    if (file.stamp.size, file.digest) != (expected.size, expected.digest):
        raise _changed(expected)


def _changed(expected: FileSummary) -> DataError:
    return DataError(
        f"is no longer the file of {expected.count:,} records and {expected.size:,} bytes that was indexed. "
        "Leave files unchanged while they are read, and alike on all nodes; a new Dataset reads it as it is.",
        path=expected.path,
    )
