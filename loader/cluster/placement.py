"""Where workers are started, and whom they belong to."""

import hashlib
import secrets
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from loader.cluster import names
from loader.cluster.spec import MOST_DEFAULT_WORKERS, UNNAMED, RankGroup, ServiceSpec
from loader.interop.ranks import ranks_on_this_host
from workers.common.errors import ConfigError
from workers.common.version import __version__
from workers.runtime.actor import OPTIONS, Actor

NODE_LABEL = "ray.io/node-id"


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def cpus_of(node: dict[str, Any]) -> int:
    return int(node["Resources"].get("CPU", 0))


def gpu_nodes() -> set[str]:
    return {node["NodeID"] for node in live_nodes() if {"GPU", "TPU"} & node["Resources"].keys()}


def check_labels(labels: dict[str, str]) -> None:
    try:
        ray.remote(label_selector=labels)(live_nodes)  # which checks its options, and starts nothing
    except ValueError as error:
        raise ConfigError(f"labels is not a selector of nodes that Ray accepts. {error}") from None


def selects(selector: dict[str, str], labels: dict[str, str]) -> bool:
    """Each of Ray's conditions is a value or in(a, b), and may have a ! before it."""
    for key, condition in selector.items():
        wanted = condition.removeprefix("!")
        values = wanted.partition("(")[2][:-1].split(",") if wanted.endswith(")") else [wanted]
        if (labels.get(key) in [value.strip() for value in values]) == condition.startswith("!"):
            return False
    return True


class ServicePlacement:
    """Workers that belong to no process. Ray restarts each wherever there is room."""

    def __init__(self, spec: ServiceSpec) -> None:
        self._service = spec.name
        self._class: Any = ray.remote(**OPTIONS)(Actor)
        self._workers, self._surroundings = spec.workers, spec.surroundings

    def inherited(self) -> list[int]:
        """The numbers of the workers that an earlier manager left. Only autoscaling leaves gaps."""
        numbers = sorted(n for n in names.services().get(self._service, ()) if isinstance(n, int))
        return numbers if self._workers.max else list(range(max(numbers, default=-1) + 1))

    def start(self, number: int) -> Any:
        lasting = names.lasting(names.actor_name(self._service, number))
        return self._class.options(**lasting, **self._options(number)).remote(number, self._surroundings)

    def _options(self, number: int) -> dict[str, Any]:
        cpus, labels = self._workers.cpus, self._workers.labels or {}
        if self._workers.max and cpus:  # Ray's default fills nodes in turn, which leaves others free to go
            avoided = sorted(gpu_nodes()) if self._workers.avoids_gpus else []
            return {
                "num_cpus": cpus,
                "label_selector": {NODE_LABEL: f"!in({','.join(avoided)})"} if avoided else labels,
            }
        # Ray puts an actor that reserves nothing on any node at all, so we spread those by the nodes' CPUs.
        nodes = [] if cpus else [node for node in live_nodes() if selects(labels, node["Labels"])]
        sizes = {node["NodeID"]: cpus_of(node) for node in nodes}
        cores = sorted(((core + 0.5) / size, node) for node, size in sizes.items() for core in range(size))
        if not cores:
            return {"num_cpus": cpus, "label_selector": labels, "scheduling_strategy": "SPREAD"}
        return {
            "label_selector": labels | {NODE_LABEL: cores[number % len(cores)][1]},
            "fallback_strategy": [{"label_selector": labels}],  # for when that node is lost
        }


class GroupPlacement(ServicePlacement):
    """Workers that a job's ranks find by name. When the rank that started one ends, another restarts it."""

    def __init__(self, group: RankGroup) -> None:
        super().__init__(ServiceSpec(UNNAMED))
        self._name = hashlib.blake2b(f"{__version__} {group.name!a}".encode(), digest_size=8).hexdigest()
        self._ranks = group.ranks

    def default_size(self) -> int:
        """From the whole cluster, so that all ranks come to the same."""
        cpus = sorted(map(cpus_of, live_nodes()))
        return max(min(sum(cpus[-self._ranks :]), MOST_DEFAULT_WORKERS), 1)

    def start(self, number: int) -> Any:
        named = names.lasting(f"team/{self._name}/worker-{number}") | {"lifetime": None}
        return self._class.options(**named, **self._options(number)).remote(number)


class TrainerPlacement:
    """Workers on the user's cluster, which end with this process.

    They fill the trainer's node, one for each of its share of the CPUs, and then the other nodes.
    """

    def __init__(self) -> None:
        self._class: Any = ray.remote(**OPTIONS)(Actor)
        self._node_id = ray.get_runtime_context().get_node_id()
        self._salt = secrets.token_hex(8)

    def default_size(self) -> int:
        node_ids = self._node_ids()
        return min(node_ids.count(node_ids[0]), MOST_DEFAULT_WORKERS)

    def start(self, number: int) -> Any:
        node_ids = self._node_ids()
        # Ray may ignore a soft preference. If the node is lost, the worker dies and is replaced.
        strategy = NodeAffinitySchedulingStrategy(node_ids[number % len(node_ids)], soft=False)
        return self._class.options(scheduling_strategy=strategy).remote(number)

    def _node_ids(self) -> list[str]:
        cpus = {node["NodeID"]: cpus_of(node) for node in live_nodes()}
        node_ids: list[str] = []
        # Each trainer has its own order for the other nodes, so that they don't all choose the same.
        for node in sorted(cpus, key=lambda node: (node != self._node_id, hash(self._salt + node))):
            if cpus[node]:
                node_ids += [node] * max(cpus[node] // ranks_on_this_host(), 1)
        return node_ids or [self._node_id]
