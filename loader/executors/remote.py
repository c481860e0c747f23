"""The pool of Ray actors: what to ask of which worker."""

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

from loader.cluster.heartbeat import Crew
from loader.cluster.registration import Ticket
from loader.executors.base import Holding, Outcomes, Pending
from loader.executors.calls import Call
from loader.executors.dispatch import Dispatcher
from loader.executors.handles import Peer
from loader.executors.inline import LOCAL_INDEXES
from loader.executors.pins import Leaseholder, owners_of
from workers.columns.column import Numbers
from workers.common.errors import DataError, LoaderError
from workers.io.files import current_stamp
from workers.io.stores.base import Url
from workers.orders.layout import distinct
from workers.protocol.catalog import Catalog, FileSummary, Opening
from workers.protocol.messages import NO_SPANS, Piece, Request
from workers.schema.schema import Schema, Selection

Item = TypeVar("Item")

_FILES_PER_CALL = 256
_SCANNED_BYTES_PER_CALL = 1 << 30
_INDEX_BYTES_PER_CALL = 32 << 20
_FETCH_SECONDS = 5.0  # that a store may take beyond what its bytes account for
_UNSEEN_BYTES = 1 << 30  # the size assumed for a file that only the workers can see
_SLOWEST_SCAN = 10e6  # bytes per second that storage is given before a scan counts as stuck


class RayPool:
    def __init__(self, crew: Crew, ticket: Ticket, may_share: bool) -> None:
        self._dispatcher = Dispatcher(crew, ticket, may_share, _supply_indexes)
        self._crew = crew
        self._crashers: dict[str, dict[int, str]] = defaultdict(dict)  # by schema, which numbers the records
        self._leases = ticket.leases = Leaseholder(crew, ticket)

    @property
    def size(self) -> int:
        return max(len(self._dispatcher.roster.peers), 1)

    @property
    def worker_names(self) -> list[str]:
        return [peer.name for peer in self._dispatcher.roster.peers]

    @property
    def retries(self) -> int:
        return self._dispatcher.retries

    def index(self, paths: list[str], opening: Opening) -> Outcomes:
        sizes = {path: _size_to_scan(path) for path in paths}
        peers, calls = self._dispatcher.roster.peers, []
        for owner, group in _by_owner(paths, str, peers, sizes.__getitem__, _SCANNED_BYTES_PER_CALL):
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
        self._dispatcher.roster.open(catalog)

    def await_all(self) -> None:
        self._dispatcher.await_all()

    def describe(self, catalog_key: str, selection: Selection) -> Schema:
        peers = self._dispatcher.roster.peers
        is_held = any(each.is_held for each in self._dispatcher.roster.catalogs if each.key == catalog_key)
        call = Call("describe", (catalog_key, selection))
        if is_held and peers:  # one worker takes the sample for all ranks
            call.owner, call.allowance = peers[0], _FETCH_SECONDS
        schema: Schema = self._dispatcher.wait(self._dispatcher.add(call))
        return schema

    def submit(self, request: Request, capacity: int, parts: int, holding: Holding | None) -> Pending:
        shared = self._leases.shared = tuple(map(self._crew.share, request.attachments.values()))
        # Ray sends arguments under 100 KiB inline, which is much cheaper than storing them.
        records = request.records.astype(np.uint32 if request.records.max(initial=0) < 2**32 else np.int64)
        crashers = self._crashers[request.schema.key]
        request = replace(
            request, records=records, attachments=dict.fromkeys(request.attachments), crashers=crashers
        )
        self._dispatcher.refresh()
        if holding and self._dispatcher.roster.peers:
            reads = list(self._reads_by_owner(request, holding))
        else:
            shares = np.array_split(np.arange(len(records)), parts)
            reads = [(Call("read", (request.part(rows),)), rows) for rows in shares]
            for peer in self._dispatcher.roster.peers if request.cache_bytes else ():
                self._leases.leased(request.part(np.arange(0)), peer, NO_SPANS)
        for call, rows in reads:
            call.shared, call.capacity, call.rows = shared, capacity, len(rows)
            call.then = functools.partial(_learn_crashers, crashers)
            self._dispatcher.add(call)
        self._dispatcher.advance()
        return _PendingRun(
            self._dispatcher, [(call, rows if len(reads) > 1 else None) for call, rows in reads]
        )

    def _reads_by_owner(self, request: Request, holding: Holding) -> Iterator[tuple[Call, Numbers]]:
        peers, layout = self._dispatcher.roster.peers, holding.layout
        homes, near = layout.shards_of(request.records.astype(np.int64)), layout.overlapping(holding.near)
        shards, by_shard = distinct(homes), np.empty(len(layout.sizes), np.int64)
        owners, near_owners = owners_of(shards, peers), owners_of(near, peers)
        by_shard[shards] = owners
        row_owners = by_shard[homes]
        for place, peer in enumerate(peers):
            rows = np.flatnonzero(row_owners == place)
            part = self._leases.leased(request.part(rows), peer, layout.spans_of(near[near_owners == place]))
            if len(rows):
                allowance = _FETCH_SECONDS + layout.sizes[shards[owners == place]].sum() / _SLOWEST_SCAN
                yield Call("read", (part,), owner=peer, is_held=True, allowance=allowance), rows


