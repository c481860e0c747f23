"""Starting, inspecting, scaling and stopping a service, from a process attached to its Ray."""

import pickle
import time
from dataclasses import replace
from typing import Any

import ray

from loader.cluster import names
from loader.cluster.client import ServiceClient, ask_with_retries, no_such_service, start_service
from loader.cluster.connect import CONNECTION
from loader.cluster.placement import NODE_LABEL, cpus_of, live_nodes
from loader.cluster.protocol import failure_to_start
from loader.cluster.spec import MOST_DEFAULT_WORKERS, ServiceSpec, is_named
from loader.cluster.stored import forget_loaders
from workers.common.errors import ConfigError, WorkerError
from workers.protocol.surroundings import Surroundings

_ANSWER_SECONDS = 20.0
_POLL_SECONDS = 0.2
_NODES_SHOWN = 10


def running() -> list[str]:
    return sorted(name for name in names.services() if is_named(name))


def start(spec: ServiceSpec, default_count: int | None = None) -> None:
    """Start a service, or leave it be if it is running from the same config."""
    surroundings = pickle.dumps(Surroundings.here()) if CONNECTION.is_local else b""
    if not names.find(names.actor_name(spec.name)):
        start_service(replace(spec, surroundings=surroundings))
    if _ask(spec.name, "spec") != spec:
        raise ConfigError(
            f"Service {spec.name!r} is already running, with other settings or files. Choose another name, "
            f"or run `loader stop {spec.name}` first; `loader scale` changes the number of workers."
        )
    if not status(spec.name)["workers"]:
        cpus = sum(map(cpus_of, live_nodes())) // max(spec.workers.cpus or 0, 1)
        scale(spec.name, spec.workers.count or default_count or min(max(int(cpus), 1), MOST_DEFAULT_WORKERS))


def status(service: str) -> dict[str, Any]:
    found: dict[str, Any] = _ask(service, "status")
    return found


def scale(service: str, count: int) -> None:
    _ask(service, "scale", count)


def await_workers(service: str, seconds: float) -> None:
    """Raises if some are not running, and none has started for that long."""
    most, deadline = 0, time.monotonic() + seconds
    while True:
        now = status(service)
        absent = [worker for worker in now["workers"] if worker["state"] != "running"]
        if not absent:
            return
        if failing := [worker for worker in absent if worker["state"] == "failing"]:
            raise failure_to_start(failing[0]["problem"])
        if (count := len(now["workers"]) - len(absent)) > most:
            most, deadline = count, time.monotonic() + seconds
        if time.monotonic() > deadline:
            raise WorkerError(_shortfall(now, len(absent)))
        time.sleep(_POLL_SECONDS)


def await_endpoint(service: str, seconds: float) -> str:
    """The address that the head listens on."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for head in status(service)["endpoints"][:1]:
            if head["problem"]:
                raise ConfigError(head["problem"])
            if head["address"]:
                return str(head["address"])
        time.sleep(_POLL_SECONDS)
    raise WorkerError(
        f"Service {service!r} has not begun to listen in {seconds:g} s. See Ray's logs on the head."
    )


def stop(service: str) -> None:
    """By names alone, so that it works on another version's service, and on one whose actor is stuck."""
    if service not in names.services():
        raise no_such_service(service)
    deadline = time.monotonic() + _ANSWER_SECONDS
    while members := names.services().get(service):
        if time.monotonic() > deadline:
            raise WorkerError(f"Ray has not removed service {service!r}. Check the cluster, and try again.")
        for member in [None] if None in members else members:  # the manager first, or it restarts them
            if actor := names.find(names.actor_name(service, member)):
                ray.kill(actor)
        time.sleep(0.05)
    forget_loaders(service)


def _ask(service: str, method: str, *arguments: Any) -> Any:
    return ask_with_retries(ServiceClient(service), method, *arguments, seconds=_ANSWER_SECONDS)


def _shortfall(status: dict[str, Any], absent: int) -> str:
    free = ray.available_resources().get("CPU", 0)
    nodes = live_nodes()
    labelled = f", on a node labelled {status['labels']}" if status["labels"] else ""
    labelled = labelled or ", on a node with no GPUs unless `labels` selects it" * bool(status["scaling"])
    lines = [
        f"The cluster has no room for {absent} of the {len(status['workers'])} workers, or they are slow to "
        f"start. Each needs {status['cpus']:g} CPUs{labelled}, and {free:g} are free in all. Add nodes, or "
        "ask for less. If an autoscaler is adding them, give a longer --wait, or --wait 0."
    ]
    for node in nodes[:_NODES_SHOWN]:
        labels = {key: value for key, value in node["Labels"].items() if key != NODE_LABEL}
        lines.append(f"  node {node['NodeManagerAddress']}: {cpus_of(node)} CPUs, labels {labels}")
    if len(nodes) > _NODES_SHOWN:
        lines.append(f"  and {len(nodes) - _NODES_SHOWN} more nodes")
    return "\n".join(lines)
