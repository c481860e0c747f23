"""Gives each held shard one owner among the workers, and keeps up a loader's leases with them."""

import hashlib
import itertools
import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from loader.roster import Peer
from loader.service.crew import Crew
from loader.service.ticket import Ticket
from workers.columns import Numbers
from workers.messages import Lease, Request

_RENEWAL_SECONDS = 15.0


def owners_of(shards: Numbers, peers: list[Peer]) -> Numbers:
    """Places in `peers`, by rendezvous hashing: a worker that joins or leaves moves only its own shards."""
    digests = (hashlib.blake2b(b"%d" % peer.number, digest_size=8).digest() for peer in peers)
    scores = shards.astype(np.uint64)[:, None] + np.frombuffer(b"".join(digests), "<u8")
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64's finaliser
        scores = (scores ^ scores >> np.uint64(shift)) * np.uint64(factor)
    owners: Numbers = scores.argmax(axis=1)
    return owners


class _Sent(NamedTuple):
    request: Request  # of no records
    at: float


class Leaseholder:
    """`renew` and `end` may be called from any thread."""

    def __init__(self, crew: Crew, ticket: Ticket) -> None:
        self._crew = crew
        self._ticket = ticket
        self._serials = itertools.count()
        self._sent: dict[tuple[str, str, Peer], _Sent] = {}

    def leased(self, request: Request, peer: Peer, shards: Numbers) -> Request:
        """The request with a lease on these shards.

        With no records, it is sent here if it says anything new.
        """
        # Named for its owner, so that a worker that stands in for that one keeps its own lease too.
        lease = Lease(f"{self._ticket.key}/{request.schema.key}/{peer.number}", next(self._serials), shards)
        request, key = replace(request, lease=lease), (request.catalog_key, request.schema.key, peer)
        if len(request.records) == 0:
            earlier = self._sent[key].request.lease if key in self._sent else None
            if np.array_equal(earlier.shards if earlier else [], shards) or not self._send(peer, request):
                return request
        self._sent[key] = _Sent(replace(request, records=request.records[:0].copy()), time.monotonic())
        return request

    def renew(self) -> None:
        """For a trainer whose steps are so slow that it seldom calls."""
        for key, sent in self._sent.copy().items():
            if sent.at < time.monotonic() - _RENEWAL_SECONDS and self._send(key[2], sent.request):
                self._sent[key] = self._sent.get(key, sent)._replace(at=time.monotonic())

    def end(self) -> None:
        sent, self._sent = self._sent, {}
        for (_, _, peer), (request, _) in sent.copy().items():
            assert request.lease is not None
            lease = Lease(request.lease.holder, next(self._serials), request.lease.shards[:0])
            self._send(peer, replace(request, lease=lease))

    def _send(self, peer: Peer, request: Request) -> bool:
        """No answer is awaited: a lease that is lost only costs a fetch."""
        actor = peer.actor
        if actor is None or not peer.catalogs or not self._crew.is_connected:
            return False
        self._crew.call(actor, self._ticket, "hold", request)
        return True
