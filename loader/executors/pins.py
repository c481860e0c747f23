"""Gives each cached shard one owner among the workers, and keeps up a loader's leases with them."""

import hashlib
import itertools
import math
import time
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from loader.cluster.heartbeat import ClusterClient
from loader.cluster.registration import Registration
from loader.executors.handles import WorkerHandle
from workers.columns.column import Numbers
from workers.columns.random import mixed
from workers.protocol.messages import Lease, Request

_RENEWAL_SECONDS = 15.0


def owners_of(keys: Numbers, workers: list[WorkerHandle]) -> Numbers:
    """Places in `workers`, by rendezvous hashing: a worker that joins or leaves moves only its own keys."""
    digests = (hashlib.blake2b(b"%d" % worker.number, digest_size=8).digest() for worker in workers)
    scores = mixed(keys.astype(np.uint64)[:, None] + np.frombuffer(b"".join(digests), "<u8"))
    owners: Numbers = scores.argmax(axis=1)
    return owners


class _Sent(NamedTuple):
    request: Request  # of no records
    at: float


class Leaseholder:
    """`renew` and `end` may be called from any thread."""

    def __init__(self, cluster: ClusterClient, registration: Registration) -> None:
        self._cluster = cluster
        self._registration = registration
        self.shared: tuple[Any, ...] = ()  # the requests' attachments
        self._serials = itertools.count()
        self._sent: dict[WorkerHandle, _Sent] = {}

    def leased(self, request: Request, worker: WorkerHandle, spans: Numbers) -> Request:
        """The request with a lease on these spans.

        With no records, it is sent here if it says anything new.
        """
        # Named for its owner, so that a worker that stands in for that one keeps its own lease too.
        lease = Lease(f"{self._registration.key}/{worker.number}", next(self._serials), spans)
        request = replace(request, lease=lease)
        at = time.monotonic()
        if len(request.records) == 0:
            earlier = self._sent[worker].request.lease if worker in self._sent else None
            if earlier and np.array_equal(np.asarray(earlier.spans), spans):
                return request
            if not self._send(worker, request):
                at = -math.inf  # so that it is sent as soon as the worker is ready
        self._sent[worker] = _Sent(request.part(np.arange(0)), at)
        return request

    def renew(self) -> None:
        """For a trainer whose steps are so slow that it seldom calls."""
        for worker, sent in self._sent.copy().items():
            if sent.at < time.monotonic() - _RENEWAL_SECONDS and self._send(worker, sent.request):
                self._sent[worker] = self._sent.get(worker, sent)._replace(at=time.monotonic())

    def end(self) -> None:
        sent, self._sent = self._sent, {}
        for worker, (request, _) in sent.copy().items():
            assert request.lease is not None
            lease = Lease(request.lease.holder, next(self._serials), None)
            self._send(worker, replace(request, lease=lease, cache_bytes=0))

    def _send(self, worker: WorkerHandle, request: Request) -> bool:
        """No answer is awaited: a lease that is lost only costs a fetch."""
        actor = worker.actor
        if (
            actor is None
            or worker.greeting is None
            or worker.asked
            or worker.awaits_indexes
            or not self._cluster.is_connected
        ):
            return False
        self._cluster.call(actor, self._registration, "hold", request, shared=self.shared)
        return True
