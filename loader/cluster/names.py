"""A service's actors by name. Ray's table of names is the only lasting record of its workers."""

import re
from typing import Any, TypeAlias

import ray

NAMESPACE = "shardloader"

Member: TypeAlias = int | str | None  # a worker's number, an endpoint's key, or None for the manager

_NAME = re.compile(r"service/([^/]*)(?:/worker-([0-9]+)|/endpoint-(.+))?")


def actor_name(service: str, member: Member = None) -> str:
    kind = "endpoint" if isinstance(member, str) else "worker"
    return f"service/{service}" + ("" if member is None else f"/{kind}-{member}")


def lasting(name: str) -> dict[str, Any]:
    """The options for an actor that outlives the process that starts it, and is started only once."""
    return {"name": name, "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True}


def find(name: str) -> Any | None:
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        return None


def services() -> dict[str, set[Member]]:
    found: dict[str, set[Member]] = {}
    entries: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    for entry in entries:
        if entry["namespace"] == NAMESPACE and (match := _NAME.fullmatch(entry["name"])):
            found.setdefault(match[1], set()).add(int(match[2]) if match[2] else match[3])
    return found
