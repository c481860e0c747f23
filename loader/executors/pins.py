"""Gives each cached shard one owner among the workers, and tells each owner which of its shards to pin."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from loader.cluster.channel import Channel
from loader.executors.handles import WorkerHandle
from workers.columns.column import Numbers
from workers.columns.random import mixed
from workers.orders.layout import Layout, distinct
from workers.protocol.messages import Request


def owners_of(keys: Numbers, workers: list[WorkerHandle]) -> Numbers:
    """Places in `workers`, by rendezvous hashing: a worker that joins or leaves moves only its own keys."""
    digests = (hashlib.blake2b(b"%d" % worker.number, digest_size=8).digest() for worker in workers)
    scores = mixed(keys.astype(np.uint64)[:, None] + np.frombuffer(b"".join(digests), "<u8"))
    owners: Numbers = scores.argmax(axis=1)
    return owners


class Pins:
    """For one tree, which the workers know by `number`."""

    def __init__(self, channel: Channel, number: int, layout: Layout) -> None:
        self._channel = channel
        self._number = number
        self._layout = layout
        self._serials = itertools.count()
        self._sent: dict[WorkerHandle, Numbers] = {}

    def split(
        self, request: Request, workers: list[WorkerHandle]
    ) -> Iterator[tuple[WorkerHandle, Request, Numbers, int]]:
        """Each owner that has rows to read: its request, those rows, and the bytes of their shards."""
        assert request.upcoming is not None
        layout, serial = self._layout, next(self._serials)
        homes = layout.shards_of(request.records.astype(np.int64))
        upcoming = layout.overlapping(request.upcoming)
        shards, by_shard = distinct(homes), np.empty(len(layout.sizes), np.int64)
        by_shard[shards] = owners = owners_of(shards, workers)
        row_owners, upcoming_owners = by_shard[homes], owners_of(upcoming, workers)
        for place, worker in enumerate(workers):
            rows = np.flatnonzero(row_owners == place)
            spans = layout.spans_of(upcoming[upcoming_owners == place])
            # Named for its owner, so that a worker that stands in for another keeps its own shards too.
            part = replace(request.part(rows), upcoming=spans, owner=worker.number, serial=serial)
            if len(rows):
                self._sent[worker] = spans
                yield worker, part, rows, int(layout.sizes[shards[owners == place]].sum())
            elif worker.trees_open > self._number and not np.array_equal(self._sent.get(worker, ()), spans):
                # No answer is awaited, since a pin that is lost only costs a fetch.
                self._channel.call(worker.actor, "pin", self._number, part)
                self._sent[worker] = spans
