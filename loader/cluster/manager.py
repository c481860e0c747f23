"""A service's membership and status. No batch passes through here, and trainers go on without it."""

import pickle
import secrets
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import ray

from loader.cluster.endpoints import Endpoints
from loader.cluster.metrics import ServiceMetrics, TrainerMetrics
from loader.cluster.monitor import Monitor, Watched
from loader.cluster.placement import ServicePlacement
from loader.cluster.protocol import REMOVED, Endpoint, Heartbeat, Reply, WorkerList
from loader.cluster.rank_check import RankCheck
from loader.cluster.scaling import Scaling
from loader.cluster.spec import JOB_PREFIX, ServiceSpec, is_named
from loader.cluster.stored import with_loaders
from workers.common.errors import ConfigError, LoaderError
from workers.common.version import __version__, require_version
from workers.io.stores.retry import DEFAULT_TIMEOUT
from workers.protocol.status import Usage

_TICK_SECONDS = 0.2
_UNUSED_SECONDS = 30.0
_UNREPORTED = ("rank_settings", "figures", "key", "worker_seconds")


class Manager:
    """For one thread at a time."""

    def __init__(self, spec: ServiceSpec, start_worker: Callable[[int], Any]) -> None:
        self.monitor = Monitor(start_worker)
        self._spec = spec
        self._rank_check = RankCheck()
        self._worker_list = WorkerList("", [], [], "")
        self._scaling = Scaling(spec.workers, self.monitor) if spec.workers.max else None
        self._endpoints = Endpoints(spec, spec.listen) if spec.listen else None
        self._metrics = ServiceMetrics(spec.name) if is_named(spec.name) else None
        self._outside_metrics = TrainerMetrics()

    def tick(self) -> None:
        self._rank_check.forget_absent(time.monotonic())
        timeouts = (trainer.latest.timeout for trainer in self._rank_check.trainers.values())
        self.monitor.tick(max(filter(None, timeouts), default=DEFAULT_TIMEOUT))
        if self._scaling:
            self._scaling.tick(self._rank_check.trainers)
        if self._endpoints:
            self._endpoints.tick(Counter(worker.node for worker in self.monitor.workers if worker.node))
        if self._metrics:
            self._metrics.export(worker.state for worker in self.monitor.workers)
        self._list_workers()

    def heartbeat(self, heartbeat: Heartbeat) -> Reply:
        if not is_named(self._spec.name) and heartbeat.workers > len(self.monitor.workers):
            self.scale(heartbeat.workers)
        if heartbeat.is_outside:
            self._outside_metrics.export(heartbeat.loaders)
        trainer = self._rank_check.hear(heartbeat, time.monotonic())
        worker_list = None if heartbeat.revision == self._worker_list.revision else self._worker_list
        return Reply(worker_list, trainer.conflicts, trainer.is_in_doubt, self._rank_check.interval)

    def scale(self, count: int) -> None:
        if self._scaling:
            raise ConfigError(
                f"Service {self._spec.name!r} sizes itself, from {self._spec.workers.min} to "
                f"{self._spec.workers.max} workers. To change those, stop it and start it with others."
            )
        self.monitor.scale(count)
        self._list_workers()

    def endpoints(self) -> list[Endpoint]:
        return self._worker_list.endpoints

    def spec(self) -> ServiceSpec:
        return self._spec

    def loader(self, name: str) -> bytes:
        return self._spec.loader(name)

    def status(self) -> dict[str, Any]:
        """Plain JSON. docs/service.md describes it."""
        return {
            "name": self._spec.name,
            "version": __version__,
            "cpus": self._spec.workers.cpus,
            "labels": self._spec.workers.labels or {},
            "loaders": list(self._spec.loaders),
            "workers": [_worker_status(worker) for worker in self.monitor.workers],
            "trainers": [
                {"host": where.host, "pid": where.pid, "outside": trainer.latest.is_outside}
                | {key: value for key, value in vars(report).items() if key not in _UNREPORTED}
                | report.figures
                for where, trainer in self._rank_check.trainers.items()
                for report in trainer.latest.loaders
            ],
            "replaced": [asdict(replacement) for replacement in self.monitor.replaced],
            "scaling": self._scaling.status() if self._scaling else None,
            "endpoints": self._endpoints.status() if self._endpoints else [],
        }

    def _list_workers(self) -> None:
        workers, replaced = self.monitor.workers, list(self.monitor.replaced)
        by_number = {worker.number: worker.node for worker in workers}
        nodes = [by_number.get(number, REMOVED) for number in range(max(by_number, default=-1) + 1)]
        problem = workers[0].problem if workers and all(worker.cannot_start for worker in workers) else ""
        endpoints = self._endpoints.listed() if self._endpoints else []
        latest = WorkerList(self._worker_list.revision, nodes, replaced, problem, endpoints)
        if latest != self._worker_list:
            self._worker_list = replace(latest, revision=secrets.token_hex(8))


def _worker_status(worker: Watched) -> dict[str, Any]:
    if worker.detector is None:
        unknown = dict.fromkeys(("host", "pid", "node", "calls", "queued", *asdict(Usage())))
        return {"worker": worker.number, "state": worker.state, "problem": worker.problem or None} | unknown
    status = worker.detector.status
    return {
        "worker": worker.number,
        "state": "running",
        "problem": None,
        "host": status.where.host,
        "pid": status.where.pid,
        "node": status.where.node_id,
        "calls": status.calls_finished,
        "queued": status.calls_waiting,
    } | asdict(status.usage)


class ServiceActor:
    """A manager as a Ray actor. Restarted, it finds its workers by their names."""

    def __init__(self, spec: ServiceSpec) -> None:
        placement = ServicePlacement(spec)
        self._manager = Manager(with_loaders(spec), placement.start)
        self._manager.monitor.add(placement.inherited())
        self._manager.tick()
        self._lock = threading.Lock()
        self._called_at = time.monotonic()
        # No supervisor ends a job's own service on a Ray that others share. A later call starts it again.
        self._itself = ray.get_runtime_context().current_actor if spec.name.startswith(JOB_PREFIX) else None
        threading.Thread(target=self._watch, name="shardloader-watch", daemon=True).start()

    def call(self, version: str, message: bytes) -> Any:
        """Run one of the manager's methods. Errors return as values."""
        try:
            require_version(version)
            method, arguments = pickle.loads(message)
            with self._lock:
                self._called_at = time.monotonic()
                return getattr(self._manager, method)(*arguments)
        except LoaderError as error:
            return error.with_traceback(None)

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            try:
                with self._lock:
                    if self._itself and time.monotonic() > self._called_at + _UNUSED_SECONDS:
                        self._manager.scale(0)
                        ray.kill(self._itself)
                    self._manager.tick()
            except Exception:  # Ray's head may be busy or restarting; the next tick tries again
                traceback.print_exc()
