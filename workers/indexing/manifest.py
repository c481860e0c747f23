"""A manifest: the summaries and indexes of many files, in one file. docs/architecture.md has the layout."""

import gc
import json
import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from workers.common.errors import DataError
from workers.common.limits import Limits
from workers.indexing import cache
from workers.indexing.cache import Entry
from workers.io import folders
from workers.io.files import OpenFile, open_file
from workers.io.stores.base import Url
from workers.io.stores.open import url_of
from workers.protocol.catalog import MANIFEST_MAGIC, FileSummary

_PREAMBLE = struct.Struct("<8sQQ")  # magic, and the offset and size of the table
_VERSION = 1


class Manifest(NamedTuple):
    """`partitions` are the keys in its paths that are among the default fields."""

    files: tuple[FileSummary, ...]
    container: str | None
    options: str
    partitions: tuple[str, ...]


class _Row(NamedTuple):
    """What the table has for each file. It is stored by columns."""

    name: str
    size: int
    digest: str
    records: int
    container: str
    shards: list[int]
    compression: str
    is_sequential: bool
    version: int
    index_size: int


def write(
    out: BinaryIO,
    path: str,
    entries: Iterable[Entry],
    container: str | None,
    options: str,
    partitions: Iterable[str],
) -> None:
    """`path` is where it will lie. The files below its folder go by relative names, so that all can move."""
    out.write(bytes(_PREAMBLE.size))
    folder, rows = folders.below(folders.parent(path), ""), []
    for entry in entries:
        summary, offset = entry.summary, out.tell()
        out.writelines(cache.encoded(entry))
        row = _Row(
            name=str(summary.path).removeprefix(folder),
            size=summary.size,
            digest=summary.digest.hex(),
            records=summary.count,
            container=summary.container,
            shards=np.frombuffer(summary.shards, "<i8").tolist(),
            compression=summary.compression,
            is_sequential=bool(summary.compression) or not entry.index.is_random,
            version=summary.version,
            index_size=out.tell() - offset,
        )
        rows.append(row)
    columns = dict(zip(_Row._fields, zip(*rows, strict=True), strict=True))
    table = {
        "version": _VERSION,
        "folder": folder,
        "container": container,
        "options": options,
        "files": columns,
    }
    offset = out.tell()
    size = out.write(zlib.compress(json.dumps(table | {"partitions": list(partitions)}).encode()))
    out.seek(0)
    out.write(_PREAMBLE.pack(MANIFEST_MAGIC, offset, size))


def read(path: str, limits: Limits) -> Manifest | None:
    """None if the file is something else. It opens none of the files that it lists."""
    with open_file(path) as file:
        if not file.head.startswith(MANIFEST_MAGIC):
            return None
        try:
            _, offset, size = _PREAMBLE.unpack_from(file.head)
            text = zlib.decompressobj().decompress(file.read(offset, offset + size).data, limits.record_size)
            if (table := json.loads(text))["version"] > _VERSION:
                raise DataError(
                    "was written by a later release of shardloader. Upgrade to that one.", path=path
                )
            with _without_collecting():
                return _manifest_of(table, path)
        except (ValueError, KeyError, TypeError, OverflowError, struct.error, zlib.error):
            raise DataError("is cut off or damaged. Write it again with `loader index`.", path=path) from None


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Or the collector would walk the growing list of files again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _manifest_of(table: dict[str, Any], path: str) -> Manifest:
    columns, options, folder = table["files"], table["options"], folders.below(folders.parent(path), "")
    has_moved, located = str(folder) != table["folder"], _Locator(folder)
    is_of_folders = table["container"] in ("image_folder", "file_folder")
    files, offset = [], _PREAMBLE.size
    rows = zip(*(columns[name] for name in _Row._fields), strict=True)
    for name, size, digest, count, container, shards, compression, is_sequential, version, index_size in rows:
        where, is_relative = located(name, size)
        is_moved = has_moved and is_relative
        # By position, which takes half the time.
        summary = FileSummary(
            where,
            size,
            bytes.fromhex(digest),
            count,
            container,
            array("q", shards).tobytes(),
            compression,
            not is_of_folders and (is_sequential or isinstance(where, Url)),
            0 if is_moved else version,
            "",
            options,
            (path, offset, index_size, is_moved),
        )
        files.append(summary)
        offset += index_size
    return Manifest(tuple(files), table["container"], options, tuple(table["partitions"]))


class _Locator:
    """URLs in one folder share their store."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._urls: dict[str, Url] = {}

    def __call__(self, name: str, size: int) -> tuple[str, bool]:
        """With whether the name is relative."""
        if name.startswith("/"):
            return name, False
        folder, is_relative = self._folder, "://" not in name
        if not is_relative:
            parent, _, name = name.rpartition("/")
            folder = self._urls.get(parent) or self._urls.setdefault(parent, url_of(f"{parent}/"))
        if not isinstance(folder, Url):
            return folder + name, is_relative
        if folder.endswith(folder.key):  # as is usual, and quicker
            return Url(folder + name, folder.store, folder.key + name, size), is_relative
        return folder.at(folder.key + name, size), is_relative


def entry_of(summary: FileSummary) -> Entry | None:
    """None if the manifest has been written again since, or is damaged there."""
    assert summary.listed_in is not None
    path, offset, size, _ = summary.listed_in
    with open_file(path) as file:
        entry = cache.decoded(file.read(offset, offset + size).tobytes(), summary.path, summary.options)
    is_same = entry and replace(entry.summary, is_cached=summary.is_cached) == summary
    return entry if is_same else None


def is_unchanged(file: OpenFile, summary: FileSummary, entry: Entry) -> bool:
    """A copy has a version of its own, so it goes by sampled bytes, as a saved state does."""
    assert summary.listed_in is not None
    if summary.listed_in[3] or not file.stamp.version:
        return (file.stamp.size, file.digest) == (summary.size, summary.digest)
    return file.stamp == entry.stamp and (file.is_remote or file.digest == summary.digest)
