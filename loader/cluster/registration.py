"""One loader's standing with those who run its workers."""

import secrets
from dataclasses import dataclass, field
from typing import Protocol

from loader.cluster.protocol import LoaderReport, RankSettings
from loader.interop.ranks import ProcessRank
from loader.metrics.bottleneck import BottleneckFinder
from loader.metrics.stats import Stats
from loader.naming import NameManager
from workers.runtime.metrics import Exporter


class Leases(Protocol):
    """What a loader has its workers keep."""

    def renew(self) -> None: ...

    def end(self) -> None: ...


@dataclass(eq=False)
class Registration:
    """The loader fills in its job, rank and settings as it learns them. The manager reports `conflict`."""

    name: str
    names: NameManager
    files: str
    workers: int
    timeout: float
    stats: Stats
    watch: BottleneckFinder
    job: str | None = None
    process_rank: ProcessRank | None = None
    rank_settings: RankSettings | None = None
    conflict: str = ""
    caches_shards: bool = False
    leases: Leases | None = None
    key: str = field(default_factory=lambda: secrets.token_hex(8))
    _exporter: Exporter | None = None

    def worker_name(self, number: int) -> str:
        # By its number rather than a count, so that it can be found in `loader status`.
        return self.names.get(f"worker{number}", "worker")

    def report(self) -> LoaderReport:
        rank, world_size = (
            (self.process_rank.rank, self.process_rank.world_size) if self.process_rank else (None, None)
        )
        stats = self.stats
        figures = stats.counters() | self.watch.findings()
        return LoaderReport(
            self.name, self.job, rank, world_size, self.files, stats.batches, self.rank_settings, figures
        )

    def export_metrics(self, counter_class: type) -> None:
        """From when its labels are known."""
        if self.process_rank:
            self._exporter = self._exporter or Exporter(
                counter_class,
                "trainer",
                loader=self.name,
                job=self.job or "",
                rank=str(self.process_rank.rank),
            )
            self._exporter.export(self.stats.counters())
