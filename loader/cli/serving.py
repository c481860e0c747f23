"""`loader serve`: reads a service's config, starts it, and tries its loaders before any trainer does."""

import os
import pickle
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from loader import ConfigError, Loader, import_check
from loader.cli.common import some
from loader.cluster import admin, local_services
from loader.cluster.connect import CONNECTION
from loader.cluster.placement import check_labels
from loader.cluster.spec import ServiceSpec, WorkerSpec, default_local_workers, service_name
from loader.config.keys import arguments, construct
from loader.config.loaders import loader_options
from loader.config.yaml_text import Place, read_yaml
from loader.dataset import tree_of
from loader.iterator import session_of
from workers.common.terminal import printable

# These differ between trainers or runs, or the service itself decides them.
_NOT_SHARED = ("service", "executor", "rank", "job")
_POLL_SECONDS = 0.5
_LOCAL_WAIT_SECONDS = 120.0  # there is always room, however busy the machine


def read_service(path: str | os.PathLike[str]) -> ServiceSpec:
    top, content = read_yaml(path)
    if isinstance(content, dict) and "dataset" in content:
        raise top.error(
            "is one loader's config. For a service, give a `name`, and put this under `loaders: train:`."
        )
    options = arguments(top, content, _top_level)
    spec = construct(top, _top_level, options)
    workers = options.get("workers") or {}
    if not isinstance(workers, dict):
        workers = {"count": workers}
    workers = arguments(top / "workers", workers, WorkerSpec)
    spec.workers = construct(top / "workers", WorkerSpec, workers)
    construct(top / "workers", check_labels, {"labels": spec.workers.labels or {}})
    for name, section in (options.get("loaders") or {}).items():
        spec.loaders[name] = _pickled_loader(top / "loaders" / name, section)
    return spec


def _top_level(
    name: str, workers: dict[str, Any] | str | None = None, loaders: dict[str, Any] | None = None
) -> ServiceSpec:
    return ServiceSpec(service_name("name", name))


def _pickled_loader(place: Place, content: Any) -> bytes:
    for key in _NOT_SHARED:
        if isinstance(content, dict) and key in content:
            raise (place / key).error(f"a service doesn't hold {key!r}. Remove it.")
    options = loader_options(place, content, Loader)
    construct(place, Loader, options)
    return pickle.dumps(options)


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
    if spec.name in local_services.running():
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
    assert CONNECTION.local_ray is not None
    folder = CONNECTION.local_ray.folder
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


def _get_ready(spec: ServiceSpec, wait: float) -> None:
    admin.await_workers(spec.name, wait)
    count = len(admin.status(spec.name)["workers"])
    for name, pickled in spec.loaders.items():
        print(f"{name}: ", end="", flush=True)
        options = pickle.loads(pickled) | {"rank": 0, "world_size": 1, "workers": count, "output": "numpy"}
        try:
            with Loader(**options, service=spec.name) as loader:
                session_of(loader).await_workers()
                names = printable(", ".join(each.name for each in loader.describe()))
                size = (
                    "a stream" if tree_of(loader.dataset).is_stream else some(len(loader.dataset), "record")
                )
                print(f"{size}; {names}", end="")
        finally:
            print(flush=True)
    print(f"Service {spec.name!r} is running with {some(count, 'worker')}.", flush=True)
