"""A loader's tie to whatever decodes for it: its pool, and its standing with the workers' manager."""

from contextlib import suppress
from typing import TYPE_CHECKING

from loader.cluster.connect import CONNECTION, uses_ray
from loader.cluster.protocol import Terms
from loader.cluster.registration import Ticket
from loader.cluster.spec import UNNAMED, Team
from loader.datasets.base import Source
from loader.executors.base import Pool
from loader.executors.inline import InlinePool
from loader.interop.ranks import Seat, find_job, find_seat, spans_job
from loader.metrics.bottleneck import Watch
from loader.metrics.stats import Stats
from loader.naming import NameManager
from loader.settings import Settings
from loader.state.checkpoint import Identity
from workers.common.errors import ConfigError

if TYPE_CHECKING:
    from loader.cluster.heartbeat import Crew


class Hookup:
    def __init__(self, source: Source, settings: Settings, stats: Stats, watch: Watch) -> None:
        self.pool: Pool | None = None
        self._source = source
        self._settings = settings
        self._ticket = Ticket(
            settings.name,
            NameManager.current,
            str(source),
            settings.workers or 0,
            settings.timeout,
            stats,
            watch,
            settings.job,
        )
        self._crew: Crew | None = None

    @property
    def is_at_hand(self) -> bool:
        """Whether the pool can be had without starting a Ray, which would forestall the user's own."""
        return self._settings.service is not None or uses_ray()

    def get_pool(self) -> Pool:
        if self.pool is None:
            self.pool = (
                InlinePool(self._settings.timeout) if self._settings.workers == 0 else self._ray_pool()
            )
        return self.pool

    def take_seat(self, seat: Seat) -> None:
        self._ticket.seat, self._ticket.job = seat, self._settings.job or find_job()

    def compare_ranks(self, identity: Identity, lengths: str | None) -> None:
        settings, ticket, seat = self._settings, self._ticket, self._ticket.seat
        may_compare = seat and seat.world_size > 1 and (settings.job or spans_job(seat))
        if self._crew and seat and ticket.job and may_compare and not ticket.terms:
            # Unshuffled, ranks with seeds of their own have always got the right batches.
            seed = settings.seed if settings.shuffle or settings.service else None
            self._crew.compare(
                ticket,
                Terms(
                    ticket.job,
                    identity.data,
                    settings.shuffle,
                    seed,
                    identity.shuffle_window if settings.shuffle else None,
                    settings.batch_size,
                    settings.last_batch,
                    seat.world_size,
                    identity.batching,
                    lengths,
                    identity.map_versions,
                ),
            )
        self.check_ranks()

    def check_ranks(self) -> None:
        if self._ticket.conflict:
            raise ConfigError(self._ticket.conflict)

    def close(self) -> None:
        crew, self._crew, self.pool = self._crew, None, None
        if crew:
            crew.dismiss(self._ticket)

    def _team(self) -> Team | None:
        """Ranks that read held shards must have the same workers, or each would fetch them all."""
        with suppress(ConfigError):  # which the loader's first use raises
            ranks = find_seat(self._settings.rank, self._settings.world_size).world_size
            if self._ticket.holds_shards and ranks > 1:
                return Team(self._settings.job or find_job() or self._ticket.files, ranks)
        return None

    def _ray_pool(self) -> Pool:
        settings = self._settings
        self._ticket.holds_shards = self._source.may_be_held()
        crew = CONNECTION.crew(settings.service or UNNAMED, settings.workers, settings.timeout, self._team())
        from loader.executors.remote import RayPool  # not before, since that imports Ray while Ray starts

        self._ticket.workers = settings.workers or crew.desk.default_size()
        crew.admit(self._ticket)
        self._crew = crew
        return RayPool(crew, self._ticket, settings.transport == "auto")
