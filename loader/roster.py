"""Which of a pool's workers are ready, and getting the others there."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnschedulableError

from loader.service.crew import Crew
from workers.errors import LoaderError
from workers.messages import Catalog, FileSummary, Greeting

_REGREET_SECONDS = 0.1
_MOST_DEATHS = 3  # in a row, without ever answering


@dataclass(eq=False)
class Peer:
    """One worker, as one pool knows it."""

    number: int
    actor: Any
    greeting: Greeting | None = None  # None until it answers, and again after a failure
    catalog: Catalog | None = None  # that it has open
    silent_since: float = field(default_factory=time.monotonic)
    asked: "tuple[Future[Any], Catalog | None] | None" = None
    awaits_indexes: bool = False
    may_scan: bool = False
    deaths: int = 0
    trouble: str = ""

    @property
    def is_lost(self) -> bool:
        return self.deaths >= _MOST_DEATHS

    def forget(self, trouble: str) -> None:
        """It may have restarted, with empty caches and on another node."""
        self.greeting = self.catalog = None
        self.silent_since = time.monotonic()
        self.may_scan = False
        self.trouble = trouble

    def indexes_sent(self) -> None:
        # Any that did not get through, it can make itself.
        self.awaits_indexes, self.may_scan = False, True

    def __str__(self) -> str:
        where = f" (pid {self.greeting.pid} on {self.greeting.host})" if self.greeting else ""
        return f"worker {self.number}{where}"


class Roster:
    def __init__(self, crew: Crew, size: int, wake: Callable[[Any], None]) -> None:
        self.peers = [Peer(number, actor) for number, actor in enumerate(crew.hire(size))]
        self.catalog: Catalog | None = None
        self._crew = crew
        self._wake = wake

    def ready(self, needs_catalog: bool) -> list[Peer]:
        return [p for p in self.peers if p.greeting and (not needs_catalog or p.catalog is self.catalog)]

    def refresh(self, supply: Callable[[Peer, list[FileSummary]], None]) -> None:
        """`supply` is called for a worker that lacks some indexes, and leads to its `indexes_sent`."""
        for peer in self.peers:
            if peer.asked and peer.asked[0].done():
                (future, catalog), peer.asked = peer.asked, None
                if unindexed := self._hear(peer, future, catalog):
                    peer.awaits_indexes = True
                    supply(peer, unindexed)
            if peer.asked or peer.awaits_indexes or peer.is_lost:
                continue
            is_resting = peer.trouble and time.monotonic() < peer.silent_since + _REGREET_SECONDS
            if (peer.greeting is None or peer.catalog is not self.catalog) and not is_resting:
                future = self._crew.call(peer.actor, "greet", self.catalog, peer.may_scan)
                peer.asked = (future, self.catalog)
                future.add_done_callback(self._wake)

    def _hear(self, peer: Peer, future: "Future[Any]", catalog: Catalog | None) -> list[FileSummary]:
        if error := future.exception():
            peer.forget(str(error))
            # Ray restarts a worker that crashes. This one was removed, lost its node or never started.
            if isinstance(error, ActorDiedError | ActorUnschedulableError):
                peer.deaths += 1
                peer.actor = self._crew.replace(peer.number, peer.actor)
            return []
        greeting = future.result()
        if isinstance(greeting, LoaderError):
            raise greeting
        peer.greeting, peer.deaths, peer.trouble = greeting, 0, ""
        if catalog is not None and greeting.unindexed:
            return [catalog.files[number] for number in greeting.unindexed]
        peer.catalog = catalog
        return []
