"""A trainer process's view of some workers, shared by its loaders and kept fresh by heartbeats."""

import logging
import os
import threading
import time
import weakref
from dataclasses import asdict
from typing import Any

import ray

from loader.cluster.channel import Channel
from loader.cluster.client import ManagerClient
from loader.cluster.metrics import TrainerMetrics
from loader.cluster.protocol import Heartbeat, RankSettings, Reply, UnansweredError, WorkerList
from loader.cluster.registration import Registration
from loader.cluster.spec import UNNAMED
from workers.common.errors import LoaderError, WorkerError
from workers.protocol.status import WorkerLocation

_ANSWER_SECONDS = 5.0
_REGISTER_SECONDS = 20.0
_MOST_DOUBT_SECONDS = 10.0
_PAUSE_SECONDS = 0.1
_PROVISIONAL = "provisional"  # a list made from the workers' names, before the manager has started
_MOST_SETTINGS = 64  # a job that makes new loaders for ever is checked on its first ones

_log = logging.getLogger("shardloader")


class ClusterClient:
    """`worker_list` is the latest that the manager gave, and `problem` is why there is no later one."""

    def __init__(self, manager: ManagerClient) -> None:
        self.service = manager.service
        self.worker_list: WorkerList | None = None
        self.problem: LoaderError | None = None
        self.where = WorkerLocation(ray.get_runtime_context().get_node_id(), os.uname().nodename, os.getpid())
        self._manager = manager
        self._ray_job = _current_ray_job()
        self._channels: weakref.WeakValueDictionary[str, Channel] = weakref.WeakValueDictionary()
        self._shared: dict[int, Any] = {}  # by the array's id
        self._known_settings: frozenset[RankSettings] = frozenset()
        self._reply = Reply(None, {}, False, 1.0)
        self._metrics = TrainerMetrics()
        self._sending = threading.RLock()
        threading.Thread(target=self._send_heartbeats, name="shardloader-heartbeat", daemon=True).start()

    def register(self, loader: Registration) -> Channel:
        """Waits for the manager only if the last list of workers won't do."""
        count = loader.workers = loader.workers or self._manager.default_size()
        channel = self._channels[loader.key] = Channel(self, loader)
        is_named = self.service != UNNAMED
        if self.worker_list is None and not is_named and self.actor(count - 1):
            self.worker_list = WorkerList(_PROVISIONAL, [None] * count, [], "")
        deadline = time.monotonic() + (_REGISTER_SECONDS if is_named else max(loader.timeout, 60.0))
        while self.worker_list is None or (self.problem if is_named else len(self.worker_list.nodes) < count):
            self._send_heartbeat()
            if isinstance(self.problem, UnansweredError) and time.monotonic() < deadline:
                if is_named and self.worker_list:
                    break
                time.sleep(_PAUSE_SECONDS)
            elif self.problem:
                self.unregister(loader)
                raise self.problem
        return channel

    def unregister(self, loader: Registration) -> None:
        self._channels.pop(loader.key, None)
        self._await_heartbeat()

    def close(self) -> None:
        for channel in self._open_channels():
            channel.close()
        self._await_heartbeat()

    def compare(self, loader: Registration, settings: RankSettings) -> None:
        """Have the manager check these against the other ranks'. Any conflict is noted on the loader."""
        if settings in self._known_settings:
            loader.settings, loader.conflict = settings, self._reply.conflicts.get(settings, "")
        elif len(self._known_settings) < _MOST_SETTINGS:
            with self._sending:
                loader.settings = settings
                self._known_settings |= {settings}
            deadline = time.monotonic() + _MOST_DOUBT_SECONDS
            is_manager_starting = self.worker_list and self.worker_list.revision == _PROVISIONAL
            while (is_manager_starting or not self.problem) and time.monotonic() < deadline:
                self._send_heartbeat()
                if loader.conflict or not (self.problem or self._reply.is_in_doubt):
                    break
                time.sleep(_PAUSE_SECONDS)

    def actor(self, number: int) -> Any | None:
        """None if that worker has been removed."""
        return self._manager.worker(number)

    def put(self, array: Any) -> Any:
        """A reference to one copy in the object store, the same for as long as the array lives."""
        self.check_connected()
        if id(array) not in self._shared:
            self._shared[id(array)] = ray.put(array)
            weakref.finalize(array, self._shared.pop, id(array)).atexit = False
        return self._shared[id(array)]

    @property
    def is_connected(self) -> bool:
        return _current_ray_job() == self._ray_job

    def check_connected(self) -> None:
        # Called while it is down, Ray would start a new instance with none of our settings.
        if not self.is_connected:
            raise WorkerError("Ray was shut down under this loader. Make a new Loader, or close it first.")

    def _await_heartbeat(self) -> None:
        """Ray must not be shut down under a thread that is calling it."""
        if os.getpid() == self.where.pid and self._sending.acquire(timeout=1.0):
            self._sending.release()

    def _send_heartbeats(self) -> None:
        while True:
            time.sleep(self._reply.seconds_to_next)
            with self._sending:
                if self._channels and not self.is_connected:
                    return
                self._send_heartbeat()

    def _send_heartbeat(self) -> None:
        with self._sending:
            channels = self._open_channels()
            if not (loaders := [channel.registration for channel in channels]):
                return
            heartbeat = Heartbeat(
                self.where,
                [loader.report() for loader in loaders if loader.is_listed],
                self._known_settings,
                workers=max(loader.workers for loader in loaders),
                timeout=max(loader.timeout for loader in loaders),
                revision=self.worker_list.revision if self.worker_list else None,
            )
            try:
                self.check_connected()
                for channel in channels:
                    channel.renew()
                self._metrics.export(heartbeat.loaders)
                self._reply = self._manager.ask("heartbeat", heartbeat, seconds=_ANSWER_SECONDS)
            except LoaderError as error:
                self.problem = error.with_traceback(None)
            except Exception as error:  # from Ray, in a thread that must outlast it
                self.problem = UnansweredError(f"Ray failed to reach the workers' manager: {error!r}")
            else:
                self.problem = None
                self._pass_on(self._reply, loaders)

    def _open_channels(self) -> list[Channel]:
        """From a snapshot, since another thread may be adding one."""
        return [channel for ref in self._channels.valuerefs() if (channel := ref())]

    def _pass_on(self, reply: Reply, loaders: list[Registration]) -> None:
        for loader in loaders:
            if loader.settings in reply.conflicts:
                loader.conflict = reply.conflicts[loader.settings]
        if (latest := reply.worker_list) is None:
            return
        earlier = self.worker_list or latest
        known = latest.replaced if earlier.revision == _PROVISIONAL else earlier.replaced
        self.worker_list = latest
        for replacement in latest.replaced:
            if replacement not in known:
                _log.warning("%s: %s", loaders[0].name, replacement.describe(loaders[0].worker_name))
                for loader in loaders:
                    loader.stats.note_replaced(asdict(replacement))


def _current_ray_job() -> tuple[int, str, str] | None:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return os.getpid(), context.get_node_id(), context.get_job_id()
