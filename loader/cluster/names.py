"""A service's actors by name. Ray's table of names is the only lasting record of its workers."""

import re
from typing import Any

import ray

NAMESPACE = "shardloader"

_NAME = re.compile(r"service/([^/]*)(?:/worker-([0-9]+))?")


def actor_name(service: str, worker: int | None = None) -> str:
    """Of a worker or, with no number, of the service's own actor."""
    return f"service/{service}" + ("" if worker is None else f"/worker-{worker}")


def lasting(name: str) -> dict[str, Any]:
    """The options for an actor that outlives the process that starts it, and is started only once."""
    return {"name": name, "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True}


def find(name: str) -> Any | None:
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        return None


def services() -> dict[str, set[int | None]]:
    """Each service's workers by number, with None among them for its own actor."""
    found: dict[str, set[int | None]] = {}
    entries: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    for entry in entries:
        if entry["namespace"] == NAMESPACE and (match := _NAME.fullmatch(entry["name"])):
            found.setdefault(match[1], set()).add(int(match[2]) if match[2] else None)
    return found
