"""Reads the manifest that a user names, and writes one."""

import itertools
import os
import tempfile
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from loader.datasets.listing import Pattern, expand
from loader.datasets.resolve import resolve
from loader.executors.base import Executor
from workers.common.errors import ConfigError, DataError
from workers.common.limits import Limits
from workers.common.threads import in_threads
from workers.indexing import manifest
from workers.indexing.cache import Entry
from workers.indexing.catalogs import catalog_of
from workers.indexing.manifest import Manifest
from workers.io.files import Stamp, current_stamp, open_file, threads_for
from workers.io.stores.base import Url
from workers.ops import Files, PartitionedFiles
from workers.protocol.catalog import MANIFEST_MAGIC, FileSummary

SUFFIX = ".manifest"


def manifest_named(files: Pattern | Iterable[Pattern], filesystem: Any, limits: Limits) -> Manifest | None:
    """Other programs use the suffix too, so None unless it names just manifests of ours."""
    given: Any = files if isinstance(files, list | tuple) else [files]
    if not (given and all(str(each).partition("?")[0].endswith(SUFFIX) for each in given)):
        return None
    found = [manifest.read(path, limits) for path in expand(given, filesystem)]
    if not (listed := [each for each in found if each]):
        return None
    if len(listed) < len(found) or len({each[1:3] for each in listed}) > 1:
        raise ConfigError("files has manifests of different kinds. Make a Dataset of each, and concat them.")
    keys = dict.fromkeys(key for each in listed for key in each.partitions)
    return listed[0]._replace(
        files=tuple(file for each in listed for file in each.files), partitions=tuple(keys)
    )


def checked_path(given: Pattern) -> str:
    """It replaces only a manifest."""
    path = os.path.abspath(os.path.expanduser(given))
    if "://" in str(given) or not path.endswith(SUFFIX):
        raise ConfigError(f"A manifest can't be {str(given)!r}. Give a local path that ends in {SUFFIX}.")
    if os.path.lexists(path) and not is_manifest(Path(path)):
        raise DataError("exists, and is no manifest of shardloader's. Choose another name.", path=path)
    return path


def is_manifest(path: Path) -> bool:
    if path.suffix != SUFFIX or not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(MANIFEST_MAGIC)) == MANIFEST_MAGIC


def write_manifest(files: Files, path: str, executor: Executor) -> tuple[list[FileSummary], int]:
    """Atomically. Gives the files that it lists, and how many of them the earlier manifest there had."""
    kept = _unchanged(files, path)
    others = tuple(each for each in files.paths if each not in kept and each != path)
    fresh = (
        resolve(replace(files, paths=others, indexed=None), executor, with_schema=False) if others else None
    )
    found = kept | {file.path: file for file in fresh.catalog.files} if isinstance(fresh, Files) else kept
    summaries = [found[each] for each in files.paths if each in found and found[each].container]
    if not summaries:
        raise DataError(
            "has no records, and nor has any other of the files. Check the path.", path=files.paths[0]
        )
    catalog_of(tuple(summaries), files.opening)  # which raises if their formats differ
    entries = _entries(summaries, kept.keys(), files.opening.limits, executor)
    partitions = files.defaults if isinstance(files, PartitionedFiles) else ()
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=Path(path).parent) as scratch:
            with open(partial := Path(scratch, "partial"), "wb") as out:
                manifest.write(out, path, entries, files.opening.container, files.opening.options, partitions)
            partial.replace(path)
    except OSError as error:
        raise DataError(f"can't be written: {error.strerror}. Choose another place.", path=path) from None
    return summaries, len(kept)


def _unchanged(files: Files, path: str) -> dict[str, FileSummary]:
    """Those of the earlier manifest, by their versions."""
    try:
        earlier = manifest.read(path, files.opening.limits)
    except DataError:
        return {}
    if not earlier or earlier[1:3] != (files.opening.container, files.opening.options):
        return {}
    listed = {file.path: file for file in earlier.files}

    def is_unchanged(each: str) -> bool:
        if not (each in listed and (entry := manifest.entry_of(listed[each])) and entry.stamp.version):
            return False
        if not isinstance(each, Url):
            return entry.stamp == current_stamp(each)
        if entry.stamp == (each.size, each.version):
            return True
        with suppress(DataError), open_file(each) as file:
            return entry.stamp == file.stamp
        return False

    verdicts = in_threads(is_unchanged, files.paths, threads_for(files.paths))
    return {each: listed[each] for each in itertools.compress(files.paths, verdicts)}


def _entries(
    summaries: list[FileSummary], kept: Container[str], limits: Limits, executor: Executor
) -> Iterator[Entry]:
    indexes = executor.indexes([each for each in summaries if each.path not in kept], limits)
    for summary in summaries:
        if summary.path in kept and (entry := manifest.entry_of(summary)):
            yield replace(entry, summary=summary)
        else:
            stamp = (
                Stamp(summary.size, summary.version)
                if summary.version or isinstance(summary.path, Url)
                else current_stamp(summary.path)
            )
            yield Entry(stamp or Stamp(summary.size, 0), summary, next(indexes))
