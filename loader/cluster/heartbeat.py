"""A trainer process's view of some workers, shared by its loaders and kept fresh by checking in."""

import logging
import os
import pickle
import threading
import time
import weakref
from concurrent.futures import Future, wait
from dataclasses import asdict
from typing import Any

import ray
from ray.util.metrics import Counter

from loader.cluster.client import Desk, UnansweredError
from loader.cluster.protocol import CheckIn, Reply, Roll, Terms
from loader.cluster.registration import Ticket
from loader.cluster.spec import UNNAMED
from workers.common.errors import LoaderError, WorkerError
from workers.common.version import __version__
from workers.ops.user_code import Code
from workers.protocol.messages import Caller
from workers.protocol.status import Whereabouts

_ANSWER_SECONDS = 5.0
_ADMISSION_SECONDS = 20.0
_MOST_DOUBT_SECONDS = 10.0
_PAUSE_SECONDS = 0.1
_LAST_REPLY_SECONDS = 5.0
_PROVISIONAL = "provisional"  # a roll made from the workers' names, before the manager has started
_MOST_TERMS = 64  # a job that makes new loaders for ever is checked on its first ones

_log = logging.getLogger("shardloader")


class Crew:
    """`roll` is the latest that the manager gave, and `trouble` is why there is no later one."""

    def __init__(self, desk: Desk) -> None:
        self.desk = desk
        self.roll: Roll | None = None
        self.trouble: LoaderError | None = None
        self.where = Whereabouts(ray.get_runtime_context().get_node_id(), os.uname().nodename, os.getpid())
        self._ray_job = _current_ray_job()
        self._tickets: weakref.WeakValueDictionary[str, Ticket] = weakref.WeakValueDictionary()
        self._shared: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()
        self._due_from_afar: dict[Future[Any], str] = {}  # with the key of the ticket that called
        self._known_terms: frozenset[Terms] = frozenset()
        self._reply = Reply(None, {}, False, 1.0)
        self._checking_in = threading.RLock()
        threading.Thread(target=self._keep_in_touch, name="shardloader-check-in", daemon=True).start()

    def admit(self, ticket: Ticket) -> None:
        """Waits for the manager only if the last roll won't do."""
        self._tickets[ticket.key] = ticket
        is_named = self.desk.service != UNNAMED
        if self.roll is None and not is_named and self.desk.worker(ticket.workers - 1):
            self.roll = Roll(_PROVISIONAL, [None] * ticket.workers, [], "")
        deadline = time.monotonic() + (_ADMISSION_SECONDS if is_named else max(ticket.timeout, 60.0))
        while self.roll is None or (self.trouble if is_named else len(self.roll.nodes) < ticket.workers):
            self._check_in()
            if isinstance(self.trouble, UnansweredError) and time.monotonic() < deadline:
                if is_named and self.roll:
                    return
                time.sleep(_PAUSE_SECONDS)
            elif self.trouble:
                self.dismiss(ticket)
                raise self.trouble

    def dismiss(self, ticket: Ticket) -> None:
        self._tickets.pop(ticket.key, None)
        leases, ticket.leases = ticket.leases, None
        if leases:
            leases.end()
        self._await_quiet([reply for reply, key in self._due_from_afar.copy().items() if key == ticket.key])

    def dismiss_all(self) -> None:
        for ticket in self._open_tickets():
            if ticket.leases:
                ticket.leases.end()
        self._tickets.clear()
        self._await_quiet(list(self._due_from_afar.copy()))

    def compare(self, ticket: Ticket, terms: Terms) -> None:
        """Have the manager hold these against the other ranks'. Any conflict goes on the ticket."""
        if terms in self._known_terms:
            ticket.terms, ticket.conflict = terms, self._reply.conflicts.get(terms, "")
        elif len(self._known_terms) < _MOST_TERMS:
            with self._checking_in:
                ticket.terms = terms
                self._known_terms |= {terms}
            deadline = time.monotonic() + _MOST_DOUBT_SECONDS
            while not self.trouble and time.monotonic() < deadline:
                self._check_in()
                if ticket.conflict or not self._reply.is_in_doubt:
                    break
                time.sleep(_PAUSE_SECONDS)

    def share(self, value: object) -> Any:
        """A reference to one copy in the object store, which lasts as long as `value` does."""
        self.check_connected()
        if value not in self._shared:
            if isinstance(value, Code):
                value.require_pickled()  # or Ray would wrap the error
            self._shared[value] = ray.put(value)
        return self._shared[value]

    def call(
        self, actor: Any, ticket: Ticket, method: str, *arguments: Any, shared: tuple[Any, ...] = ()
    ) -> "Future[Any]":
        caller = Caller(ticket.job or str(self.where), ticket.key)
        # Ray's own pickling takes several times as long, and would fail before versions are compared.
        message = pickle.dumps((caller, ticket.timeout, method, arguments), protocol=5)
        future: Future[Any] = actor.call.remote(__version__, message, *shared).future()
        return future

    def expect_from_afar(self, reply: "Future[Any]", ticket: Ticket) -> None:
        """Ray aborts a process that is shutting it down when a large reply comes from another node."""
        due = self._due_from_afar
        due[reply] = ticket.key
        reply.add_done_callback(lambda done: due.pop(done, None))

    @property
    def is_connected(self) -> bool:
        return _current_ray_job() == self._ray_job

    def check_connected(self) -> None:
        # Called while it is down, Ray would start a new instance with none of our settings.
        if not self.is_connected:
            raise WorkerError("Ray was shut down under this loader. Make a new Loader, or close it first.")

    def _await_quiet(self, replies: "list[Future[Any]]") -> None:
        """Ray must not be shut down under a thread that is calling it, nor under these replies."""
        if os.getpid() != self.where.pid:
            return
        if self._checking_in.acquire(timeout=1.0):
            self._checking_in.release()
        if replies and self.is_connected:
            wait(replies, _LAST_REPLY_SECONDS)
        for reply in replies:  # those of a frozen worker aren't waited for twice
            self._due_from_afar.pop(reply, None)

    def _keep_in_touch(self) -> None:
        while True:
            time.sleep(self._reply.seconds_to_next)
            with self._checking_in:
                if self._tickets and not self.is_connected:
                    return
                self._check_in()

    def _check_in(self) -> None:
        with self._checking_in:
            if not (tickets := self._open_tickets()):
                return
            check_in = CheckIn(
                self.where,
                [ticket.report() for ticket in tickets],
                self._known_terms,
                workers=max(ticket.workers for ticket in tickets),
                timeout=max(ticket.timeout for ticket in tickets),
                revision=self.roll.revision if self.roll else None,
            )
            try:
                self.check_connected()
                for leases in filter(None, (ticket.leases for ticket in tickets)):
                    leases.renew()
                for ticket in tickets:
                    ticket.export_metrics(Counter)
                self._reply = self.desk.ask("check_in", check_in, seconds=_ANSWER_SECONDS)
            except LoaderError as error:
                self.trouble = error.with_traceback(None)
            except Exception as error:  # from Ray, in a thread that must outlast it
                self.trouble = UnansweredError(f"Ray failed to reach the workers' manager: {error!r}")
            else:
                self.trouble = None
                self._pass_on(self._reply, tickets)

    def _open_tickets(self) -> list[Ticket]:
        """From a snapshot, since another thread may be adding one."""
        return [ticket for ref in self._tickets.valuerefs() if (ticket := ref())]

    def _pass_on(self, reply: Reply, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            if ticket.terms in reply.conflicts:
                ticket.conflict = reply.conflicts[ticket.terms]
        if reply.roll is None:
            return
        earlier = self.roll if self.roll and self.roll.revision != _PROVISIONAL else reply.roll
        known, self.roll = earlier.replaced, reply.roll
        for replacement in reply.roll.replaced:
            if replacement not in known:
                _log.warning("%s: %s", tickets[0].name, replacement.describe(tickets[0].worker_name))
                for ticket in tickets:
                    ticket.stats.note_replaced(asdict(replacement))


def _current_ray_job() -> tuple[int, str, str] | None:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return os.getpid(), context.get_node_id(), context.get_job_id()
