"""`loader serve`: starts a service from its config, and says what it holds."""

import os
import signal
import sys
from contextlib import suppress

from loader import Loader, import_check
from loader.cli.common import some
from loader.cluster import admin
from loader.cluster.connect import uses_ray
from loader.cluster.spec import ServiceSpec, WorkerSpec
from loader.dataset import tree_of
from loader.serving.service import Service, start
from workers.common.terminal import printable


def serve_on_cluster(spec: ServiceSpec, address: str, wait: float) -> None:
    if import_check.in_working_folder():
        os.chdir("/")  # the config's paths are absolute by now
    try:
        service = start(spec, address, wait, _show_loader)
    except BaseException:
        if uses_ray() and spec.name not in admin.running():
            print(f"Service {spec.name!r} was not started.", file=sys.stderr)
        raise
    _show_service(service, has_waited=bool(wait))


def serve_here(spec: ServiceSpec) -> None:
    """Until a signal, or `loader stop`."""
    if spec.workers.cpus not in (0, WorkerSpec(max=spec.workers.max).cpus) or spec.workers.labels:
        print("No cluster is given, so the workers' cpus and labels don't apply.", file=sys.stderr)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    with start(spec, "local", 0, _show_loader) as service:
        _show_service(service, has_waited=True)
        print("Trainers on this machine find it by name. Ctrl-C stops it.", flush=True)
        with suppress(KeyboardInterrupt):
            service.wait()


def _show_loader(name: str, loader: Loader) -> None:
    size = "a stream" if tree_of(loader.dataset).is_stream else some(len(loader.dataset), "record")
    print(printable(f"{name}: {size}; {', '.join(each.name for each in loader.describe())}"), flush=True)


def _show_service(service: Service, has_waited: bool) -> None:
    if has_waited:
        print(f"Service {service.name!r} is running with {some(len(service.status()['workers']), 'worker')}.")
    else:
        print(f"Service {service.name!r} is running. Its workers start as there is room.")
    if service.url:
        print(f"Trainers outside the cluster connect to {service.url}")
    sys.stdout.flush()
