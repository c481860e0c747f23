"""Which workers one loader uses, which of them are ready, and getting the others there."""

import logging
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from loader.cluster.heartbeat import Crew
from loader.cluster.protocol import Roll
from loader.cluster.registration import Ticket
from loader.cluster.spec import UNNAMED
from workers.common.errors import LoaderError
from workers.protocol.catalog import Catalog, FileSummary
from workers.protocol.messages import Greeting

_LEAST_LATE_SECONDS = 0.05
_LATE_FACTOR = 3.0
_LONGEST_REST_SECONDS = 30.0
_MOST_LOSSES = 10


@dataclass
class Form:
    """`seconds` is how long its reads of about `rows` rows take to come back, queues included."""

    seconds: float | None = None
    rows: float = 1.0
    losses: int = 0  # in a row
    rests_until: float = 0.0

    def outpaces(self, waited: float, rows: int) -> bool:
        """Whether this worker would have answered long ago a read that another has had for `waited`."""
        if self.seconds is None:
            return False
        return waited > max(_LEAST_LATE_SECONDS, _LATE_FACTOR * self.seconds * max(1.0, rows / self.rows))

    def won(self, seconds: float, rows: int) -> None:
        if self.seconds is None:
            self.seconds, self.rows = seconds, max(rows, 1)
        self.seconds += (seconds - self.seconds) / 4
        self.rows += (max(rows, 1) - self.rows) / 4
        self.losses = 0

    def lost(self, seconds: float, now: float) -> None:
        """A worker that began later answered first. Once may be chance; after that it rests ever longer."""
        self.losses = min(self.losses + 1, _MOST_LOSSES)
        self.rests_until = now + min(seconds * (2**self.losses - 2), _LONGEST_REST_SECONDS)


Catalogs: TypeAlias = tuple[Catalog, ...]

_REGREET_SECONDS = 0.2
_REFUSED_SECONDS = 2.0

_log = logging.getLogger("shardloader")


@dataclass(eq=False)
class Peer:
    """One worker, as one pool knows it."""

    number: int
    name: str
    actor: Any | None = None
    greeting: Greeting | None = None  # None until it answers, and again after a failure
    catalogs: Catalogs = ()  # that it has open
    silent_since: float = field(default_factory=time.monotonic)
    asked: "tuple[Future[Any], Catalogs] | None" = None
    awaits_indexes: bool = False
    may_scan: bool = False
    trouble: str = ""
    refusal: LoaderError | None = None  # why it can't take the catalog
    form: Form = field(default_factory=Form)

    def forget(self, trouble: str) -> None:
        """It may have restarted, with empty caches and on another node, or been hired anew."""
        self.actor = self.greeting = self.asked = None
        self.catalogs = ()
        self.silent_since = time.monotonic()
        self.may_scan = False
        self.trouble = trouble
        self.form = Form()

    def indexes_sent(self) -> None:
        # Any that did not get through, it can make itself.
        self.awaits_indexes, self.may_scan = False, True

    @property
    def is_resting(self) -> bool:
        pause = _REFUSED_SECONDS if self.refusal else _REGREET_SECONDS
        return bool(self.trouble) and time.monotonic() < self.silent_since + pause

    def __str__(self) -> str:
        return self.name + (f" ({self.greeting.where})" if self.greeting else "")


class Roster:
    def __init__(self, crew: Crew, ticket: Ticket, wake: Callable[[Any], None]) -> None:
        self.peers: list[Peer] = []
        self.catalogs: Catalogs = ()
        self.has_had_workers = False
        self._crew = crew
        self._ticket = ticket
        self._wake = wake
        self._roll: Roll | None = None
        self._has_warned = False
        self._follow_roll()

    def open(self, catalog: Catalog) -> None:
        if all(catalog.key != other.key for other in self.catalogs):
            self.catalogs += (catalog,)
            for peer in self.peers:
                peer.may_scan = False
                peer.silent_since = peer.silent_since if peer.trouble else time.monotonic()

    def ready(self, needs_catalog: bool) -> list[Peer]:
        return [p for p in self.peers if p.greeting and (not needs_catalog or p.catalogs is self.catalogs)]

    def is_near(self, peer: Peer) -> bool:
        return peer.greeting is not None and peer.greeting.where.node_id == self._crew.where.node_id

    def refresh(self, supply: Callable[[Peer, list[FileSummary]], None]) -> None:
        """`supply` is called for a worker that lacks some indexes, and leads to its `indexes_sent`."""
        self._follow_roll()
        for peer in self.peers:
            if peer.asked and peer.asked[0].done():
                (future, catalogs), peer.asked = peer.asked, None
                if unindexed := self._hear(peer, future, catalogs):
                    peer.awaits_indexes = True
                    supply(peer, unindexed)
            is_ready = peer.greeting is not None and peer.catalogs is self.catalogs
            if not (is_ready or peer.asked or peer.awaits_indexes or peer.is_resting):
                self._greet(peer)

    def _follow_roll(self) -> None:
        roll = self._crew.roll
        if roll is None or roll is self._roll:
            return
        self._roll, known = roll, {peer.number: peer for peer in self.peers}
        numbers = list(range(len(roll.nodes)))
        if self._crew.desk.service != UNNAMED:
            # A manager that has just restarted has heard from none, so those in use are kept.
            numbers = [number for number in numbers if roll.nodes[number] or number in known]
            # The nearest first. Each loader has its own order for the rest, which spreads the load.
            here, key = self._crew.where.node_id, self._ticket.key
            numbers.sort(key=lambda n: (not roll.nodes[n], roll.nodes[n] != here, hash(f"{key} {n}")))
            if self._ticket.holds_shards:  # but all who read the same shards must agree on their owners
                numbers.sort(
                    key=lambda n: (not roll.nodes[n], zlib.crc32(f"{n} {self._ticket.files!a}".encode()))
                )
        self.peers = [
            known.get(number) or Peer(number, self._ticket.worker_name(number))
            for number in sorted(numbers[: self._ticket.workers])
        ]

    def _greet(self, peer: Peer) -> None:
        peer.actor = peer.actor or self._crew.desk.worker(peer.number)
        if peer.actor is None:
            peer.forget("it has been removed")
            return
        future = self._crew.call(peer.actor, self._ticket, "greet", self.catalogs, peer.may_scan)
        peer.asked = (future, self.catalogs)
        future.add_done_callback(self._wake)

    def _hear(self, peer: Peer, future: "Future[Any]", catalogs: Catalogs) -> list[FileSummary]:
        answer = future.exception() or future.result()
        peer.refusal = answer if isinstance(answer, LoaderError) else None
        if not isinstance(answer, Greeting):
            peer.forget(str(answer))
            self._warn_of_refusal(peer)
            return []
        peer.greeting, peer.trouble, self.has_had_workers = answer, "", True
        lacking = zip(catalogs, answer.unindexed, strict=True)
        if unindexed := [catalog.files[number] for catalog, numbers in lacking for number in numbers]:
            return unindexed
        peer.catalogs = catalogs
        return []

    def _warn_of_refusal(self, peer: Peer) -> None:
        if peer.refusal and not self._has_warned and self.ready(needs_catalog=True):
            self._has_warned = True
            _log.warning(
                "%s: %s is left out, and the others go on: %s", self._ticket.name, peer, peer.refusal
            )
