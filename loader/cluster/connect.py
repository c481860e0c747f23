"""Finds this process its Ray: the one it is connected to, else RAY_ADDRESS, else a private local one."""

import atexit
import functools
import importlib
import os
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loader.cluster import local_services, ray_private
from loader.cluster.channel import Channel
from loader.cluster.local import LocalRay
from loader.cluster.registration import Registration
from loader.cluster.spec import UNNAMED, RankGroup, default_local_workers
from workers.common.errors import ConfigError, StateError, WorkerError
from workers.common.threads import settle
from workers.protocol.surroundings import Surroundings

if TYPE_CHECKING:
    from loader.cluster.heartbeat import ClusterClient

_ATTACH_SECONDS = 25.0
_LEAST_START_SECONDS = 60.0


class _Connection:
    """Once made, it lasts as long as the process, so that later loaders start at once."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._clusters: dict[tuple[str, RankGroup | None], ClusterClient] = {}
        self.local_ray: LocalRay | None = None
        self._attaching: threading.Thread | None = None
        self._is_attached = self._is_forked = False
        # Ray must not be shut down under a thread that is calling it, so these are closed first.
        self.callers: weakref.WeakSet[Any] = weakref.WeakSet()

    def channel(self, loader: Registration) -> Channel:
        service = loader.service
        with self._lock:
            self._refuse_fork()
            if service == UNNAMED:
                self.attach(workers=loader.workers or default_local_workers(), timeout=loader.timeout)
            is_served, group = service != UNNAMED or self.is_local, None
            if not is_served and loader.caches_shards and loader.world_size > 1:
                # Ranks that read cached shards must have the same workers, or each would fetch them all.
                group = RankGroup(loader.job or loader.files, loader.world_size)
            key = (service, group)
            if key not in self._clusters or not self._clusters[key].is_connected:
                if service != UNNAMED:
                    self.attach_for(service)
                from loader.cluster.client import InProcessClient, ServiceClient
                from loader.cluster.heartbeat import ClusterClient

                name = service or (self.local_ray.unnamed if self.local_ray else UNNAMED)
                manager = ServiceClient(name) if is_served else InProcessClient(group)
                self._clusters[key] = ClusterClient(manager)
            if self.is_local:
                here = Surroundings.here()
                # A named service has the credentials and the cores that it was started with.
                loader.surroundings = pickle.dumps(here if service == UNNAMED else Surroundings(here.folder))
        return self._clusters[key].register(loader)

    @property
    def would_start_ray(self) -> bool:
        """Whether a loader would have to start or join local mode's Ray."""
        return not (uses_ray() or cluster_address() or self._is_forked or _uses_ray_client())

    def start_local(self, loader: Registration, is_wanted: Callable[[], bool]) -> None:
        """The slow part of `channel` in local mode, which is given up once it isn't wanted."""
        with self._lock:
            local = self.local_ray = self.local_ray or LocalRay(loader.workers or default_local_workers())
        importlib.import_module("loader.cluster.heartbeat")
        deadline = time.monotonic() + max(loader.timeout, _LEAST_START_SECONDS)
        while is_wanted() and time.monotonic() < deadline and not local.has_answered(0.05):
            continue

    @property
    def is_local(self) -> bool:
        return self.local_ray is not None and self.local_ray.is_attached()

    def attach_for(self, service: str, address: str | None = None) -> None:
        """Attach to the Ray where a service should be. Starts none."""
        with self._lock:
            folder = local_services.running().get(service) if not cluster_address(address) else None
            if not uses_ray() and not cluster_address(address) and folder is None:
                raise local_services.no_such_service(service)
            self.attach(address, folder=folder)
            if folder and self.is_local and self.local_ray and self.local_ray.folder != folder:
                raise ConfigError(
                    f"Service {service!r} runs on another local Ray than this process has joined. Use the "
                    "service before any loader that has no service=, and only one local Ray's services."
                )

    def attach(
        self, address: str | None = None, workers: int = 0, folder: Path | None = None, timeout: float = 0.0
    ) -> None:
        """`workers` and `folder` are for local mode; see `LocalRay`."""
        with self._lock:
            self._refuse_fork()
            if self._attaching and self._attaching.is_alive():
                raise WorkerError("An earlier attempt to reach Ray is still waiting. Restart this process.")
            address = "" if uses_ray() else cluster_address(address)
            if "://" in address or _uses_ray_client():
                raise ConfigError(
                    "Ray Client (ray://) and dashboard addresses can't carry batches. Join this host to the "
                    "cluster with `ray start --address=HEAD:6379`, and use that HEAD:6379 as the address."
                )
            if address:
                self._attach(address, _ATTACH_SECONDS, is_local=False)
            elif not uses_ray():
                self._attach_locally(workers, folder, timeout)
            self._is_attached = True
            # Registered after Ray's own hook, so that it runs first.
            atexit.unregister(self._at_exit)
            atexit.register(self._at_exit)

    def after_fork(self) -> None:
        self._is_forked = self._is_forked or uses_ray() or self.local_ray is not None
        if (self._is_attached or self._attaching) and uses_ray():
            ray_private.disown()
        self._lock = threading.RLock()
        self._clusters, self._attaching = {}, None
        self._leave_local()

    def _refuse_fork(self) -> None:
        if self._is_forked:
            raise StateError(
                "This process was forked from one that uses Ray, which does not survive a fork. Start it "
                "with multiprocessing's 'spawn' method, or use executor='threads'."
            )

    def _attach_locally(self, workers: int, folder: Path | None, timeout: float) -> None:
        if folder and self.local_ray and self.local_ray.folder != folder:
            self._leave_local()
        self.local_ray = self.local_ray or LocalRay(workers, folder)
        try:
            importlib.import_module("loader.cluster.heartbeat")  # and so Ray, while the supervisor starts it
            seconds = max(timeout, _LEAST_START_SECONDS)
            self._attach(self.local_ray.await_address(seconds), seconds, is_local=True)
        except WorkerError:
            self._leave_local()
            raise

    def _attach(self, address: str, seconds: float, is_local: bool) -> None:
        outcome: Future[None] = Future()
        attach = functools.partial(settle, outcome, ray_private.init_quietly, address, is_local)
        # Away from the main thread Ray leaves the SIGTERM handler alone, and Ctrl-C still works.
        self._attaching = threading.Thread(target=attach, name="shardloader-attach", daemon=True)
        self._attaching.start()
        self._attaching.join(seconds)
        problem = outcome.exception() if outcome.done() else f"no answer in {seconds:g} s"
        if problem is not None:
            remedy = (
                "If the token differs from a running service's, use the same. workers=0 runs without Ray."
                if is_local
                else "Check the address and the token, and that this host has joined the cluster. With no "
                "address and no RAY_ADDRESS, this machine is used."
            )
            raise WorkerError(f"Can't attach to Ray at {address}: {str(problem).rstrip('. ')}. {remedy}")

    def _at_exit(self) -> None:
        for caller in list(self.callers):
            caller.close()
        for cluster in self._clusters.values():
            cluster.close()
        # Ray ends a process that it loses, so detach before the supervisor can notice us leave.
        if self._attaching is not None and uses_ray():
            sys.modules["ray"].shutdown()
        self._leave_local()

    def _leave_local(self) -> None:
        if self.local_ray is not None:
            self.local_ray.leave()
            self.local_ray = None


def cluster_address(given: str | None = None) -> str:
    """Empty for local mode."""
    address = (given or os.environ.get("RAY_ADDRESS", "")).strip()
    return "" if address == "local" else address


def _uses_ray_client() -> bool:
    client = getattr(sys.modules.get("ray.util.client"), "ray", None)
    return bool(client and client.is_connected())


def uses_ray() -> bool:
    is_initialised = getattr(sys.modules.get("ray"), "is_initialized", None)
    return bool(is_initialised and is_initialised())


CONNECTION = _Connection()
os.register_at_fork(after_in_child=CONNECTION.after_fork)
