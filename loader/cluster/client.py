"""How a process reaches a manager and its workers."""

import pickle
import time
from typing import Any, Protocol

import ray
from ray.exceptions import RayError

from loader.cluster import names
from loader.cluster.manager import Manager, ServiceActor
from loader.cluster.placement import GroupPlacement, TrainerPlacement
from loader.cluster.protocol import NoServiceError, UnansweredError
from loader.cluster.ray_private import HEAD_RESOURCE
from loader.cluster.spec import (
    MOST_DEFAULT_WORKERS,
    UNNAMED,
    RankGroup,
    ServiceSpec,
    default_local_workers,
    is_named,
)
from loader.cluster.stored import without_loaders
from workers.common.errors import ConfigError, LoaderError, suggest
from workers.common.retry import polling
from workers.common.version import __version__

_FROZEN_SECONDS = 30.0


class ManagerClient(Protocol):
    service: str

    def default_size(self) -> int:
        """How many workers a loader uses if it doesn't say."""

    def ask(self, method: str, *arguments: Any, seconds: float) -> Any:
        """The result of one of the manager's methods. Raises UnansweredError if it might yet come back."""

    def worker(self, number: int) -> Any | None: ...


def ask_with_retries(manager: ManagerClient, method: str, *arguments: Any, seconds: float) -> Any:
    """As `ask`, waiting out a restart of the manager."""
    deadline = time.monotonic() + seconds

    def ask() -> Any:
        return manager.ask(method, *arguments, seconds=max(deadline - time.monotonic(), 1.0))

    return polling(ask, seconds, 0.1, UnansweredError)


def start_service(spec: ServiceSpec) -> Any:
    """The service's actor, started if there is none."""
    # The head node has Ray's table of actor names, so an actor there is never cut off from it.
    resources = {HEAD_RESOURCE: 0.001} if HEAD_RESOURCE in ray.cluster_resources() else {}
    service: Any = ray.remote(num_cpus=0, max_restarts=-1, resources=resources)(ServiceActor)
    return service.options(**names.lasting(names.actor_name(spec.name))).remote(without_loaders(spec))


def no_such_service(name: str) -> ConfigError:
    running = sorted(filter(is_named, names.services()))
    if name in running:
        return NoServiceError(
            f"Service {name!r} has workers, but its own actor was removed. `loader serve` starts it again."
        )
    address = ray.get_runtime_context().gcs_address
    advice = suggest(name, running) if running else "It has no services."
    return NoServiceError(
        f"There is no service {name!r} on the Ray at {address}. {advice} `loader serve` starts one."
    )


class ServiceClient:
    def __init__(self, service: str) -> None:
        self.service = service if is_named(service) else UNNAMED
        self._name = service
        self._actor: Any | None = None
        self._silence: float | None = None  # seconds waited since the manager last answered

    def default_size(self) -> int:
        return default_local_workers() if self.service == UNNAMED else MOST_DEFAULT_WORKERS

    def ask(self, method: str, *arguments: Any, seconds: float) -> Any:
        actor = self._actor = self._actor or self._find()
        message = pickle.dumps((method, arguments))
        try:
            # By keyword, which Ray allows even if it can't import the class, as that of another version.
            answer = actor.call.remote(version=__version__, message=message).future().result(seconds)
        except (RayError, TimeoutError) as error:
            self._actor = None
            if isinstance(error, TimeoutError):
                self._restart_if_frozen(actor, seconds)
            raise UnansweredError(
                f"The actor of service {self.service or '(local mode)'!r} does not answer. Check that the "
                f"head node has shardloader {__version__}, or stop the service and start it again. {error}"
            ) from None
        self._silence = 0.0
        if isinstance(answer, LoaderError):
            raise answer
        return answer

    def worker(self, number: int) -> Any | None:
        return names.find(names.actor_name(self._name, number))

    def _restart_if_frozen(self, actor: Any, waited: float) -> None:
        """Nothing else watches the manager. It must answer between restarts, so a slow start can finish."""
        if self._silence is not None:
            self._silence += waited
            if self._silence >= _FROZEN_SECONDS:
                self._silence = None
                ray.kill(actor, no_restart=False)

    def _find(self) -> Any:
        if actor := names.find(names.actor_name(self._name)):
            return actor
        if self.service != UNNAMED:
            raise no_such_service(self.service)
        return start_service(ServiceSpec(self._name))


class InProcessClient:
    """On the user's cluster with no service, a trainer process manages its own workers, or its group's."""

    service = UNNAMED

    def __init__(self, group: RankGroup | None) -> None:
        self._placement = GroupPlacement(group) if group else TrainerPlacement()
        self._manager = Manager(ServiceSpec(UNNAMED), self._placement.start)

    def default_size(self) -> int:
        return self._placement.default_size()

    def ask(self, method: str, *arguments: Any, seconds: float) -> Any:
        self._manager.tick()
        return getattr(self._manager, method)(*arguments)

    def worker(self, number: int) -> Any | None:
        workers = self._manager.monitor.workers
        return workers[number].actor if number < len(workers) else None
