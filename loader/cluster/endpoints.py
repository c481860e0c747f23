"""Keeps an endpoint for outside trainers on the head, and on each node that has workers."""

import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from loader.cluster import names
from loader.cluster.addresses import address_of, is_loopback, is_wildcard
from loader.cluster.placement import live_nodes
from loader.cluster.protocol import Endpoint
from loader.cluster.spec import ListenSpec, ServiceSpec
from loader.cluster.stored import without_loaders
from workers.common.errors import LoaderError
from workers.common.version import __version__

_STATUS_SECONDS = 1.0
_LONGEST_TICK = 2.0  # a longer gap means that this process was suspended
_SILENT_SECONDS, _FROZEN_SECONDS = 10.0, 60.0
# Long enough for a worker to restart. After that the endpoint alone would keep its node from the autoscaler.
_UNNEEDED_SECONDS = 10.0


@dataclass
class _Watched:
    """`port` and `pid` are None until it listens."""

    actor: Any
    host: str
    port: int | None = None
    pid: int | None = None
    problem: str = ""
    asked: "Future[Any] | None" = None
    ask_at: float = 0.0
    silent: float = 0.0
    needed_at: float = field(default_factory=time.monotonic)


class Endpoints:
    """Made in the manager, whose node is the head."""

    def __init__(self, spec: ServiceSpec, listen: ListenSpec) -> None:
        self._spec, self._listen = without_loaders(spec), listen
        self._class: Any = ray.remote(num_cpus=0, max_restarts=-1)(listen.endpoint)
        self._head: str = ray.get_runtime_context().get_node_id()
        self._watched: dict[str, _Watched] = {}  # by node
        self._workers: Counter[str] = Counter()
        self._left_out: set[str] = set()
        self._ticked_at = time.monotonic()
        self._start(self._head)
        for key in names.services().get(spec.name, ()):
            if isinstance(key, str):
                self._inherit(key)

    def tick(self, workers: Counter[str]) -> None:
        """`workers` are those that run on each node."""
        now, self._workers = time.monotonic(), workers
        elapsed, self._ticked_at = min(now - self._ticked_at, _LONGEST_TICK), now
        for node in {self._head, *workers} - self._watched.keys() - self._left_out:
            self._start(node)
        for node, endpoint in list(self._watched.items()):
            if node in workers or node == self._head:
                endpoint.needed_at = now
            if now > endpoint.needed_at + _UNNEEDED_SECONDS:
                ray.kill(self._watched.pop(node).actor)
            else:
                self._poll(node, endpoint, now, elapsed)

    def listed(self) -> list[Endpoint]:
        """Those that listen, and have workers beside them."""
        return [
            Endpoint(None if node == self._head else address_of(each.host, each.port), self._workers[node])
            for node, each in sorted(self._watched.items())
            if each.port and self._workers[node]
        ]

    def status(self) -> list[dict[str, Any]]:
        """The head's comes first."""
        return [
            {
                "node": node,
                "address": each.port and address_of(each.host, each.port),
                "pid": each.pid,
                "workers": self._workers[node],
                "problem": each.problem or None,
            }
            for node, each in sorted(self._watched.items(), key=lambda pair: pair[0] != self._head)
        ]

    def _inherit(self, key: str) -> None:
        serial, _, node = key.partition("-")
        if serial == self._listen.serial and node not in self._watched:
            self._start(node)
        is_kept = serial == self._listen.serial and node in self._watched
        if not is_kept and (actor := names.find(names.actor_name(self._spec.name, key))):
            ray.kill(actor)

    def _start(self, node: str) -> None:
        ips = {each["NodeID"]: each["NodeManagerAddress"] for each in live_nodes()}
        host, port, ip = self._listen.host, self._listen.port, ips.get(node)
        if ip is None:
            return
        if node != self._head:
            if is_loopback(host) and ip != ips[self._head]:
                self._left_out.add(node)
                return
            host = host if is_loopback(host) or is_wildcard(host) else ip
            port *= list(ips.values()).count(ip) == 1  # nodes that share a host can't share a port
        lasting = names.lasting(names.actor_name(self._spec.name, f"{self._listen.serial}-{node}"))
        here = NodeAffinitySchedulingStrategy(node, soft=False)
        actor = self._class.options(**lasting, scheduling_strategy=here).remote(self._spec, host, port)
        self._watched[node] = _Watched(actor, ip if is_wildcard(host) else host)

    def _poll(self, node: str, endpoint: _Watched, now: float, elapsed: float) -> None:
        endpoint.silent += elapsed
        if endpoint.asked and endpoint.asked.done():
            answer, endpoint.asked = endpoint.asked.exception() or endpoint.asked.result(), None
            endpoint.silent, endpoint.problem = 0.0, str(answer) if isinstance(answer, LoaderError) else ""
            endpoint.port, endpoint.pid = answer if isinstance(answer, tuple) else (None, None)
            if isinstance(answer, ActorDiedError | ActorUnschedulableError):
                del self._watched[node]  # so that it is started again, if its node is still there
                return
        if endpoint.silent > _SILENT_SECONDS:
            endpoint.port = endpoint.pid = None
        if endpoint.silent > _FROZEN_SECONDS:
            endpoint.silent = 0.0
            ray.kill(endpoint.actor, no_restart=False)
        if endpoint.asked is None and now >= endpoint.ask_at:
            endpoint.asked = endpoint.actor.status.remote(__version__).future()
            endpoint.ask_at = now + _STATUS_SECONDS
