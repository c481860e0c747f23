"""Runs a session for one ticket, and makes its steps into messages."""

import math
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

from loader.flight.messages import Message, MessageWriter
from loader.flight.server.held import MOST_STEP_BYTES, HeldLoader
from loader.flight.server.places import Places
from loader.flight.server.requests import Ticket
from loader.flight.steps import step_of
from loader.plans.planner import Position, Share
from loader.sessions.tree import TreeSession
from workers.common.errors import DataError, LoaderError
from workers.common.threads import WAIT_SLICE
from workers.protocol.status import Usage

_MESSAGE_BYTES, _MESSAGE_STEPS = 4 << 20, 16
_KEEPALIVE_SECONDS = 1.0
_EFFORT_SECONDS = 0.25
# A trainer may have gone without a word. If it has only paused, a new session goes on where this one stood.
IDLE_SECONDS = 300.0


class Sent(NamedTuple):
    message: Message
    steps: int = 0


class Sender:
    """`admit` is asked before each session is opened, and gives what to call when that is closed."""

    def __init__(
        self, held: Callable[[], HeldLoader], ticket: Ticket, admit: Callable[[], Callable[[], None]]
    ) -> None:
        self._held, self._ticket, self._admit = held, ticket, admit
        self._share = Share(*ticket.share or ())
        self._ready: queue.Queue[Sent | BaseException | None] = queue.Queue(1)
        self._stop = threading.Event()
        self._session: TreeSession | None = None
        self._closing = threading.Lock()
        self._sent_steps = 0

    def messages(self) -> Generator[Sent, None, None]:
        """With no step to send, it gives an empty message each second. Closing it ends the session."""
        threading.Thread(target=self._run, name="shardloader-sender", daemon=True).start()
        try:
            while True:
                try:
                    ready = self._ready.get(timeout=_KEEPALIVE_SECONDS)
                except queue.Empty:
                    ready = Sent(MessageWriter().message({"steps": []}))
                if isinstance(ready, BaseException):
                    raise ready
                if ready is None:
                    return
                yield ready
        finally:
            self._stop.set()
            self._close_session()

    def _run(self) -> None:
        try:
            while (unsent := self._send_until_idle()) and self._offer(unsent):
                continue
            self._offer(None)
        except BaseException as error:
            self._offer(error)

    def _send_until_idle(self) -> Sent | None:
        """Gives the message that the trainer has not taken, if there is one."""
        share, release = self._share, self._admit()
        if self._sent_steps:  # so the ticket's state is now that after the last step
            share = share._replace(first=-(self._sent_steps % share.steps) or share.period - share.steps)
        try:
            session, position = self._held().open(self._ticket, share)
            self._session = session
            session.prepare()
            for sent, state in self._messages(session, position):
                self._ticket = self._ticket.model_copy(update={"state": state})
                if not self._offer(sent, IDLE_SECONDS):
                    return sent
            return None
        finally:
            self._close_session()
            release()

    def _messages(self, session: TreeSession, position: Position) -> Iterator[tuple[Sent, dict[str, Any]]]:
        """Each with the state after it."""
        places, effort, state, marks = (
            Places(session),
            _Effort(session),
            session.save(position),
            session.marks(position),
        )
        if (start := places.planner.next_with_steps(position)) is None:
            return
        most, position = math.inf if self._ticket.steps is None else self._ticket.steps, start
        while self._sent_steps < most:
            writer, steps, error, is_full = MessageWriter(), [], None, False
            try:
                while not is_full:
                    delivery = session.fetch(position)
                    step = step_of(delivery, writer) | places.of(position := delivery.after)
                    _check_size(writer)
                    if delivery.skipped:
                        step["rows_of_epoch"] = session.rows_of_epoch(
                            position._replace(steps=max(position.steps - 1, 0))
                        )
                    if (latest := session.marks(position)) != marks:
                        step["state"]["marks"], marks = session.save(position)["marks"], latest
                    steps.append(step)
                    state, self._sent_steps = state | step["state"], self._sent_steps + 1
                    is_full = (
                        delivery.ends_chunk or len(steps) == _MESSAGE_STEPS or writer.nbytes >= _MESSAGE_BYTES
                    )
                    is_full |= self._sent_steps == most
            except LoaderError as raised:  # which comes in its place, after the steps before it
                error = raised
            if steps:
                yield Sent(writer.message({"steps": steps} | effort.since_last()), len(steps)), state
            if error:
                raise error

    def _offer(self, ready: Sent | BaseException | None, seconds: float = math.inf) -> bool:
        deadline = time.monotonic() + seconds
        while not self._stop.is_set() and time.monotonic() < deadline:
            with suppress(queue.Full):
                self._ready.put(ready, timeout=WAIT_SLICE)
                return True
        return False

    def _close_session(self) -> None:
        with self._closing:
            if self._session:
                self._session.close()


def _check_size(writer: MessageWriter) -> None:
    if writer.nbytes > MOST_STEP_BYTES + _MESSAGE_BYTES:
        raise DataError(
            f"A batch has about {writer.nbytes:,} bytes, and a service sends up to {MOST_STEP_BYTES:,}. "
            "Lower batch_size."
        )


class _Effort:
    """What the workers have spent on a session, for its trainer's `stats()`."""

    def __init__(self, session: TreeSession) -> None:
        self._session = session
        self._last: dict[str, Any] = {"retries": 0, "worker_seconds": 0.0, "by_worker": {}}
        self._due = 0.0

    def since_last(self) -> dict[str, Any]:
        if time.monotonic() < self._due:
            return {}
        self._due, last, now = time.monotonic() + _EFFORT_SECONDS, self._last, self._session.stats()
        self._last, unused = now, asdict(Usage())
        by_worker = {
            name: {key: total - last["by_worker"].get(name, unused)[key] for key, total in usage.items()}
            for name, usage in now["by_worker"].items()
        }
        effort = {key: now[key] - last[key] for key in ("retries", "worker_seconds")}
        return {"effort": effort | {"by_worker": by_worker, "workers": now["worker_names"]}}
