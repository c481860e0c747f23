"""A set of worker actors, shared by all the loaders of a process."""

import os
import pickle
import secrets
import threading
from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from loader.ranks import ranks_on_this_host
from loader.service.sizing import MOST_DEFAULT_WORKERS, default_local_workers
from workers.actor import Actor
from workers.errors import WorkerError
from workers.version import __version__

NAMESPACE = "shardloader"

# Workers reserve no CPUs, so that they start even where the trainers hold them all. Only the pool
# retries a call, since only it knows that the lent segment must not be used again.
_OPTIONS: dict[str, Any] = {
    "num_cpus": 0,
    "max_restarts": -1,
    "max_task_retries": 0,
    "enable_task_events": False,
}


class Crew(ABC):
    def __init__(self) -> None:
        self._job = self._current_job()
        self.node_id: str = ray.get_runtime_context().get_node_id()
        self._actor_class: Any = ray.remote(**_OPTIONS)(Actor)
        self._actors: list[Any] = []
        self._lock = threading.Lock()

    @abstractmethod
    def default_size(self) -> int: ...

    @abstractmethod
    def _start(self, number: int) -> Any: ...

    def hire(self, count: int) -> list[Any]:
        """The first `count` workers, started if they don't exist."""
        with self._lock:
            self._actors += map(self._start, range(len(self._actors), count))
            return self._actors[:count]

    def replace(self, number: int, dead: Any) -> Any:
        with self._lock:
            if self._actors[number] is dead:
                self._actors[number] = self._start(number)
            return self._actors[number]

    def call(self, actor: Any, method: str, *arguments: Any) -> "Future[Any]":
        # Ray's own pickling takes several times as long, and would fail before versions are compared.
        message = pickle.dumps((method, arguments), protocol=5)
        future: Future[Any] = actor.call.remote(__version__, message).future()
        return future

    @property
    def is_connected(self) -> bool:
        return self._current_job() == self._job

    def check_connected(self) -> None:
        # Called while it is down, Ray would start a new instance with none of our settings.
        if not self.is_connected:
            raise WorkerError("Ray was shut down under this loader. Make a new Loader, or close it first.")

    @staticmethod
    def _current_job() -> tuple[int, str, str] | None:
        if not ray.is_initialized():
            return None
        context = ray.get_runtime_context()
        return os.getpid(), context.get_node_id(), context.get_job_id()


class LocalCrew(Crew):
    """The workers of local mode. They belong to no trainer, and end when the supervisor ends Ray."""

    def default_size(self) -> int:
        return default_local_workers()

    def _start(self, number: int) -> Any:
        options = {"name": f"worker-{number}", "namespace": NAMESPACE, "lifetime": "detached"}
        return self._actor_class.options(**options, get_if_exists=True).remote()


class ClusterCrew(Crew):
    """Workers on the user's cluster, which end with this process.

    They fill the trainer's node, one for each of its share of the CPUs, and then the other nodes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._salt = secrets.token_hex(8)

    def default_size(self) -> int:
        places = self._places()
        return min(places.count(places[0]), MOST_DEFAULT_WORKERS)

    def _start(self, number: int) -> Any:
        places = self._places()
        # Ray may ignore a soft preference. If the node is lost, the pool has this worker replaced.
        strategy = NodeAffinitySchedulingStrategy(places[number % len(places)], soft=False)
        return self._actor_class.options(scheduling_strategy=strategy).remote()

    def _places(self) -> list[str]:
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        cpus = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]}
        places: list[str] = []
        # Each trainer has its own order for the other nodes, so that they don't all choose the same.
        for node in sorted(cpus, key=lambda node: (node != self.node_id, hash(self._salt + node))):
            if cpus[node]:
                places += [node] * max(cpus[node] // ranks_on_this_host(), 1)
        return places or [self.node_id]
