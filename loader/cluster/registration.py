"""What a loader tells the workers' manager about itself."""

import secrets
from dataclasses import dataclass, field

from loader.cluster.protocol import LoaderReport, RankSettings
from loader.metrics.bottleneck import BottleneckFinder
from loader.metrics.stats import Stats
from loader.naming import NameManager
from workers.io.remote_cache import RemoteCache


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
    is_listed: bool = True  # among the service's trainers
    stays_near: bool = False  # so it uses only its own node's workers, if there are any
    disk_cache: RemoteCache | None = None
    surroundings: bytes = field(default=b"", repr=False)  # pickled, and only for local mode
    key: str = field(default_factory=lambda: secrets.token_hex(8))

    def worker_name(self, number: int) -> str:
        # By its number rather than a count, so that it can be found in `loader status`.
        return self.names.get(f"worker{number}", "worker")

    def report(self) -> LoaderReport:
        size = None if self.rank is None else self.world_size
        figures = self.stats.counters() | self.bottleneck.findings()
        return LoaderReport(
            self.name,
            self.job,
            self.rank,
            size,
            self.files,
            self.stats.batches,
            self.settings,
            figures,
            self.key,
            self.stats.worker_seconds,
        )
