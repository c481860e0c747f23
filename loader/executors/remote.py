"""The executor of Ray actors: what to ask of which worker."""

import functools
import os
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from loader.cluster.heartbeat import ClusterClient
from loader.cluster.registration import Registration
from loader.executors.base import Holding, Outcomes, Pending
from loader.executors.calls import Call
from loader.executors.dispatch import Dispatcher
from loader.executors.handles import WorkerHandle
from loader.executors.inline import LOCAL_INDEXER
from loader.executors.pins import Leaseholder, owners_of
from workers.columns.column import Numbers
from workers.common.errors import DataError, LoaderError
from workers.io.files import current_stamp
from workers.io.stores.base import Url
from workers.orders.layout import distinct
from workers.protocol.catalog import Catalog, FileSummary, Opening
from workers.protocol.messages import NO_SPANS, Request, Result
from workers.schema.schema import Schema, Selection

Item = TypeVar("Item")

_FILES_PER_CALL = 256
_SCANNED_BYTES_PER_CALL = 1 << 30
_INDEX_BYTES_PER_CALL = 32 << 20
_FETCH_SECONDS = 5.0  # that a store may take beyond what its bytes account for
_UNSEEN_BYTES = 1 << 30  # the size assumed for a file that only the workers can see
_SLOWEST_SCAN = 10e6  # bytes per second that storage is given before a scan counts as stuck


class RayExecutor:
    def __init__(self, cluster: ClusterClient, registration: Registration, may_share: bool) -> None:
        self._dispatcher = Dispatcher(cluster, registration, may_share, _supply_indexes)
        self._cluster = cluster
        self._crashers: dict[str, dict[int, str]] = defaultdict(dict)  # by schema, which numbers the records
        self._leases = registration.leases = Leaseholder(cluster, registration)

    @property
    def size(self) -> int:
        return max(len(self._dispatcher.handles.workers), 1)

    @property
    def worker_names(self) -> list[str]:
        return [worker.name for worker in self._dispatcher.handles.workers]

    @property
    def retries(self) -> int:
        return self._dispatcher.retries

    def index(self, paths: list[str], opening: Opening) -> Outcomes:
        sizes = {path: _size_to_scan(path) for path in paths}
        workers, calls = self._dispatcher.handles.workers, []
        for owner, group in _by_owner(paths, str, workers, sizes.__getitem__, _SCANNED_BYTES_PER_CALL):
            allowance = sum(sizes[path] for path in group) / _SLOWEST_SCAN + 0.05 * len(group)
            call = Call("index", (group, opening), needs_catalog=False, owner=owner, allowance=allowance)
            calls.append((group, self._dispatcher.add(call)))
        places = {path: (call, place) for group, call in calls for place, path in enumerate(group)}
        answer_to = functools.cache(self._dispatcher.wait)  # once per call, not once per file

        def result(path: str) -> FileSummary | DataError:
            call, place = places[path]
            found: FileSummary | DataError = answer_to(call)[place]
            return found

        try:
            yield from map(result, paths)
        finally:
            for _, call in calls:
                self._dispatcher.cancel(call)

    def open(self, catalog: Catalog) -> None:
        self._dispatcher.handles.open(catalog)

    def await_all(self) -> None:
        self._dispatcher.await_all()

    def describe(self, catalog_key: str, selection: Selection) -> Schema:
        workers = self._dispatcher.handles.workers
        is_cached = any(
            each.is_cached for each in self._dispatcher.handles.catalogs if each.key == catalog_key
        )
        call = Call("describe", (catalog_key, selection))
        if is_cached and workers:  # one worker takes the sample for all ranks
            call.owner, call.allowance = workers[0], _FETCH_SECONDS
        schema: Schema = self._dispatcher.wait(self._dispatcher.add(call))
        return schema

    def submit(self, request: Request, capacity: int, parts: int, holding: Holding | None) -> Pending:
        shared = self._leases.shared = tuple(map(self._cluster.share, request.attachments.values()))
        # Ray sends arguments under 100 KiB inline, which is much cheaper than storing them.
        records = request.records.astype(np.uint32 if request.records.max(initial=0) < 2**32 else np.int64)
        crashers = self._crashers[request.schema.key]
        request = replace(
            request, records=records, attachments=dict.fromkeys(request.attachments), crashers=crashers
        )
        self._dispatcher.refresh()
        if holding and self._dispatcher.handles.workers:
            reads = list(self._reads_by_owner(request, holding))
        else:
            shares = np.array_split(np.arange(len(records)), parts)
            reads = [(Call("read", (request.part(rows),)), rows) for rows in shares]
            for worker in self._dispatcher.handles.workers if request.cache_bytes else ():
                self._leases.leased(request.part(np.arange(0)), worker, NO_SPANS)
        for call, rows in reads:
            call.shared, call.capacity, call.rows = shared, capacity, len(rows)
            call.then = functools.partial(_learn_crashers, crashers)
            self._dispatcher.add(call)
        self._dispatcher.advance()
        return _PendingChunk(
            self._dispatcher, [(call, rows if len(reads) > 1 else None) for call, rows in reads]
        )

    def _reads_by_owner(self, request: Request, holding: Holding) -> Iterator[tuple[Call, Numbers]]:
        workers, layout = self._dispatcher.handles.workers, holding.layout
        homes, near = layout.shards_of(request.records.astype(np.int64)), layout.overlapping(holding.near)
        shards, by_shard = distinct(homes), np.empty(len(layout.sizes), np.int64)
        owners, near_owners = owners_of(shards, workers), owners_of(near, workers)
        by_shard[shards] = owners
        row_owners = by_shard[homes]
        for place, worker in enumerate(workers):
            rows = np.flatnonzero(row_owners == place)
            part = self._leases.leased(
                request.part(rows), worker, layout.spans_of(near[near_owners == place])
            )
            if len(rows):
                allowance = _FETCH_SECONDS + layout.sizes[shards[owners == place]].sum() / _SLOWEST_SCAN
                yield Call("read", (part,), owner=worker, is_cached=True, allowance=allowance), rows


