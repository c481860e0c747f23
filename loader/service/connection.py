"""Finds this process its Ray: the one it is connected to, else RAY_ADDRESS, else a private local one."""

import atexit
import faulthandler
import logging
import os
import sys
import threading
from concurrent.futures import Future
from contextlib import ExitStack
from typing import TYPE_CHECKING

from loader import prefetch
from loader.service.election import Membership
from loader.service.sizing import default_local_workers
from workers.errors import ConfigError, StateError, WorkerError

if TYPE_CHECKING:
    from loader.service.crew import Crew

_ATTACH_SECONDS = 25.0


class _Connection:
    """Once made, it lasts as long as the process, so that later loaders start at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._crew: Crew | None = None
        self._membership: Membership | None = None
        self._attaching: threading.Thread | None = None
        self._is_forked = False

    def connect(self, workers: int | None, timeout: float) -> "Crew":
        if self._is_forked:
            raise StateError(
                "This process was forked from one that uses Ray, which does not survive a fork. Start it "
                "with multiprocessing's 'spawn' method, or use workers=0."
            )
        with self._lock:
            if self._crew is None or not self._crew.is_connected:
                self._crew = self._new_crew(workers, timeout)
                # Registered after Ray's own hook, so that it runs first.
                atexit.unregister(self._at_exit)
                atexit.register(self._at_exit)
            return self._crew

    def after_fork(self) -> None:
        self._is_forked = self._is_forked or _uses_ray()
        self._lock = threading.Lock()
        self._crew = self._attaching = None
        self._leave_local()

    def _new_crew(self, workers: int | None, timeout: float) -> "Crew":
        if self._attaching and self._attaching.is_alive():
            raise WorkerError("An earlier attempt to reach Ray is still waiting. Restart this process.")
        client = sys.modules.get("ray.util.client")
        is_connected = _uses_ray()
        address = "" if is_connected else os.environ.get("RAY_ADDRESS", "").strip()
        if "://" in address or (client is not None and client.ray.is_connected()):
            raise ConfigError(
                "Ray Client (ray://) and dashboard addresses can't carry batches. Join this host to the "
                "cluster with `ray start --address=HEAD:6379`, and use that HEAD:6379 as the address."
            )
        if not is_connected and address in ("", "local"):
            return self._local_crew(workers, timeout)
        if not is_connected:
            self._attach(address, is_local=False)
        from loader.service.crew import ClusterCrew, LocalCrew

        return LocalCrew() if self._membership and self._membership.is_attached() else ClusterCrew()

    def _local_crew(self, workers: int | None, timeout: float) -> "Crew":
        self._membership = self._membership or Membership(workers or default_local_workers())
        try:
            from loader.service.crew import LocalCrew  # imports Ray, while the supervisor starts it

            self._attach(self._membership.await_address(max(timeout, 60.0)), is_local=True)
        except WorkerError:
            self._leave_local()
            raise
        return LocalCrew()

    def _attach(self, address: str, is_local: bool) -> None:
        outcome: Future[None] = Future()

        def attach() -> None:
            try:
                _init_quietly(address, is_local)
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        # Away from the main thread Ray leaves the SIGTERM handler alone, and Ctrl-C still works.
        self._attaching = threading.Thread(target=attach, name="shardloader-attach", daemon=True)
        self._attaching.start()
        self._attaching.join(_ATTACH_SECONDS)
        problem = outcome.exception() if outcome.done() else f"no answer in {_ATTACH_SECONDS:g} s"
        if problem is not None:
            remedy = (
                "workers=0 runs without Ray."
                if is_local
                else "Check RAY_ADDRESS and the token, and that this host has joined the cluster; or unset "
                "RAY_ADDRESS to run on this machine."
            )
            raise WorkerError(f"Can't attach to Ray at {address}: {str(problem).rstrip('. ')}. {remedy}")

    def _at_exit(self) -> None:
        prefetch.close_all()
        # Ray ends a process that it loses, so detach before the supervisor can notice us leave.
        if self._attaching is not None and self._crew is not None and self._crew.is_connected:
            sys.modules["ray"].shutdown()
        self._leave_local()

    def _leave_local(self) -> None:
        if self._membership is not None:
            self._membership.leave()
            self._membership = None


def _uses_ray() -> bool:
    is_initialised = getattr(sys.modules.get("ray"), "is_initialized", None)
    return bool(is_initialised and is_initialised())


def _init_quietly(address: str, is_local: bool) -> None:
    """`ray.init`, leaving the process as it was found. Ray offers these switches only before its import."""
    from unittest import mock

    import ray
    from ray._private import ray_constants

    switches = {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
    if is_local:
        switches["ENABLE_RAY_CLUSTER"] = False  # or Ray swaps 127.0.0.1 for the outward address
    debugger = os.environ.get("PYTHONBREAKPOINT")
    with ExitStack() as undo:
        for name, value in switches.items():
            undo.enter_context(mock.patch.object(ray_constants, name, value))
        if not faulthandler.is_enabled():
            undo.callback(faulthandler.disable)
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    if debugger is None:
        os.environ.pop("PYTHONBREAKPOINT", None)
    else:
        os.environ["PYTHONBREAKPOINT"] = debugger


_CONNECTION = _Connection()
os.register_at_fork(after_in_child=_CONNECTION.after_fork)
connect = _CONNECTION.connect
