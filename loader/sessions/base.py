"""A session: all of a loader but its position. This is what every kind of session has."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from loader.cluster.protocol import RankSettings
from loader.cluster.registration import Registration
from loader.cluster.spec import UNNAMED
from loader.descriptions import DataDesc
from loader.interop.launchers import ProcessRank
from loader.interop.ranks import find_job, find_rank, spans_job, unused_rank
from loader.metrics.bottleneck import BottleneckFinder
from loader.metrics.sources import SourceTotals
from loader.metrics.stats import Stats
from loader.naming import NameManager
from loader.plans.planner import Position, StepCounter
from loader.prefetch.collate import Delivery
from loader.prefetch.skips import Skips
from loader.settings import Settings
from loader.state.cursor import Cursor, StreamCursor
from workers.common.errors import ConfigError, DataError, NoLengthError, StateError
from workers.common.terminal import warn


class Changes(NamedTuple):
    """As `load_state_dict` was given them."""

    are_allowed: bool = False
    exclude: Any = ()


class Session(ABC):
    """It knows its rank, and counts what it delivers. `files` says what its data is, for people."""

    is_stream = False

    def __init__(self, settings: Settings, files: str) -> None:
        self.settings = settings
        self.collates = settings.collate is not None
        self.files = files
        self._stats = Stats(settings.name)
        self._sources = SourceTotals()
        self._bottleneck = BottleneckFinder(self._stats, settings.executor, settings.service is not None)
        self._registration = self._new_registration(NameManager.current)
        self._skips = Skips(settings.max_skipped)
        self._process_rank: ProcessRank | None = None
        self._uncompared: RankSettings | None = None
        self._has_warned_of_rank = False
        self._is_closed = False

    @abstractmethod
    def planner(self) -> StepCounter:
        """Asking for it fixes the rank."""

    @abstractmethod
    def prepare(self) -> object:
        """Raise whatever is wrong with the settings or the schema, before a loop moves the cursor."""

    @abstractmethod
    def fetch(self, position: Position) -> Delivery:
        """Without counting it as delivered."""

    @abstractmethod
    def position_of(self, step: int, epoch: int | None, current: Position) -> Position:
        """With no `epoch`, the step counts from the start of the first."""

    @abstractmethod
    def require_steps(self, epoch: int) -> None:
        """Raises if no epoch from this one on would have a step."""

    @abstractmethod
    def save(self, position: Position) -> dict[str, Any]: ...

    @abstractmethod
    def load(self, states: Sequence[Any], changes: Changes) -> tuple[Position, Position]:
        """Their position, and where to go on from. It fixes no rank, and a refused state changes nothing."""

    @abstractmethod
    def describe(self) -> list[DataDesc]: ...

    @abstractmethod
    def shuffle_window(self) -> int: ...

    @abstractmethod
    def default_bucket_key(self) -> float | None: ...

    @property
    @abstractmethod
    def lanes(self) -> int: ...

    @abstractmethod
    def rank_settings(self, job: str, world_size: int) -> RankSettings: ...

    @abstractmethod
    def rows_of_epoch(self, position: Position) -> int:
        """Over all ranks. A share of bad records is taken of those."""

    @abstractmethod
    def _compare(self, settings: RankSettings, waits: bool) -> bool:
        """Have them checked against the other ranks'. False if it must be asked again later."""

    def new_cursor(self) -> Cursor:
        return StreamCursor() if self.is_stream else Cursor()

    def settings_at(self, position: Position) -> Settings:
        """A copy, for a loader that is to go on from there."""
        return replace(self.settings)

    def require_length(self) -> None:
        if self.is_stream and not self.settings.steps_per_epoch:
            raise NoLengthError("A stream never ends, so its loader has no length. Give it steps_per_epoch=.")

    def compare_ranks(self) -> None:
        """For a loop that has proved more than a peek, which one rank may take alone."""
        settings, found, job = self.settings, self._process_rank, self._registration.job
        may_compare = (
            found and found.world_size > 1 and (settings.job or settings.rank == "auto" or spans_job(found))
        )
        if found and job and may_compare and not self._registration.settings:
            self._uncompared = self.rank_settings(job, found.world_size)
        self.check_ranks()

    def check_ranks(self, waits: bool = False) -> None:
        """`waits` for Ray, if that is still starting."""
        if self._uncompared and self._compare(self._uncompared, waits):
            self._uncompared = None
        if self._registration.conflict:
            raise ConfigError(self._registration.conflict)

    def take(self, position: Position) -> Delivery:
        started = time.perf_counter()
        self.check_ranks()
        try:
            delivery = self.fetch(position)
            if delivery.skipped:
                share = self.rows_of_epoch(position) / self.planner().world_size
                self._stats.skipped_records += self._skips.admit(position.epoch, delivery.skipped, share)
        except DataError as error:
            if self._process_rank and self._process_rank.world_size > 1:
                error.rank = self._process_rank.rank
            raise
        stats, now = self._stats, time.perf_counter()
        stats.wait_seconds += now - started
        stats.batches += 1
        stats.records += delivery.records
        stats.padded_items += delivery.padded_items
        stats.padding_items += delivery.padding_items
        if delivery.tally:
            self._sources.add(delivery.tally)
        self._bottleneck.note_batch(now)
        return delivery

    def stats(self) -> dict[str, Any]:
        self._stats.skipped = list(self._skips.listed)
        found = asdict(self._stats) | self._bottleneck.findings()
        return found | {"sources": self._sources.report()} if self.is_stream else found

    def close(self) -> None:
        self._is_closed = True

    def _require_open(self) -> None:
        if self._is_closed:
            raise StateError(
                "This loader is closed. Make a new Loader; state_dict() carries the position over."
            )

    def _new_registration(self, names: NameManager) -> Registration:
        settings = self.settings
        return Registration(
            settings.name,
            names,
            self.files,
            settings.service or UNNAMED,
            settings.workers or 0,
            settings.timeout,
            self._stats,
            self._bottleneck,
        )

    def _job(self) -> str | None:
        return self.settings.job or find_job(asks_launcher=self.settings.rank == "auto")

    def _rank(self) -> ProcessRank:
        """Without fixing it."""
        return self._process_rank or find_rank(self.settings.rank, self.settings.world_size)

    def _check_rank(self) -> ProcessRank:
        found = find_rank(self.settings.rank, self.settings.world_size)
        if self._process_rank not in (None, found):
            raise ConfigError(
                f"This loader was first used as {self._process_rank}, but the process is now {found}. "
                "Initialise distributed training before the loader's first use, len() included, or give "
                "rank= and world_size=."
            )
        self._process_rank = found
        if not self._has_warned_of_rank and (unused := unused_rank(found)):
            self._has_warned_of_rank = True
            warn(
                f"This process is {unused}, but the loader is rank 0 of 1, so all {unused.world_size} "
                "processes get the same batches. Give it rank='auto' to divide the records among them, or "
                "world_size=1 if each is meant to read them all.",
                stacklevel=4,
            )
        return found
