"""The commands that run a service. Ray is imported only once one of them is run."""

import json
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from loader import ConfigError, WorkerError
from loader.cli.common import some
from loader.cluster import local_services
from loader.cluster.connect import CONNECTION, cluster_address
from loader.cluster.spec import service_name

_DEFAULT_WAIT = 15.0
_WATCH_SECONDS = 2.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"

Name = Annotated[str, typer.Argument(metavar="NAME", help="The service's name.")]
Address = Annotated[
    str | None,
    typer.Option(help="The cluster's HEAD:6379, or auto.  [default: RAY_ADDRESS, else this machine]"),
]
Wait = Annotated[
    float, typer.Option(min=0, help="Seconds to wait for the next worker to start; 0 doesn't wait.")
]


def serve(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A service's .yaml config.")],
    address: Address = None,
    wait: Wait = _DEFAULT_WAIT,
) -> None:
    """Start a named service. On a cluster it outlives this command; with none, it runs in the foreground."""
    from loader.cli.service_config import read_service
    from loader.cli.serving import serve_here, serve_on_cluster

    spec = read_service(config)
    if cluster := cluster_address(address):
        serve_on_cluster(spec, cluster, wait)
    else:
        serve_here(spec)


def status(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Needed if several are running.")
    ] = None,
    address: Address = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show it again every two seconds.")] = False,
) -> None:
    """Show a service's workers and trainers, where their time goes, and the workers that it has replaced."""
    name = _attach(name or _only_service(address), address)
    from loader.cli.status_tables import print_status
    from loader.cluster import admin

    with suppress(KeyboardInterrupt):
        while True:
            now = admin.status(name)
            if watch and not as_json:
                print(_CLEAR_SCREEN if sys.stdout.isatty() else "", time.strftime("%H:%M:%S"), sep="")
            if as_json:
                print(json.dumps(now, indent=None if watch else 2))
            else:
                print_status(now)
            sys.stdout.flush()
            if not watch:
                break
            time.sleep(_WATCH_SECONDS)


def scale(
    name: Name,
    workers: Annotated[int, typer.Argument(metavar="WORKERS", min=0, help="How many there should be.")],
    address: Address = None,
    wait: Wait = _DEFAULT_WAIT,
) -> None:
    """Change a service's number of workers. Training goes on meanwhile."""
    _attach(name, address)
    from loader.cluster import admin

    admin.scale(name, workers)
    try:
        if wait:
            admin.await_workers(name, wait)
    except WorkerError as error:
        raise WorkerError(f"{error}\nThey stay asked for, until you scale the service down.") from None
    print(f"Service {name!r} {'has' if wait else 'will have'} {some(workers, 'worker')}.")


def stop(name: Name, address: Address = None) -> None:
    """End a service and its workers."""
    _attach(name, address)
    from loader.cluster import admin

    if CONNECTION.local_ray:
        local_services.unmark(CONNECTION.local_ray.folder, name)
    admin.stop(name)
    print(f"Service {name!r} has stopped.")


def _attach(name: str, address: str | None) -> str:
    CONNECTION.attach_for(service_name("The name", name), address)
    return name


def _only_service(address: str | None) -> str:
    if cluster := cluster_address(address):
        CONNECTION.attach(cluster)
        from loader.cluster import admin

        names, where = admin.running(), "on that cluster"
    else:
        names, where = sorted(local_services.running()), "on this machine"
    if not names:
        raise ConfigError(
            f"No service is running {where}. `loader serve` starts one; --address looks elsewhere."
        )
    if len(names) > 1:
        raise ConfigError(f"Several services are running {where}. Name one: {', '.join(names)}.")
    return names[0]
