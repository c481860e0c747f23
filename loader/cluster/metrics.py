"""The metrics of trainers and of a service. Each worker exports its own."""

from collections import Counter
from collections.abc import Iterable

import ray.util.metrics
from cachetools import TTLCache

from loader.cluster.protocol import LoaderReport
from loader.metrics.stats import COUNTERS
from workers.runtime.metrics import Exporter

WORKER_STATES = ("running", "waiting", "failing")

# A loader's counters are totals, so one that was forgotten and came back would be counted twice.
_MOST_LOADERS, _KEPT_SECONDS = 100_000, 3600.0


class TrainerMetrics:
    def __init__(self) -> None:
        self._exporters: TTLCache[str, Exporter] = TTLCache(_MOST_LOADERS, _KEPT_SECONDS)

    def export(self, reports: Iterable[LoaderReport]) -> None:
        """Each from when its labels are known."""
        for report in (each for each in reports if each.rank is not None):
            labels = {"loader": report.name, "job": report.job or "", "rank": str(report.rank)}
            known = self._exporters.get(report.key)
            exporter = self._exporters[report.key] = known or Exporter(
                ray.util.metrics.Counter, "trainer", **labels
            )
            exporter.export({name: report.figures[name] for name in COUNTERS})


class ServiceMetrics:
    def __init__(self, service: str) -> None:
        self._service = service
        self._workers = ray.util.metrics.Gauge("shardloader_service_workers", "workers", ("service", "state"))

    def export(self, states: Iterable[str]) -> None:
        counts = Counter(states)
        for state in WORKER_STATES:
            self._workers.set(counts[state], {"service": self._service, "state": state})
