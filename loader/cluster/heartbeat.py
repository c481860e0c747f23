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

from loader.cluster.client import ManagerClient, UnansweredError
from loader.cluster.protocol import Heartbeat, RankSettings, Reply, WorkerList
from loader.cluster.registration import Registration
from loader.cluster.spec import UNNAMED
from workers.common.errors import LoaderError, WorkerError
from workers.common.version import __version__
from workers.ops.user_code import Code
from workers.protocol.messages import Caller
from workers.protocol.status import Location

_ANSWER_SECONDS = 5.0
_REGISTER_SECONDS = 20.0
_MOST_DOUBT_SECONDS = 10.0
_PAUSE_SECONDS = 0.1
_LAST_REPLY_SECONDS = 5.0
_PROVISIONAL = "provisional"  # a roll made from the workers' names, before the manager has started
_MOST_SETTINGS = 64  # a job that makes new loaders for ever is checked on its first ones

_log = logging.getLogger("shardloader")


class ClusterClient:
    """`worker_list` is the latest that the manager gave, and `problem` is why there is no later one."""

    def __init__(self, manager: ManagerClient) -> None:
        self.manager = manager
        self.worker_list: WorkerList | None = None
        self.problem: LoaderError | None = None
        self.where = Location(ray.get_runtime_context().get_node_id(), os.uname().nodename, os.getpid())
        self._ray_job = _current_ray_job()
        self._registrations: weakref.WeakValueDictionary[str, Registration] = weakref.WeakValueDictionary()
        self._shared: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()
        self._remote_replies: dict[Future[Any], str] = {}  # with the key of the registration that called
        self._known_settings: frozenset[RankSettings] = frozenset()
        self._reply = Reply(None, {}, False, 1.0)
        self._sending = threading.RLock()
        threading.Thread(target=self._send_heartbeats, name="shardloader-heartbeat", daemon=True).start()

    def register(self, registration: Registration) -> None:
        """Waits for the manager only if the last roll won't do."""
        self._registrations[registration.key] = registration
        is_named = self.manager.service != UNNAMED
        if self.worker_list is None and not is_named and self.manager.worker(registration.workers - 1):
            self.worker_list = WorkerList(_PROVISIONAL, [None] * registration.workers, [], "")
        deadline = time.monotonic() + (_REGISTER_SECONDS if is_named else max(registration.timeout, 60.0))
        while self.worker_list is None or (
            self.problem if is_named else len(self.worker_list.nodes) < registration.workers
        ):
            self._send_heartbeat()
            if isinstance(self.problem, UnansweredError) and time.monotonic() < deadline:
                if is_named and self.worker_list:
                    return
                time.sleep(_PAUSE_SECONDS)
            elif self.problem:
                self.unregister(registration)
                raise self.problem

    def unregister(self, registration: Registration) -> None:
        self._registrations.pop(registration.key, None)
        leases, registration.leases = registration.leases, None
        if leases:
            leases.end()
        self._await_quiet(
            [reply for reply, key in self._remote_replies.copy().items() if key == registration.key]
        )

    def unregister_all(self) -> None:
        for registration in self._open_registrations():
            if registration.leases:
                registration.leases.end()
        self._registrations.clear()
        self._await_quiet(list(self._remote_replies.copy()))

    def compare(self, registration: Registration, rank_settings: RankSettings) -> None:
        """Have the manager hold these against the other ranks'. Any conflict goes on the registration."""
        if rank_settings in self._known_settings:
            registration.rank_settings, registration.conflict = (
                rank_settings,
                self._reply.conflicts.get(rank_settings, ""),
            )
        elif len(self._known_settings) < _MOST_SETTINGS:
            with self._sending:
                registration.rank_settings = rank_settings
                self._known_settings |= {rank_settings}
            deadline = time.monotonic() + _MOST_DOUBT_SECONDS
            while not self.problem and time.monotonic() < deadline:
                self._send_heartbeat()
                if registration.conflict or not self._reply.is_in_doubt:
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
        self,
        actor: Any,
        registration: Registration,
        method: str,
        *arguments: Any,
        shared: tuple[Any, ...] = (),
    ) -> "Future[Any]":
        caller = Caller(registration.job or str(self.where), registration.key)
        # Ray's own pickling takes several times as long, and would fail before versions are compared.
        message = pickle.dumps((caller, registration.timeout, method, arguments), protocol=5)
        future: Future[Any] = actor.call.remote(__version__, message, *shared).future()
        return future

    def expect_remote_reply(self, reply: "Future[Any]", registration: Registration) -> None:
        """Ray aborts a process that is shutting it down when a large reply comes from another node."""
        due = self._remote_replies
        due[reply] = registration.key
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
        if self._sending.acquire(timeout=1.0):
            self._sending.release()
        if replies and self.is_connected:
            wait(replies, _LAST_REPLY_SECONDS)
        for reply in replies:  # those of a frozen worker aren't waited for twice
            self._remote_replies.pop(reply, None)

    def _send_heartbeats(self) -> None:
        while True:
            time.sleep(self._reply.seconds_to_next)
            with self._sending:
                if self._registrations and not self.is_connected:
                    return
                self._send_heartbeat()

    def _send_heartbeat(self) -> None:
        with self._sending:
            if not (registrations := self._open_registrations()):
                return
            heartbeat = Heartbeat(
                self.where,
                [registration.report() for registration in registrations],
                self._known_settings,
                workers=max(registration.workers for registration in registrations),
                timeout=max(registration.timeout for registration in registrations),
                revision=self.worker_list.revision if self.worker_list else None,
            )
            try:
                self.check_connected()
                for leases in filter(None, (registration.leases for registration in registrations)):
                    leases.renew()
                for registration in registrations:
                    registration.export_metrics(Counter)
                self._reply = self.manager.ask("heartbeat", heartbeat, seconds=_ANSWER_SECONDS)
            except LoaderError as error:
                self.problem = error.with_traceback(None)
            except Exception as error:  # from Ray, in a thread that must outlast it
                self.problem = UnansweredError(f"Ray failed to reach the workers' manager: {error!r}")
            else:
                self.problem = None
                self._pass_on(self._reply, registrations)

    def _open_registrations(self) -> list[Registration]:
        """From a snapshot, since another thread may be adding one."""
        return [registration for ref in self._registrations.valuerefs() if (registration := ref())]

    def _pass_on(self, reply: Reply, registrations: list[Registration]) -> None:
        for registration in registrations:
            if registration.rank_settings in reply.conflicts:
                registration.conflict = reply.conflicts[registration.rank_settings]
        if reply.worker_list is None:
            return
        earlier = (
            self.worker_list
            if self.worker_list and self.worker_list.revision != _PROVISIONAL
            else reply.worker_list
        )
        known, self.worker_list = earlier.replaced, reply.worker_list
        for replacement in reply.worker_list.replaced:
            if replacement not in known:
                _log.warning(
                    "%s: %s", registrations[0].name, replacement.describe(registrations[0].worker_name)
                )
                for registration in registrations:
                    registration.stats.note_replaced(asdict(replacement))


def _current_ray_job() -> tuple[int, str, str] | None:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return os.getpid(), context.get_node_id(), context.get_job_id()
