"""Every use of Ray's private names and undocumented behaviour. Check each before allowing a newer Ray."""

import atexit
import ctypes
import faulthandler
import logging
import os
import pkgutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from workers.common.errors import WorkerError

RAY_VERSIONS = ">=2.61,<2.62"
HEAD_RESOURCE = "node:__internal_head__"
OWNER_DIED = "owner has died"  # in the error of an actor that ended with the process that started it
_NAMESPACE = "shardloader"

LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes Ray bind to loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill workers for memory that trainers use
    "RAY_worker_niceness": "0",
    "RAY_gcs_server_port_wait_time_s": "120",
    # Or replies pile up for a second, and each new one pays for page faults in fresh parts of the store.
    "RAY_free_objects_period_milliseconds": "0",
}


def init_quietly(address: str, is_local: bool) -> None:
    """`ray.init`, leaving the process as it was found. Ray offers these switches only before its import."""
    import ray

    switches = {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
    if is_local:
        switches["ENABLE_RAY_CLUSTER"] = False  # or Ray swaps 127.0.0.1 for the outward address
    debugger = os.environ.get("PYTHONBREAKPOINT")
    with _replaced("ray._private.ray_constants", switches), ExitStack() as undo:
        if not faulthandler.is_enabled():
            undo.callback(faulthandler.disable)
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    if debugger is None:
        os.environ.pop("PYTHONBREAKPOINT", None)
    else:
        os.environ["PYTHONBREAKPOINT"] = debugger


def disown() -> None:
    """In a forked child, whose exit would wait for Ray's threads, which it lacks, or end its parent's Ray."""
    if worker := sys.modules.get("ray._private.worker"):
        atexit.unregister(worker.shutdown)
        if sys.excepthook is worker.custom_excepthook:
            sys.excepthook = worker.normal_excepthook
        # Their destructors would stop those threads too, so they are never freed.
        for kept in (worker.global_worker, worker._global_node, sys.modules["ray._private.state"].state):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
        # Ray's C++ has exit handlers too. This one runs before them, once Python has finished, and is given
        # the exit status.
        c_library = ctypes.CDLL(None)
        if hasattr(c_library, "on_exit"):
            c_library.on_exit(c_library._exit, None)


def start_head(folder: Path, **options: Any) -> str:
    """Start a Ray that keeps its files in `folder` and sends nothing off the machine. Gives its address.

    Ray gives its raylet 30 s. Here it has as long as it is running.
    """
    import ray

    def await_node(*arguments: Any, **keywords: Any) -> Any:
        while _has_child("raylet"):
            with suppress(RuntimeError):  # it has not registered yet
                return originals["get_node"](*arguments, **keywords)
            time.sleep(0.05)
        raise ChildProcessError("Ray's raylet ended while it was starting.")

    # The API server asks cloud metadata addresses where it runs, and no option stops it. Finding a TPU would
    # ask them too. The monitors only slow the start.
    unwanted = ("start_api_server", "start_monitor", "start_log_monitor")
    with (
        _replaced("ray._private.node:Node", dict.fromkeys(unwanted, lambda *_, **__: None)),
        _replaced("ray._private.services", {"get_node": await_node}) as originals,
    ):
        try:
            ray.init(address="local", resources={"TPU": 0}, _temp_dir=str(folder), **options)
        except (RuntimeError, TypeError) as error:
            if "_temp_dir" in str(error):  # Ray refuses an unknown keyword before it starts anything
                raise _unsupported(error) from None
            raise
    return str(ray.get_runtime_context().gcs_address)


def store(key: str, value: bytes) -> None:
    """In the head's table of keys, which lasts as long as the cluster."""
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(key, value, namespace=_NAMESPACE)


def fetch(key: str) -> bytes:
    from ray.experimental import internal_kv

    return bytes(internal_kv._internal_kv_get(key, namespace=_NAMESPACE))


def forget(prefix: str) -> None:
    from ray.experimental import internal_kv

    internal_kv._internal_kv_del(prefix, del_by_prefix=True, namespace=_NAMESPACE)


def _has_child(name: str) -> bool:
    import psutil

    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name() == name and child.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


@contextmanager
def _replaced(path: str, values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Set attributes of one of Ray's modules or classes for a while. If any is missing, nothing is run."""
    try:
        target = pkgutil.resolve_name(path)
        originals = {name: getattr(target, name) for name in values}
    except (ImportError, AttributeError) as error:
        raise _unsupported(error) from None
    with ExitStack() as undo:
        for name, value in values.items():
            undo.callback(setattr, target, name, originals[name])
            setattr(target, name, value)
        yield originals


def _unsupported(cause: Exception) -> WorkerError:
    return WorkerError(
        f"Ray {sys.modules['ray'].__version__} lacks a private name that Shardloader uses ({cause}). "
        f'Install "ray{RAY_VERSIONS}", or use executor="threads", which needs no Ray.'
    )
