"""`loader serve`: starts a service, and tries its loaders before any trainer does."""

import os
import pickle
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from loader import ConfigError, Loader, import_check
from loader.cli.common import printable, some
from loader.cluster import admin, local_services
from loader.cluster.connect import CONNECTION
from loader.cluster.spec import ServiceSpec, WorkerSpec, default_local_workers
from loader.iterator import session_of

_POLL_SECONDS = 0.5
_LOCAL_WAIT_SECONDS = 120.0  # there is always room, however busy the machine


def serve_on_cluster(spec: ServiceSpec, address: str, wait: float) -> None:
    if import_check.in_working_folder():
        os.chdir("/")  # the config's paths are absolute by now
    CONNECTION.attach(address)
    is_new = spec.name not in admin.running()
    try:
        admin.start(spec)
        if wait:
            _get_ready(spec, wait)
        else:
            print(f"Service {spec.name!r} is running. Its workers start as there is room.")
    except BaseException:
        if is_new and spec.name in admin.running():
            admin.stop(spec.name)
            print(f"Service {spec.name!r} was not started.", file=sys.stderr)
        raise


def serve_here(spec: ServiceSpec) -> None:
    """Until a signal, or `loader stop`."""
    if local_services.find(spec.name):
        raise ConfigError(
            f"Service {spec.name!r} is already running on this machine. Choose another name, or run "
            f"`loader stop {spec.name}` first."
        )
    if spec.workers.cpus or spec.workers.labels:
        print("No cluster is given, so the workers' cpus and labels don't apply.", file=sys.stderr)
    spec = replace(spec, workers=WorkerSpec(spec.workers.count))
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    CONNECTION.attach()
    folder = local_folder()
    try:
        admin.start(spec, default_local_workers())
        local_services.mark(folder, spec.name)
        _get_ready(spec, _LOCAL_WAIT_SECONDS)
        print("Trainers on this machine find it by name. Ctrl-C stops it.", flush=True)
        with suppress(KeyboardInterrupt):
            while spec.name in admin.running():
                time.sleep(_POLL_SECONDS)
    finally:
        local_services.unmark(folder, spec.name)
        with suppress(ConfigError):  # it has been stopped already
            admin.stop(spec.name)


def local_folder() -> Path:
    assert CONNECTION.local_ray is not None
    return CONNECTION.local_ray.folder


def _get_ready(spec: ServiceSpec, wait: float) -> None:
    admin.await_workers(spec.name, wait)
    count = len(admin.status(spec.name)["workers"])
    for name, held in spec.loaders.items():
        print(f"{name}: ", end="", flush=True)
        options = pickle.loads(held) | {"rank": 0, "world_size": 1, "workers": count, "output": "numpy"}
        try:
            with Loader(**options, service=spec.name) as loader:
                session_of(loader).await_workers()
                names = printable(", ".join(loader.dataset.schema))
                print(f"{some(len(loader.dataset), 'record')}; {names}", end="")
        finally:
            print(flush=True)
    print(f"Service {spec.name!r} is running with {some(count, 'worker')}.", flush=True)
