"""Gives the autoscaler its figures, and carries out what it decides."""

import time
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import ray

from loader.cluster.autoscaler import Autoscaler, Sample, TrainerTotals, WorkerTotals
from loader.cluster.monitor import Monitor, Watched
from loader.cluster.placement import gpu_nodes
from loader.cluster.rank_check import Trainer
from loader.cluster.spec import WorkerSpec
from workers.protocol.status import Status, WorkerLocation

_SAMPLE_SECONDS = 1.0


class Scaling:
    """Made in the manager, whose node is the head."""

    def __init__(self, workers: WorkerSpec, monitor: Monitor) -> None:
        assert workers.min and workers.max
        self._workers, self._monitor = workers, monitor
        self._autoscaler = Autoscaler(workers.min, workers.max, workers.shrink_after)
        self._head = ray.get_runtime_context().get_node_id()
        self._nodes: set[str | None] = set()
        self._sample_at = 0.0

    def tick(self, trainers: Mapping[WorkerLocation, Trainer]) -> None:
        if (now := time.monotonic()) < self._sample_at:
            return
        self._sample_at, workers = now + _SAMPLE_SECONDS, self._monitor.workers
        statuses = [worker.detector.status for worker in workers if worker.detector]
        totals: dict[Hashable, WorkerTotals] = {each.where: _totals_of(each) for each in statuses}
        count = self._autoscaler.decide(Sample(now, len(workers), totals, _trainer_totals(trainers)))
        self._monitor.remove(self._in_order_of_leaving(workers)[: max(len(workers) - count, 0)])
        self._monitor.scale(count)
        if self._workers.avoids_gpus:
            self._leave_gpu_nodes()

    def status(self) -> dict[str, Any]:
        return {
            "min": self._workers.min,
            "max": self._workers.max,
            "decision": self._autoscaler.decision._asdict(),
            "changes": [each._asdict() for each in self._autoscaler.changes],
        }

    def _in_order_of_leaving(self, workers: list[Watched]) -> list[Watched]:
        """So as to empty whole nodes, which Ray's autoscaler can then remove. The head stays anyway."""
        sizes = Counter(worker.node for worker in workers)
        return sorted(
            workers, key=lambda w: (bool(w.node), w.node == self._head, sizes[w.node], w.node, -w.number)
        )

    def _leave_gpu_nodes(self) -> None:
        """A worker that is waiting for room may land on one that joined after it was asked for."""
        nodes = {worker.node for worker in self._monitor.workers}
        avoided = gpu_nodes() if nodes - self._nodes else set()
        self._nodes = nodes - avoided
        for worker in self._monitor.workers:
            if worker.node in avoided:
                self._monitor.move(worker, "was on a node with GPUs")


def _totals_of(status: Status) -> WorkerTotals:
    reading = status.usage.read_seconds
    working = status.usage.busy_seconds - reading
    return WorkerTotals(
        status.time,
        status.calls_finished,
        working,
        reading,
        status.cpu_seconds,
        status.rows,
        status.activity is not None,
    )


def _trainer_totals(trainers: Mapping[WorkerLocation, Trainer]) -> dict[Hashable, TrainerTotals]:
    return {
        report.key: TrainerTotals(
            trainer.heard_at,
            report.figures["wait_seconds"],
            report.worker_seconds,
            report.figures["records"],
            trainer.latest.workers,
        )
        for trainer in trainers.values()
        for report in trainer.latest.loaders
    }
