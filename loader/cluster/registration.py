"""One loader's standing with those who run its workers."""

import secrets
from dataclasses import dataclass, field
from typing import Protocol

from loader.cluster.protocol import LoaderReport, Terms
from loader.interop.ranks import Seat
from loader.metrics.bottleneck import Watch
from loader.metrics.stats import Stats
from loader.naming import NameManager
from workers.runtime.metrics import Exporter


class Leases(Protocol):
    """What a loader has its workers keep."""

    def renew(self) -> None: ...

    def end(self) -> None: ...


@dataclass(eq=False)
class Ticket:
    """The loader fills in `job`, `seat` and `terms` as it learns them, and its crew fills in `conflict`."""

    name: str
    names: NameManager
    files: str
    workers: int
    timeout: float
    stats: Stats
    watch: Watch
    job: str | None = None
    seat: Seat | None = None
    terms: Terms | None = None
    conflict: str = ""
    holds_shards: bool = False
    leases: Leases | None = None
    key: str = field(default_factory=lambda: secrets.token_hex(8))
    _exporter: Exporter | None = None

    def worker_name(self, number: int) -> str:
        # By its number rather than a count, so that it can be found in `loader status`.
        return self.names.get(f"worker{number}", "worker")

    def report(self) -> LoaderReport:
        rank, world_size = (self.seat.rank, self.seat.world_size) if self.seat else (None, None)
        stats = self.stats
        figures = stats.counters() | self.watch.findings()
        return LoaderReport(
            self.name, self.job, rank, world_size, self.files, stats.batches, self.terms, figures
        )

    def export_metrics(self, counter_class: type) -> None:
        """From when its labels are known."""
        if self.seat:
            self._exporter = self._exporter or Exporter(
                counter_class, "trainer", loader=self.name, job=self.job or "", rank=str(self.seat.rank)
            )
            self._exporter.export(self.stats.counters())