class _PendingRun:
    def __init__(self, dispatcher: Dispatcher, calls: list[tuple[Call, Numbers | None]]) -> None:
        self._dispatcher = dispatcher
        self._calls = calls

    def result(self, stop: threading.Event) -> list[Piece]:
        return [replace(self._dispatcher.wait(call, stop), positions=places) for call, places in self._calls]

    def cancel(self) -> None:
        for call, _ in self._calls:
            self._dispatcher.cancel(call)


def _size_to_scan(path: str) -> int:
    if isinstance(path, Url):
        return path.size or _UNSEEN_BYTES
    return stamp.size if (stamp := current_stamp(path)) else _UNSEEN_BYTES


def _learn_crashers(crashers: dict[int, str], answer: Piece | LoaderError) -> None:
    """So that later epochs cost no more workers."""
    if isinstance(answer, Piece):
        crashers.update(answer.crashers)


def _supply_indexes(dispatcher: Dispatcher, peer: Peer, files: list[FileSummary]) -> None:
    """Relay indexes to a worker on another node, one bounded group at a time: ours, else their owners'."""
    limits = dispatcher.roster.catalogs[0].limits
    groups = _by_owner(
        dict.fromkeys(files),
        lambda file: file.path,
        dispatcher.roster.peers,
        lambda file: 8 * file.count,
        _INDEX_BYTES_PER_CALL,
    )

    def send(method: str, arguments: tuple[Any, ...], **options: Any) -> None:
        dispatcher.add(Call(method, arguments, needs_catalog=False, **options))

    def fetch_next(_: Any = None) -> None:
        if (upcoming := next(groups, None)) is None:
            peer.indexes_sent()
            return
        owner, group = upcoming
        with suppress(DataError):
            if all(LOCAL_INDEXES.has(file, limits) for file in group):
                indexes = [LOCAL_INDEXES.find(file, limits) for file in group]
                send("adopt_indexes", (group, indexes), owner=peer, then=fetch_next)
                return
        allowance = sum(file.size for file in group) / _SLOWEST_SCAN  # the owner may have to scan

        def hand_over(indexes: Any) -> None:
            if isinstance(indexes, LoaderError):  # reading those files will raise it in its place
                fetch_next()
            else:
                send("adopt_indexes", (group, indexes), owner=peer, then=fetch_next)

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
    peers: list[Peer],
    size: Callable[[Item], int],
    most_bytes: int,
) -> Iterator[tuple[Peer | None, list[Item]]]:
    """Groups of one owner's items, each small enough for one call."""
    groups: dict[Peer | None, list[Item]] = defaultdict(list)
    totals: dict[Peer | None, int] = defaultdict(int)
    listed = list(items)
    keys = np.array([zlib.crc32(os.fsencode(path(item))) for item in listed], np.int64)
    owners = [peers[place] for place in owners_of(keys, peers)] if peers else [None] * len(listed)
    for item, owner in zip(listed, owners, strict=True):
        groups[owner].append(item)
        totals[owner] += size(item)
        if len(groups[owner]) == _FILES_PER_CALL or totals[owner] >= most_bytes:
            del totals[owner]
            yield owner, groups.pop(owner)
    yield from groups.items()
