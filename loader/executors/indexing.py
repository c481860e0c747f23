"""Has Ray's workers index files, each file by one owner, and relays the indexes to workers on other nodes."""

import functools
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from loader.executors.base import Outcomes
from loader.executors.calls import SLOWEST_READ, Call
from loader.executors.dispatch import Dispatcher
from loader.executors.handles import WorkerHandle
from loader.executors.inline import LOCAL_INDEXER
from loader.executors.pins import owners_of
from workers.common.errors import DataError, LoaderError
from workers.common.limits import Limits
from workers.io.files import current_stamp
from workers.io.stores.base import Url
from workers.protocol.catalog import FileSummary, Index, Opening
from workers.protocol.messages import Opened

Item = TypeVar("Item")

_FILES_PER_CALL = 256
_SCANNED_BYTES_PER_CALL = 1 << 30
_INDEX_BYTES_PER_CALL = 32 << 20
_UNSEEN_BYTES = 1 << 30  # the size assumed for a file that only the workers can see


def index_files(dispatcher: Dispatcher, paths: list[str], opening: Opening) -> Outcomes:
    sizes, workers, calls = {path: _size_to_scan(path) for path in paths}, dispatcher.handles.workers, []
    for owner, group in _by_owner(paths, str, workers, sizes.__getitem__, _SCANNED_BYTES_PER_CALL):
        allowance = sum(sizes[path] for path in group) / SLOWEST_READ + 0.05 * len(group)
        call = Call("index", (group, opening), needs_trees=False, owner=owner, allowance=allowance)
        calls.append((group, dispatcher.add(call)))
    places = {path: (call, place) for group, call in calls for place, path in enumerate(group)}
    answer_to = functools.cache(dispatcher.wait)  # once per call, not once per file
    try:
        yield from (answer_to(call)[place] for call, place in map(places.__getitem__, paths))
    finally:
        for _, call in calls:
            dispatcher.cancel(call)


def relay_indexes(dispatcher: Dispatcher, worker: WorkerHandle, answer: Opened) -> None:
    """One bounded group at a time: from this process if it has them, and otherwise from their owners."""
    files, limits, workers = dict.fromkeys(answer.unindexed), answer.limits, dispatcher.handles.workers
    groups = _by_owner(
        files, lambda file: file.path, workers, lambda file: 8 * file.count, _INDEX_BYTES_PER_CALL
    )

    def fetch_next(_: Any = None) -> None:
        if (upcoming := next(groups, None)) is None:
            worker.indexes_sent()
            return
        owner, group = upcoming

        def hand_over(indexes: Any) -> None:
            if isinstance(indexes, LoaderError):  # reading those files will raise it in its place
                fetch_next()
            else:
                dispatcher.add(Call("adopt_indexes", (group, indexes), False, worker, then=fetch_next))

        with suppress(DataError):
            if all(LOCAL_INDEXER.has(file, limits) for file in group):
                hand_over([LOCAL_INDEXER.find(file, limits) for file in group])
                return
        allowance = sum(file.size for file in group) / SLOWEST_READ  # the owner may have to scan
        call = Call("export_indexes", (group, limits), False, owner, allowance=allowance, then=hand_over)
        dispatcher.add(call)

    fetch_next()


def exported_indexes(dispatcher: Dispatcher, files: list[FileSummary], limits: Limits) -> Iterator[Index]:
    """In order, a few at a time: from this process if it has them, and otherwise from their owners."""
    for start in range(0, len(files), _FILES_PER_CALL):
        some, workers = files[start : start + _FILES_PER_CALL], dispatcher.handles.workers
        lacking = [file for file in some if not LOCAL_INDEXER.has(file, limits)]
        found: dict[str, Index] = {}
        for owner, group in _by_owner(
            lacking, lambda file: file.path, workers, lambda file: 8 * file.count, _INDEX_BYTES_PER_CALL
        ):
            allowance = sum(file.size for file in group) / SLOWEST_READ
            call = dispatcher.add(Call("export_indexes", (group, limits), False, owner, allowance=allowance))
            found |= zip((file.path for file in group), dispatcher.wait(call), strict=True)
        yield from (found.get(file.path) or LOCAL_INDEXER.find(file, limits) for file in some)


def _size_to_scan(path: str) -> int:
    if isinstance(path, Url):
        return path.size or _UNSEEN_BYTES
    return stamp.size if (stamp := current_stamp(path)) else _UNSEEN_BYTES


def _by_owner(
    items: Iterable[Item],
    path: Callable[[Item], str],
    workers: list[WorkerHandle],
    size: Callable[[Item], int],
    most_bytes: int,
) -> Iterator[tuple[WorkerHandle | None, list[Item]]]:
    """Groups of one owner's items, each small enough for one call."""
    groups: dict[WorkerHandle | None, list[Item]] = defaultdict(list)
    totals: dict[WorkerHandle | None, int] = defaultdict(int)
    listed = list(items)
    keys = np.array([zlib.crc32(os.fsencode(path(item))) for item in listed], np.int64)
    owners = [workers[place] for place in owners_of(keys, workers)] if workers else [None] * len(listed)
    for item, owner in zip(listed, owners, strict=True):
        groups[owner].append(item)
        totals[owner] += size(item)
        if len(groups[owner]) == _FILES_PER_CALL or totals[owner] >= most_bytes:
            del totals[owner]
            yield owner, groups.pop(owner)
    yield from groups.items()
