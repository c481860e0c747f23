"""Finds a file's index: in the cache, else by scanning the file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from workers import formats
from workers.common.errors import DataError
from workers.common.limits import Limits
from workers.common.threads import in_threads
from workers.formats.class_folders import ClassFolder, FolderContainer
from workers.indexing import cache, manifest
from workers.indexing.cache import Entry
from workers.io.content import Content
from workers.io.files import REQUESTS_AT_ONCE, OpenFile, Stamp, open_file
from workers.io.folders import sibling
from workers.io.stores.base import Url
from workers.protocol.catalog import FileSummary, Index, Opening
from workers.readers.framed import index_of_frames

_NOTHING = Index(np.zeros(1, np.int64), np.zeros((0, 2), np.int64))


class Indexer:
    def __init__(self) -> None:
        self._unsaved: dict[tuple[str, str], Entry] = {}  # only used when the cache can't be written
        self.scans = 0

    def summarise(self, path: str, opening: Opening) -> FileSummary | DataError:
        try:
            with _opened(path, opening.container) as file:
                return self._known_summary(file, opening) or self._scan(file, opening).summary
        except DataError as error:
            return error

    def summarise_all(self, paths: list[str], opening: Opening) -> list[FileSummary | DataError]:
        threads = REQUESTS_AT_ONCE if any(isinstance(path, Url) for path in paths) else 1
        return in_threads(lambda path: self.summarise(path, opening), paths, threads)

    def cached_summary(self, path: str, opening: Opening) -> FileSummary | None:
        if isinstance(path, Url):
            if not (entry := self._entry(path, opening.options, with_body=False)):
                return None
            is_fit = _is_within(entry, opening.limits) and formats.is_settled(entry.summary, opening)
            if is_fit and _is_as_listed(entry, path) and not entry.index.companion:
                return entry.summary
        with _opened(path, opening.container) as file:
            summary = self._known_summary(file, opening)
            has_other_version = isinstance(path, Url) and path.version not in (0, file.stamp.version)
            if has_other_version and (entry := self._current(file, opening, with_body=True)):
                self._keep(replace(entry, listed=_listed_version(path)))
            return summary

    def has(self, summary: FileSummary, limits: Limits) -> bool:
        if summary.listed_in:
            return True
        if summary.version:
            return self._versioned(summary, with_body=False) is not None
        return self.cached_summary(summary.path, _opening_of(summary, limits)) is not None

    def find(self, expected: FileSummary, limits: Limits, file: OpenFile | None = None) -> Index:
        """Raises if the file is no longer as summarised. Unless it is given, it is opened only if need be."""
        if expected.listed_in and (entry := self._listed(expected, limits, file)):
            return entry.index
        if file is None:
            if entry := self._versioned(expected, with_body=True):
                return entry.index
            with _opened(expected.path, expected.container) as opened:
                return self.find(expected, limits, opened)
        # Sampled bytes can miss a change. A file on a disk has no version that all nodes agree on.
        is_versioned = file.is_remote and expected.version and not isinstance(file, ClassFolder)
        if is_versioned and file.stamp.version not in (0, expected.version):
            raise _changed(expected)
        opening = _opening_of(expected, limits)
        entry = self._current(file, opening, with_body=True)
        if not entry or entry.summary != expected:
            _check_unchanged(file, expected)
            entry = self._scan(file, opening)
        if entry.summary != expected:
            raise _changed(expected)
        return entry.index

    def adopt(self, summary: FileSummary, index: Index) -> None:
        """Keep an index that another node made."""
        index = replace(index, numbers=np.array(index.numbers), blob=np.array(index.blob))
        if summary.version:
            self._keep(Entry(Stamp(summary.size, summary.version), summary, index))
            return
        with open_file(summary.path) as file:
            _check_unchanged(file, summary)
            self._keep(Entry(file.stamp, summary, index))

    def _listed(self, expected: FileSummary, limits: Limits, file: OpenFile | None) -> Entry | None:
        """From its manifest, by way of the cache. If the file may have changed, scanning it will tell."""
        entry = self._entry(expected.path, expected.options, with_body=True)
        if entry and entry.summary == expected and (file is None or file.stamp == entry.stamp):
            return entry if _is_within(entry, limits) and (file is None or file.stamp.version) else None
        entry = manifest.entry_of(expected)
        if not (
            entry
            and _is_within(entry, limits)
            and (file is None or manifest.is_unchanged(file, expected, entry))
        ):
            return None
        if file is None or not file.is_remote:
            return entry
        return self._keep(Entry(file.stamp, replace(expected, version=file.stamp.version), entry.index))

    def _entry(self, path: str, options: str, with_body: bool) -> Entry | None:
        return self._unsaved.get((path, options)) or cache.load(path, with_body, options)

    def _versioned(self, summary: FileSummary, with_body: bool) -> Entry | None:
        entry = self._entry(summary.path, summary.options, with_body) if summary.version else None
        return entry if entry and (entry.summary, entry.stamp.version) == (summary, summary.version) else None

    def _known_summary(self, file: OpenFile, opening: Opening) -> FileSummary | None:
        if file.stamp.size == 0 and not isinstance(file, ClassFolder):
            return FileSummary(file.path, 0, file.digest, 0, "")
        entry = self._current(file, opening, with_body=False)
        return entry.summary if entry else None

    def _current(self, file: OpenFile, opening: Opening, with_body: bool) -> Entry | None:
        """The entry for the file as it is now, and as it is to be opened."""
        entry = self._entry(file.path, opening.options, with_body)
        if entry is None or entry.stamp != file.stamp:
            return self._migrated(file, opening)
        summary, index = entry.summary, entry.index
        # A store's version is proof enough, and sampling would cost three requests.
        is_same = (file.is_remote and file.stamp.version) or summary.digest == file.digest
        is_fit = (
            is_same and _is_within(entry, opening.limits) and formats.may_be_read_as(summary, file, opening)
        )
        return entry if is_fit and _has_its_companion(file, index) else None

    def _migrated(self, file: OpenFile, opening: Opening) -> Entry | None:
        found = None if file.is_remote else cache.load_version_1(file)
        if not found or opening.container not in (None, found[0]):
            return None
        content = Content(file, "", opening.limits)
        entry = _new_entry(content, found[0], index_of_frames(found[1], content))
        return self._keep(entry) if formats.may_be_read_as(entry.summary, file, opening) else None

    def _scan(self, file: OpenFile, opening: Opening) -> Entry:
        container, content = formats.identify(file, opening)
        index = container.index(content) if container else _NOTHING
        file.check_mappings()  # or an index of zeros could be kept
        self.scans += 1
        return self._keep(_new_entry(content, container.name if container else "", index))

    def _keep(self, entry: Entry) -> Entry:
        self._unsaved.pop(key := (entry.summary.path, entry.summary.options), None)
        if not cache.store(entry):
            self._unsaved[key] = entry
        return entry


@contextmanager
def _opened(path: str, container: str | None) -> Iterator[OpenFile]:
    if isinstance(kind := formats.CONTAINERS.get(container or ""), FolderContainer):
        yield ClassFolder(path, kind.only_images)
    else:
        with open_file(path) as file:
            yield file


def _opening_of(summary: FileSummary, limits: Limits) -> Opening:
    return Opening(summary.container or None, limits, summary.options)


def _new_entry(content: Content, container: str, index: Index) -> Entry:
    file, is_folder = content.file, isinstance(content.file, ClassFolder)
    if content.compression and len(index.shards):  # it can only be read from its start
        index = replace(index, shards=index.shards.sum(axis=0, keepdims=True))
    summary = replace(
        FileSummary.of(file.path, file.stamp.size, file.digest, container, index),
        compression=content.compression,
        is_cached=not is_folder and not (content.is_mappable and index.is_random),
        version=file.stamp.version if file.is_remote or is_folder else 0,
        options=content.options,
    )
    return Entry(file.stamp, summary, index, _listed_version(file.path))


def _listed_version(path: str) -> int:
    return path.version if isinstance(path, Url) else 0


def _is_as_listed(entry: Entry, url: Url) -> bool:
    return (
        bool(url.version)
        and url.size == entry.stamp.size
        and url.version in (entry.stamp.version, entry.listed)
    )


def _is_within(entry: Entry, limits: Limits) -> bool:
    decompressed = entry.index.shards[:, 1].sum() if entry.summary.compression else 0
    return entry.index.largest <= limits.record_size and bool(decompressed <= limits.decompressed_size)


def _has_its_companion(file: OpenFile, index: Index) -> bool:
    if not index.companion:
        return True
    name, digest = index.companion
    with suppress(DataError), open_file(sibling(file.path, name)) as companion:
        return companion.digest.hex() == digest
    return False


def _check_unchanged(file: OpenFile, expected: FileSummary) -> None:
    if (file.stamp.size, file.digest) != (expected.size, expected.digest):
        raise _changed(expected)


def _changed(expected: FileSummary) -> DataError:
    if expected.listed_in:
        problem = (
            f"has changed since {expected.listed_in[0]} was written. Write that again with `loader index`."
        )
        return DataError(problem, path=expected.path)
    return DataError(
        f"is no longer the file of {expected.count:,} records and {expected.size:,} bytes that was indexed. "
        "Leave files unchanged while they are read, and alike on all nodes; a new Dataset reads it as it is.",
        path=expected.path,
    )
