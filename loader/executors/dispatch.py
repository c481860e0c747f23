"""Gets calls answered by workers that may be starting, slow, frozen or dead.

Any worker gives the same answer to a call, so one that fails or is late is simply made again
elsewhere. All of this happens in the thread that is waiting for an answer.
"""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeAlias

from loader.cluster.heartbeat import Crew
from loader.cluster.registration import Ticket
from loader.executors.base import StoppedError
from loader.executors.calls import Attempt, Call
from loader.executors.diagnosis import diagnosis, lack_of_workers
from loader.executors.handles import Peer, Roster
from loader.executors.retry import Backoff, is_unreadable
from loader.executors.routing import Router
from loader.executors.transport import Transports
from workers.common.errors import LoaderError
from workers.protocol.catalog import FileSummary
from workers.protocol.messages import Piece, UnknownCatalogError
from workers.protocol.transfer import Parcel

Supply: TypeAlias = Callable[["Dispatcher", Peer, list[FileSummary]], None]

_SUSPECT_DEATHS = 2  # after which a read is done in a child process, where it can harm no worker
_SUSPECT_ALLOWANCE = 20.0
_MOST_DEATHS = 8  # besides one for each worker, since a node's workers are lost together
_LEAST_PATIENCE = 2.0
_POLL_SECONDS = 0.02


class Dispatcher:
    """`supply` gets a worker the indexes that it lacks; see `Roster.refresh`."""

    def __init__(self, crew: Crew, ticket: Ticket, may_share: bool, supply: Supply) -> None:
        answered = self._answered = threading.Event()
        self._wake: Callable[[Any], None] = lambda _: answered.set()
        self.roster = Roster(crew, ticket, self._wake)
        self._supply = supply
        self.retries = 0
        self._crew = crew
        self._ticket = ticket
        self._transports = Transports(may_share, ticket.workers)
        self._calls: list[Call] = []
        self._attempts: list[Attempt] = []
        self._usual_seconds = 0.0

    def add(self, call: Call) -> Call:
        """It is sent by the next `advance` or `wait`."""
        self._calls.append(call)
        return call

    def cancel(self, call: Call) -> None:
        self._calls = [other for other in self._calls if other is not call]

    def refresh(self) -> None:
        """Bring the roster up to date."""
        self._crew.check_connected()
        self.roster.refresh(lambda peer, files: self._supply(self, peer, files))

    def advance(self) -> None:
        """Take in the replies that have come, and send what can be sent."""
        self._crew.check_connected()
        for attempt in [attempt for attempt in self._attempts if attempt.future.done()]:
            self._attempts.remove(attempt)
            self._settle(attempt)
        self.refresh()
        patience = min(max(_LEAST_PATIENCE, 8 * self._usual_seconds), self._ticket.timeout / 4)
        router = Router(self.roster, self._attempts, patience)
        for call in self._calls:
            if peer := router.choose(call):
                self._send(call, peer)

    def wait(self, call: Call, stop: threading.Event | None = None) -> Any:
        self._advance_until(lambda: call.is_done, stop)
        if isinstance(call.answer, LoaderError):
            raise call.answer
        return call.answer

    def await_all(self) -> None:
        """Until every worker is ready for reads. Raises the reason of one that refuses."""
        peers = self.roster.peers
        self._advance_until(lambda: all(peer.refusal or peer in self.roster.ready(True) for peer in peers))
        for peer in peers:
            if peer.refusal:
                raise peer.refusal

    def _advance_until(self, is_done: Callable[[], bool], stop: threading.Event | None = None) -> None:
        waited = unserved = 0.0
        last = time.monotonic()
        while True:
            self._answered.clear()
            self.advance()
            if is_done():
                return
            if stop is not None and stop.is_set():
                raise StoppedError
            if unserved and (error := lack_of_workers(self._crew, self.roster, self._ticket, unserved)):
                raise error
            if waited > self._ticket.timeout + max((call.allowance for call in self._calls), default=0):
                raise self._diagnosis(
                    f"No worker answered in {waited:.0f} s. If reading takes that long, raise timeout=."
                )
            self._answered.wait(_POLL_SECONDS)
            # Time that this process spent suspended is not the workers' fault.
            now = time.monotonic()
            elapsed, last = min(now - last, 1.0), now
            waited += elapsed
            unserved = 0.0 if self.roster.ready(needs_catalog=False) else unserved + elapsed

    def _send(self, call: Call, peer: Peer) -> None:
        arguments, loan = call.arguments, None
        if call.capacity is not None:
            loan = self._transports.lend(call.capacity, self.roster.is_near(peer))
            arguments += (call.deaths >= _SUSPECT_DEATHS, call.capacity, loan.address)
        self.retries += bool(call.deaths or call.backoff or any(a.call is call for a in self._attempts))
        future = self._crew.call(peer.actor, self._ticket, call.method, *arguments, shared=call.shared)
        if not self.roster.is_near(peer):
            self._crew.expect_from_afar(future, self._ticket)
        self._attempts.append(Attempt(call, peer, future, loan))
        future.add_done_callback(self._wake)

    def _settle(self, attempt: Attempt) -> None:
        call, peer = attempt.call, attempt.peer
        if error := attempt.future.exception():
            self._settle_death(attempt, error)
            return
        answer = attempt.future.result()
        if isinstance(answer, UnknownCatalogError):
            peer.forget("")
        elif attempt.is_overtaken:
            peer.form.lost(attempt.seconds, time.monotonic())
        elif call in self._calls:
            if isinstance(answer, Parcel) and attempt.loan:
                started, answer = time.perf_counter(), answer.opened(attempt.loan.memory)
                answer.worker = peer.name
                answer.effort.charge("transport", time.perf_counter() - started)
            if not (is_unreadable(answer) and self._put_off(call, peer)):
                self._credit(attempt, answer)
                self._finish(call, answer)

    def _settle_death(self, attempt: Attempt, error: BaseException) -> None:
        call = attempt.call
        if attempt.loan:
            self._transports.retire(attempt.loan)
        attempt.peer.forget(str(error))
        call.deaths += 1
        if call.rows and call.deaths == _SUSPECT_DEATHS:
            call.allowance += _SUSPECT_ALLOWANCE
        if call in self._calls and call.deaths >= _MOST_DEATHS + self._ticket.workers:
            headline = f"Workers failed {call.deaths} times on one request. workers=0 may show why."
            self._finish(call, self._diagnosis(headline))

    def _put_off(self, call: Call, peer: Peer) -> bool:
        """Arrange to try later, and elsewhere if possible. False when it has been tried enough."""
        call.backoff = call.backoff or Backoff(self._ticket.timeout)
        call.unreadable_on.add(peer)
        pause = call.backoff.next_pause()
        call.not_before = time.monotonic() + pause
        return pause > 0

    def _credit(self, winner: Attempt, answer: Any) -> None:
        if not isinstance(answer, Piece) or winner.call.deaths >= _SUSPECT_DEATHS:
            return
        self._usual_seconds = max(answer.seconds, 0.9 * self._usual_seconds)
        winner.peer.form.won(winner.seconds, winner.call.rows)
        for attempt in self._attempts:
            attempt.is_overtaken |= attempt.call is winner.call and attempt.started < winner.started

    def _finish(self, call: Call, answer: Any) -> None:
        self.cancel(call)
        call.is_done, call.answer = True, answer
        if call.then:
            call.then(answer)

    def _diagnosis(self, headline: str) -> LoaderError:
        return diagnosis(headline, self._crew, self.roster, self._ticket, self._attempts)
