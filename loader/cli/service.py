"""The commands that run a service. Ray is imported only once one of them is run."""

import json
import sys
import time
from contextlib import suppress
from typing import Annotated, Any

import typer

from loader import ConfigError, WorkerError
from loader.cli.common import print_table, some
from loader.cli.output import unescaped
from loader.cluster import local_services
from loader.cluster.connect import CONNECTION, cluster_address
from loader.cluster.protocol import Replacement
from loader.cluster.spec import service_name
from workers.common.terminal import printable
from workers.protocol.status import PHASES

_DEFAULT_WAIT = 15.0
_WATCH_SECONDS = 2.0
_REPLACEMENTS_SHOWN = 10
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
    from loader.cli.serving import serve_here, serve_on_cluster
    from loader.serving.config import read_service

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
    name = name or _only_service(address)
    _attach(name, address)
    from loader.cluster import admin

    with suppress(KeyboardInterrupt):
        while True:
            now = admin.status(name)
            if as_json:
                print(json.dumps(now, indent=None if watch else 2))
            else:
                if watch:
                    unescaped(sys.stdout).write(_CLEAR_SCREEN if sys.stdout.isatty() else "")
                    print(time.strftime("%H:%M:%S"))
                _print_status(now)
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


def _attach(name: str, address: str | None) -> None:
    CONNECTION.attach_for(service_name("The name", name), address)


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


def _print_status(status: dict[str, Any]) -> None:
    workers, trainers = status["workers"], status["trainers"]
    running = sum(worker["state"] == "running" for worker in workers)
    print(f"Service {status['name']!r}: {running} of {some(len(workers), 'worker')} running")
    print(f"Loaders held: {', '.join(status['loaders']) or 'none'}")
    if scaling := status["scaling"]:
        print(
            f"Sizes itself from {scaling['min']} to {scaling['max']} workers. {scaling['decision']['reason']}"
        )
        for change in scaling["changes"][-1:]:
            sizes = f"from {change['previous']} to {change['workers']}"
            print(f"Last change: {sizes}, at {_clock(change['time'])}. {change['reason']}")
    print_table(workers, ("worker", "state", "host", "pid", "calls", "queued"))
    times = [_time_of(each) for each in workers if each["calls"]]
    print_table(times, ("worker", *PHASES, "cache_hits", "shard_hits"))
    if failing := next((each for each in workers if each["state"] == "failing"), None):
        print(f"\nworker{failing['worker']}: {failing['problem']}")
    endpoints = [each | {"endpoint": each["address"] or "starting"} for each in status["endpoints"]]
    print_table(endpoints, ("endpoint", "pid", "workers"))
    for problem in filter(None, (each["problem"] for each in endpoints)):
        print(f"\n{problem}")
    print_table(trainers, ("name", "job", "rank", "world_size", "host", "pid", "batches", "files"))
    paces = list(map(_pace_of, trainers))
    print_table(paces, ("name", "rank", "waiting", "bottleneck", "retries", "skipped", "padding"))
    if (starved := max(trainers, key=lambda each: each["wait_share"], default=None)) and starved["verdict"]:
        print("\n" + printable(f"{starved['name']}, rank {starved['rank']}: {starved['verdict']}"))
    if not trainers:
        print("\nNo trainers.")
    for replacement in (Replacement(**entry) for entry in status["replaced"][-_REPLACEMENTS_SHOWN:]):
        print(f"\n{_clock(replacement.time)} {replacement.describe()}")


def _clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _time_of(worker: dict[str, Any]) -> dict[str, Any]:
    row = worker | {phase: f"{worker[f'{phase}_seconds']:.1f} s" for phase in PHASES}
    for kind in ("cache", "shard"):
        hits, misses = worker[f"{kind}_hits"], worker[f"{kind}_misses"]
        row[f"{kind}_hits"] = f"{hits / (hits + misses):.0%}" if hits + misses else None
    return row


def _pace_of(trainer: dict[str, Any]) -> dict[str, Any]:
    shares = {"waiting": f"{trainer['wait_share']:.0%}", "padding": f"{trainer['padding_share']:.0%}"}
    return trainer | shares | {"skipped": trainer["skipped_records"]}
