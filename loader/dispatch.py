"""Gets calls answered by workers that may be starting, slow, frozen or dead.

Any worker gives the same answer to a call, so one that fails or is overdue is simply made again
elsewhere. All of this happens in the thread that is waiting for an answer.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeAlias

from loader.pool import StoppedError
from loader.roster import Peer, Roster
from loader.service.crew import Crew
from loader.transport import Loan, Transport, Transports
from workers.errors import LoaderError, WorkerError
from workers.messages import FileSummary, Parcel, UnknownCatalogError

Supply: TypeAlias = Callable[["Dispatcher", Peer, list[FileSummary]], None]

_MOST_OUTSTANDING = 3  # per worker, so that one trainer can't bury the others' calls
_MOST_FAILURES = 5
_LEAST_PATIENCE = 2.0
_OWNER_START_SECONDS = 15.0
_POLL_SECONDS = 0.02


@dataclass(eq=False)
class Call:
    method: str
    arguments: tuple[Any, ...]
    needs_catalog: bool = True
    owner: int | None = None  # the worker that should answer, unless it is unwell
    capacity: int | None = None  # for a read: the bytes to lend
    allowance: float = 0.0  # seconds beyond the usual, for a long job
    then: Callable[[Any], None] | None = None  # given the answer
    failures: int = 0
    is_done: bool = False
    answer: Any = None


@dataclass(eq=False)
class _Attempt:
    """Kept until the worker replies, even if the call has moved on, so that its loan is not reused."""

    call: Call
    peer: Peer
    future: "Future[Any]"
    lent: tuple[Transport, Loan] | None
    started: float


class Dispatcher:
    """`supply` gets a worker the indexes that it lacks; see `Roster.refresh`."""

    def __init__(self, crew: Crew, size: int, timeout: float, may_share: bool, supply: Supply) -> None:
        answered = self._answered = threading.Event()
        self._wake: Callable[[Any], None] = lambda _: answered.set()
        self.roster = Roster(crew, size, self._wake)
        self._supply = supply
        self.retries = 0
        self._crew = crew
        self._timeout = timeout
        self._transports = Transports(may_share, size)
        self._calls: list[Call] = []
        self._attempts: list[_Attempt] = []
        self._usual_seconds = 0.0

    def add(self, call: Call) -> Call:
        """It is sent by the next `advance` or `wait`."""
        self._calls.append(call)
        return call

    def cancel(self, call: Call) -> None:
        self._calls = [other for other in self._calls if other is not call]

    def advance(self) -> None:
        """Take in the replies that have come, and send what can be sent."""
        self._crew.check_connected()
        for attempt in [attempt for attempt in self._attempts if attempt.future.done()]:
            self._attempts.remove(attempt)
            self._settle(attempt)
        self.roster.refresh(lambda peer, files: self._supply(self, peer, files))
        now = time.monotonic()
        overdue = {attempt for attempt in self._attempts if self._is_overdue(attempt, now)}
        in_hand = {attempt.call for attempt in self._attempts if attempt not in overdue}
        for call in self._calls:
            if call not in in_hand and (peer := self._choose(call, overdue, now)):
                self._send(call, peer)

    def wait(self, call: Call, stop: threading.Event | None = None) -> Any:
        waited, last = 0.0, time.monotonic()
        while True:
            self._answered.clear()
            self.advance()
            if call.is_done:
                break
            if stop is not None and stop.is_set():
                raise StoppedError
            if all(peer.is_lost for peer in self.roster.peers):
                raise self._diagnosis("The workers don't start. Check that every node has shardloader.")
            if waited > self._timeout + max(other.allowance for other in self._calls):
                raise self._diagnosis(
                    f"No worker answered in {waited:.0f} s. If reading takes that long, raise timeout=."
                )
            self._answered.wait(_POLL_SECONDS)
            # Time that this process spent suspended is not the workers' fault.
            now = time.monotonic()
            waited, last = waited + min(now - last, 1.0), now
        if isinstance(call.answer, LoaderError):
            raise call.answer
        return call.answer

    def _is_overdue(self, attempt: _Attempt, now: float) -> bool:
        patience = min(max(_LEAST_PATIENCE, 8 * self._usual_seconds), self._timeout / 4)
        return now - attempt.started > patience + attempt.call.allowance

    def _choose(self, call: Call, overdue: set[_Attempt], now: float) -> Peer | None:
        loads = dict.fromkeys(self.roster.ready(call.needs_catalog), 0)
        for attempt in self._attempts:
            if attempt.peer in loads:
                loads[attempt.peer] += 1
        stuck = {attempt.peer for attempt in overdue}
        peers = [peer for peer, load in loads.items() if load < _MOST_OUTSTANDING and peer not in stuck]
        if any(attempt.call is call for attempt in overdue):
            peers = [peer for peer in peers if loads[peer] == 0]  # a second try delays no first one
        elif call.owner is not None:
            owner = self.roster.peers[call.owner]
            is_absent = owner not in loads and (
                owner.trouble or now > owner.silent_since + _OWNER_START_SECONDS
            )
            if not is_absent and owner not in stuck:
                return owner if owner in peers else None
        return min(peers, key=lambda peer: (loads[peer], not self._is_near(peer)), default=None)

    def _is_near(self, peer: Peer) -> bool:
        return peer.greeting is not None and peer.greeting.node_id == self._crew.node_id

    def _send(self, call: Call, peer: Peer) -> None:
        arguments, lent = call.arguments, None
        if call.capacity is not None:
            transport = self._transports.near if self._is_near(peer) else self._transports.far
            lent = (transport, transport.lend(call.capacity))
            arguments += (call.capacity, lent[1].address)
        self.retries += bool(call.failures or any(attempt.call is call for attempt in self._attempts))
        future = self._crew.call(peer.actor, call.method, *arguments)
        self._attempts.append(_Attempt(call, peer, future, lent, time.monotonic()))
        future.add_done_callback(self._wake)

    def _settle(self, attempt: _Attempt) -> None:
        call, peer = attempt.call, attempt.peer
        if error := attempt.future.exception():
            if attempt.lent:
                attempt.lent[0].retire(attempt.lent[1])
            peer.forget(str(error))
            call.failures += 1
            if call.failures == _MOST_FAILURES:
                headline = f"Workers failed {call.failures} times on one request. workers=0 may show why."
                self._finish(call, self._diagnosis(headline))
            return
        answer = attempt.future.result()
        if isinstance(answer, UnknownCatalogError):
            peer.forget("")
        elif call in self._calls:
            if isinstance(answer, Parcel) and attempt.lent:
                answer = attempt.lent[1].receive(answer)
                self._usual_seconds = max(answer.seconds, 0.9 * self._usual_seconds)
            self._finish(call, answer)

    def _finish(self, call: Call, answer: Any) -> None:
        self.cancel(call)
        call.is_done, call.answer = True, answer
        if call.then:
            call.then(answer)

    def _diagnosis(self, headline: str) -> WorkerError:
        lines, now = [headline], time.monotonic()
        for peer in self.roster.peers:
            if attempts := [attempt for attempt in self._attempts if attempt.peer is peer]:
                state = f"has not answered a {attempts[0].call.method} in {now - attempts[0].started:.0f} s"
            elif peer.trouble:
                state = f"failed: {peer.trouble.strip()}"
            elif peer.asked:
                state = "has not started, or does not answer"
            else:
                state = "is idle"
            lines.append(f"  {peer} {state}")
        return WorkerError("\n".join(lines))