class _PendingChunk:
    def __init__(self, dispatcher: Dispatcher, calls: list[tuple[Call, Numbers | None]]) -> None:
        self._dispatcher = dispatcher
        self._calls = calls

    def result(self, stop: threading.Event) -> list[Result]:
        return [replace(self._dispatcher.wait(call, stop), positions=places) for call, places in self._calls]

    def cancel(self) -> None:
        for call, _ in self._calls:
            self._dispatcher.cancel(call)


def _size_to_scan(path: str) -> int:
    if isinstance(path, Url):
        return path.size or _UNSEEN_BYTES
    return stamp.size if (stamp := current_stamp(path)) else _UNSEEN_BYTES


def _learn_crashers(crashers: dict[int, str], answer: Result | LoaderError) -> None:
    """So that later epochs cost no more workers."""
    if isinstance(answer, Result):
        crashers.update(answer.crashers)


def _supply_indexes(dispatcher: Dispatcher, worker: WorkerHandle, files: list[FileSummary]) -> None:
    """Relay indexes to a worker on another node, one bounded group at a time: ours, else their owners'."""
    limits = dispatcher.handles.catalogs[0].limits
    groups = _by_owner(
        dict.fromkeys(files),
        lambda file: file.path,
        dispatcher.handles.workers,
        lambda file: 8 * file.count,
        _INDEX_BYTES_PER_CALL,
    )

    def send(method: str, arguments: tuple[Any, ...], **options: Any) -> None:
        dispatcher.add(Call(method, arguments, needs_catalog=False, **options))

    def fetch_next(_: Any = None) -> None:
        if (upcoming := next(groups, None)) is None:
            worker.indexes_sent()
            return
        owner, group = upcoming
        with suppress(DataError):
            if all(LOCAL_INDEXER.has(file, limits) for file in group):
                indexes = [LOCAL_INDEXER.find(file, limits) for file in group]
                send("adopt_indexes", (group, indexes), owner=worker, then=fetch_next)
                return
        allowance = sum(file.size for file in group) / _SLOWEST_SCAN  # the owner may have to scan

        def hand_over(indexes: Any) -> None:
            if isinstance(indexes, LoaderError):  # reading those files will raise it in its place
                fetch_next()
            else:
                send("adopt_indexes", (group, indexes), owner=worker, then=fetch_next)

        send(
            "export_indexes",
            (group, limits),
            owner=owner,
            allowance=allowance,
            then=hand_over,
        )

    fetch_next()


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
