"""What a loader tells the workers' manager about itself."""

import secrets
from dataclasses import dataclass, field

from loader.cluster.protocol import LoaderReport, RankSettings
from loader.metrics.bottleneck import BottleneckFinder
from loader.metrics.stats import Stats
from loader.naming import NameManager
from workers.io.remote_cache import RemoteCache
from workers.runtime.metrics import Exporter


@dataclass(eq=False)
class Registration:
    """The loader fills in its job, rank and settings as it learns them. The manager reports `conflict`."""

    name: str
    names: NameManager
    files: str
    service: str
    workers: int  # 0 for the default, until that is known
    timeout: float
    stats: Stats
    bottleneck: BottleneckFinder
    job: str | None = None
    rank: int | None = None
    world_size: int = 1
    settings: RankSettings | None = None
    conflict: str = ""
    caches_shards: bool = False  # that other ranks read too
    has_own_lanes: bool = False
    disk_cache: RemoteCache | None = None
    surroundings: bytes = field(default=b"", repr=False)  # pickled, and only for local mode
    key: str = field(default_factory=lambda: secrets.token_hex(8))
    _exporter: Exporter | None = None

    def worker_name(self, number: int) -> str:
        # By its number rather than a count, so that it can be found in `loader status`.
        return self.names.get(f"worker{number}", "worker")

    def report(self) -> LoaderReport:
        size = None if self.rank is None else self.world_size
        figures = self.stats.counters() | self.bottleneck.findings()
        batches = self.stats.batches
        return LoaderReport(self.name, self.job, self.rank, size, self.files, batches, self.settings, figures)

    def export_metrics(self, counter_class: type) -> None:
        """From when its labels are known."""
        if self.rank is not None:
            labels = {"loader": self.name, "job": self.job or "", "rank": str(self.rank)}
            self._exporter = self._exporter or Exporter(counter_class, "trainer", **labels)
            self._exporter.export(self.stats.counters())
