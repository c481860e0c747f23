"""Gets calls answered by workers that may be starting, slow, frozen or dead.

Any worker gives the same answer to a call, so one that fails or is late is simply made again
elsewhere. All of this happens in the thread that is waiting for an answer.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, TypeAlias

from loader.cluster.channel import Channel
from loader.executors.base import StoppedError, seconds_left
from loader.executors.calls import Attempt, Call
from loader.executors.diagnosis import diagnosis, lack_of_workers
from loader.executors.handles import Handles, WorkerHandle
from loader.executors.routing import Router
from loader.executors.transport import Transport
from workers.common.errors import LoaderError, WorkerError
from workers.common.retry import Backoff
from workers.protocol.messages import Opened, Result, UnknownTreeError, is_unreadable
from workers.protocol.status import UserCall
from workers.protocol.transfer import SentResult

Supply: TypeAlias = Callable[["Dispatcher", WorkerHandle, Opened], None]

_SUSPECT_DEATHS = 2  # after which a read is done in a child process, where it can harm no worker
_SUSPECT_ALLOWANCE = 20.0
_MOST_DEATHS = 8  # besides one for each worker, since a node's workers are lost together
_LEAST_PATIENCE = 2.0
_ANSWER_SECONDS = 1.0
_POLL_SECONDS = 0.02


class Dispatcher:
    """`supply` gets a worker the indexes that it lacks; see `Handles.refresh`."""

    def __init__(self, channel: Channel, may_share: bool, supply: Supply) -> None:
        answered = self._answered = threading.Event()
        self._wake: Callable[[Any], None] = lambda _: answered.set()
        self.channel = channel
        self.handles = Handles(channel, self._wake)
        self.retries = 0
        self._supply = supply
        self._registration = channel.registration
        self._transport = Transport(may_share, channel.registration.workers)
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
        """Bring the handles up to date."""
        self.channel.cluster.check_connected()
        self.handles.refresh(lambda worker, answer: self._supply(self, worker, answer))

    def advance(self) -> None:
        """Take in the replies that have come, and send what can be sent."""
        self.channel.cluster.check_connected()
        for attempt in [attempt for attempt in self._attempts if attempt.future.done()]:
            self._attempts.remove(attempt)
            self._settle(attempt)
        self.refresh()
        patience = min(max(_LEAST_PATIENCE, 8 * self._usual_seconds), self._registration.timeout / 4)
        router = Router(self.handles, self._attempts, patience)
        for call in self._calls:
            if worker := router.choose(call):
                self._send(call, worker)

    def wait(self, call: Call, stop: threading.Event | None = None) -> Any:
        self._advance_until(lambda: call.is_done, stop)
        if isinstance(call.answer, LoaderError):
            raise call.answer
        return call.answer

    def await_all(self) -> None:
        """Until every worker is ready for reads. Raises the error of one that can't open its trees."""
        workers, ready = self.handles.workers, self.handles.ready
        self._advance_until(lambda: all(each.open_error or each in ready(True) for each in workers))
        for worker in workers:
            if worker.open_error:
                raise worker.open_error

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
            if unserved and (error := lack_of_workers(self.channel, self.handles, unserved)):
                raise error
            if waited > self._registration.timeout + max((call.allowance for call in self._calls), default=0):
                headline = f"No worker answered in {waited:.0f} s."
                try:
                    waited -= seconds_left(self._user_calls(), self._registration.timeout, headline)
                except WorkerError as error:
                    raise self._diagnosis(str(error)) from None
            self._answered.wait(_POLL_SECONDS)
            # Time that this process spent suspended is not the workers' error.
            now = time.monotonic()
            elapsed, last = min(now - last, 1.0), now
            waited += elapsed
            unserved = 0.0 if self.handles.ready(needs_trees=False) else unserved + elapsed

    def _user_calls(self) -> list[UserCall]:
        """Those that the workers with unanswered calls are in."""
        actors = {attempt.worker.actor for attempt in self._attempts if attempt.call in self._calls}
        replies = [self.channel.call(actor, "user_call") for actor in actors if actor]
        answers = (reply.exception() or reply.result() for reply in wait(replies, _ANSWER_SECONDS).done)
        return [answer for answer in answers if isinstance(answer, UserCall)]

    def _send(self, call: Call, worker: WorkerHandle) -> None:
        arguments, loan = call.arguments, None
        if call.capacity is not None:
            loan = self._transport.lend(call.capacity, self.handles.is_near(worker))
            arguments += (call.deaths >= _SUSPECT_DEATHS, call.capacity, loan.address)
        self.retries += bool(call.deaths or call.backoff or any(a.call is call for a in self._attempts))
        future = self.channel.call(worker.actor, call.method, *arguments)
        self.channel.expect(future, worker.actor)
        self._attempts.append(Attempt(call, worker, future, loan))
        future.add_done_callback(self._wake)

    def _settle(self, attempt: Attempt) -> None:
        call, worker = attempt.call, attempt.worker
        if error := attempt.future.exception():
            self._settle_death(attempt, error)
            return
        answer = attempt.future.result()
        if isinstance(answer, UnknownTreeError):
            worker.forget("")
            if attempt.loan:  # the read may have been abandoned halfway, and be going on
                self._transport.retire(attempt.loan)
        elif attempt.is_overtaken:
            worker.latency.lost(attempt.seconds, time.monotonic())
        elif call in self._calls:
            if isinstance(answer, SentResult) and attempt.loan:
                started, answer = time.perf_counter(), answer.opened(attempt.loan.memory)
                answer.worker = worker.name
                answer.usage.charge("transport", time.perf_counter() - started)
            if not (is_unreadable(answer) and self._put_off(call, worker)):
                self._credit(attempt, answer)
                self._finish(call, answer)

    def _settle_death(self, attempt: Attempt, error: BaseException) -> None:
        call = attempt.call
        if attempt.loan:
            self._transport.retire(attempt.loan)
        attempt.worker.forget(str(error))
        call.deaths += 1
        if call.rows and call.deaths == _SUSPECT_DEATHS:
            call.allowance += _SUSPECT_ALLOWANCE
        if call in self._calls and call.deaths >= _MOST_DEATHS + self._registration.workers:
            headline = f"Workers failed {call.deaths} times on one request. workers=0 may show why."
            self._finish(call, self._diagnosis(headline))

    def _put_off(self, call: Call, worker: WorkerHandle) -> bool:
        """Arrange to try later, and elsewhere if possible. False when it has been tried enough."""
        call.backoff = call.backoff or Backoff(self._registration.timeout)
        call.unreadable_on.add(worker)
        pause = call.backoff.next_pause()
        call.not_before = time.monotonic() + pause
        return pause > 0

    def _credit(self, winner: Attempt, answer: Any) -> None:
        if not isinstance(answer, Result) or winner.call.deaths >= _SUSPECT_DEATHS:
            return
        self._usual_seconds = max(answer.seconds, 0.9 * self._usual_seconds)
        if winner.call.goes_by_rows:
            winner.worker.latency.won(winner.seconds, winner.call.rows)
        for attempt in self._attempts:
            attempt.is_overtaken |= attempt.call is winner.call and attempt.started < winner.started

    def _finish(self, call: Call, answer: Any) -> None:
        self.cancel(call)
        call.is_done, call.answer = True, answer
        if call.then:
            call.then(answer)

    def _diagnosis(self, headline: str) -> LoaderError:
        return diagnosis(headline, self.channel, self.handles, self._attempts)
