"""What the two kinds of source share: all that a stream's rows depend on, and what reads them."""

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from loader.executors.base import Executor
from loader.state.history import Exclusion, History
from loader.state.sources import passes_of, rows_before, seed_of
from loader.streams.lanes import LaneExclusion
from loader.streams.marks import Marks
from loader.streams.notes import Notes
from loader.streams.sources import Sources
from workers.columns.buffers import Allocate
from workers.columns.column import Numbers
from workers.ops.base import Op
from workers.orders.passes import Passes
from workers.orders.schedule import Schedule
from workers.protocol.messages import Request, Result

_SPARE_BYTES = 1 << 20


class StreamOrder(NamedTuple):
    """All that a stream's rows depend on. Sources go by their numbers."""

    stream: Sources
    history: History
    schedule: Schedule
    shuffle: bool
    seed: int

    def exclusions(self, source: int) -> list[Exclusion]:
        return [each for each in self.history.exclusions if each.source == self.stream.sources[source].name]

    def lane_exclusions(self, source: int, lane: int) -> list[LaneExclusion]:
        return [
            LaneExclusion(rows_before(self.schedule, source, each.first, lane), each.files)
            for each in self.exclusions(source)
        ]


class Tools(NamedTuple):
    """`lanes` are the rank's own. `note` is shown each of the workers' results."""

    executor: Executor
    blank: Request
    lanes: range
    marks: Marks
    note: Callable[[list[Result]], None]
    allocate: Allocate


class Wanted(NamedTuple):
    """A chunk's rows of one source and lane: their places there, and their numbers among the lane's."""

    lane: int
    places: Numbers
    rows: Numbers


class Job(ABC):
    """One source's part of a chunk. Those of all the sources are begun before any is waited for."""

    def begin(self) -> None:  # noqa: B027
        """Ask for what is needed first."""

    def go_on(self, stop: threading.Event) -> None:  # noqa: B027
        """Ask for what has to wait for that."""

    @abstractmethod
    def results(self, stop: threading.Event) -> Iterator[Result]:
        """Each has its `positions` in the chunk, in ascending order."""

    def cancel(self) -> None:  # noqa: B027
        """It won't be waited for."""


class SourceRows(ABC):
    """Makes one source's rows. It is quick when each chunk follows the last, until `close`."""

    def __init__(self, order: StreamOrder, number: int, tools: Tools) -> None:
        self.order, self.number, self.tools = order, number, tools
        self.source = order.stream.sources[number]
        self.sizes = order.history.sources[self.source.name].sizes
        self.blank = replace(tools.blank, seed=seed_of(order.seed, self.source.name))

    @property
    @abstractmethod
    def trees(self) -> list[Op]:
        """That the workers need."""

    @abstractmethod
    def submit(self, wanted: list[Wanted], rows: Numbers, notes: Notes) -> Job:
        """`rows` are the chunk's global ones."""

    def close(self) -> None:  # noqa: B027
        """Give up on what it has asked for ahead."""

    def passes(self, exclusions: list[Exclusion]) -> Passes:
        """For a counted source."""
        order, first_row = self.order, functools.partial(rows_before, self.order.schedule, self.number)
        window, lanes = self.sizes[0], order.schedule.lanes
        return passes_of(
            self.source.stored, order.shuffle, self.blank.seed, window, lanes, exclusions, first_row
        )

    def capacity(self, rows: int) -> int:
        return _SPARE_BYTES << int(2 * rows * self.source.schema.row_bytes // _SPARE_BYTES).bit_length()
