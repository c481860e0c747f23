"""A loader's tie to whatever decodes for it: its executor, and its standing with the workers' manager."""

from contextlib import suppress
from typing import TYPE_CHECKING

from loader.cluster.connect import CONNECTION, uses_ray
from loader.cluster.protocol import RankSettings
from loader.cluster.registration import Registration
from loader.cluster.spec import UNNAMED, RankGroup
from loader.datasets.base import Source
from loader.executors.base import Executor
from loader.executors.inline import InlineExecutor
from loader.interop.ranks import ProcessRank, find_job, find_rank, spans_job
from loader.metrics.bottleneck import BottleneckFinder
from loader.metrics.stats import Stats
from loader.naming import NameManager
from loader.settings import Settings
from loader.state.checkpoint import Identity
from workers.common.errors import ConfigError

if TYPE_CHECKING:
    from loader.cluster.heartbeat import ClusterClient


class Hookup:
    def __init__(self, source: Source, settings: Settings, stats: Stats, watch: BottleneckFinder) -> None:
        self.executor: Executor | None = None
        self._source = source
        self._settings = settings
        self._registration = Registration(
            settings.name,
            NameManager.current,
            str(source),
            settings.workers or 0,
            settings.timeout,
            stats,
            watch,
            settings.job,
        )
        self._cluster: ClusterClient | None = None

    @property
    def is_at_hand(self) -> bool:
        """Whether the executor can be had without starting a Ray, which would forestall the user's own."""
        return self._settings.service is not None or uses_ray()

    def get_executor(self) -> Executor:
        if self.executor is None:
            self.executor = (
                InlineExecutor(self._settings.timeout)
                if self._settings.workers == 0
                else self._ray_executor()
            )
        return self.executor

    def set_rank(self, process_rank: ProcessRank) -> None:
        self._registration.process_rank, self._registration.job = (
            process_rank,
            self._settings.job or find_job(),
        )

    def compare_ranks(self, identity: Identity, lengths: str | None) -> None:
        settings, registration, process_rank = (
            self._settings,
            self._registration,
            self._registration.process_rank,
        )
        may_compare = (
            process_rank and process_rank.world_size > 1 and (settings.job or spans_job(process_rank))
        )
        if (
            self._cluster
            and process_rank
            and registration.job
            and may_compare
            and not registration.rank_settings
        ):
            # Unshuffled, ranks with seeds of their own have always got the right batches.
            seed = settings.seed if settings.shuffle or settings.service else None
            self._cluster.compare(
                registration,
                RankSettings(
                    registration.job,
                    identity.data,
                    settings.shuffle,
                    seed,
                    identity.shuffle_window if settings.shuffle else None,
                    settings.batch_size,
                    settings.last_batch,
                    process_rank.world_size,
                    identity.batching,
                    lengths,
                    identity.map_versions,
                ),
            )
        self.check_ranks()

    def check_ranks(self) -> None:
        if self._registration.conflict:
            raise ConfigError(self._registration.conflict)

    def close(self) -> None:
        cluster, self._cluster, self.executor = self._cluster, None, None
        if cluster:
            cluster.unregister(self._registration)

    def _rank_group(self) -> RankGroup | None:
        """Ranks that read cached shards must have the same workers, or each would fetch them all."""
        with suppress(ConfigError):  # which the loader's first use raises
            ranks = find_rank(self._settings.rank, self._settings.world_size).world_size
            if self._registration.caches_shards and ranks > 1:
                return RankGroup(self._settings.job or find_job() or self._registration.files, ranks)
        return None

    def _ray_executor(self) -> Executor:
        settings = self._settings
        self._registration.caches_shards = self._source.may_be_cached()
        cluster = CONNECTION.cluster(
            settings.service or UNNAMED, settings.workers, settings.timeout, self._rank_group()
        )
        from loader.executors.remote import RayExecutor  # not before, since that imports Ray while Ray starts

        self._registration.workers = settings.workers or cluster.manager.default_size()
        cluster.register(self._registration)
        self._cluster = cluster
        return RayExecutor(cluster, self._registration, settings.transport == "auto")
