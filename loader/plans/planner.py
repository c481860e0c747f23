"""The counting of steps that all planners share, and the plain planner. Integer arithmetic only.

An epoch's order is made into *units*: records, packed rows or whole batches. Its sequence is any carried
units, then its own. With G units in a step, step s takes positions s*G to s*G + G - 1, and rank r every W-th
of those from the r-th. With 10 units, G=4, W=2 and a carry of 2:

    sequence 8 9 0 1 | 2 3 4 5 | 6 7 8 9
    rank 0   8   0   | 2   4   | 6   8
    rank 1     9   1 |   3   5 |   7   9

With lanes, an epoch's units are first put in the order that workers/orders/lanes.py describes.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from workers.columns.column import Flags, Numbers
from workers.common.errors import ConfigError
from workers.orders.lanes import Lanes
from workers.orders.shuffle import Ordering
from workers.protocol.messages import NO_SPANS
from workers.schema.packed import Segments

LastBatch: TypeAlias = Literal["pad", "discard", "roll_over"]

_MOST_EMPTY_EPOCHS = 16
_STEPS_AT_ONCE = 256


class Sorting(NamedTuple):
    """Places that were sorted into buckets together, from `start`, which counts through all the epochs.

    Each of `cuts` is an offset from which they were sorted, and the size of a step at the time.
    """

    start: int
    size: int
    cuts: tuple[tuple[int, int], ...]


class Position(NamedTuple):
    """A place in the sequence of epochs, the same for all ranks and any batch size.

    `consumed` counts positions, filler included. `ended` says that the epoch's last batch has
    been delivered, which the others can't tell at another batch size. `sorting` is the one that is partly
    delivered, if any, and `carried_sorting` the one that was when the epoch began.

    A stream's `carry` is the rows before its epoch, and it counts the epoch's `steps` as well.
    """

    epoch: int
    carry: int = 0
    consumed: int = 0
    ended: bool = False
    sorting: Sorting | None = None
    carried_sorting: Sorting | None = None
    steps: int = 0

    def rewound(self) -> "Position":
        """The start of its epoch."""
        return self._replace(consumed=0, ended=False, sorting=self.carried_sorting, steps=0)


class Step(NamedTuple):
    start: int  # its records within the chunk
    stop: int
    number: int
    pad: int
    carried: int
    global_count: int
    after: Position
    global_tokens: int | None = None
    width: int | None = None  # to pad to, if all ranks share one

    def rows_collated(self, keeps_filler: bool) -> int:
        """A collate function gets no filler, but for one row of a step that has nothing else."""
        return self.stop - self.start - self.pad * (not keeps_filler) or 1


@dataclass(frozen=True)
class Chunk:
    """Consecutive steps of one epoch for one rank, as the records to read for them.

    `epochs` says whose order each was drawn from, and `lengths` how long the plan takes it to be.
    """

    records: Numbers
    epochs: Numbers
    mask: Flags
    steps: list[Step]
    lengths: Numbers | None = None
    segments: Segments | None = None


class Share(NamedTuple):
    """Of every `period` steps that follow some position, so many `steps` from the `first` on."""

    first: int = 0
    steps: int = 2**62
    period: int = 2**62

    def next_run(self, passed: int) -> tuple[int, int]:
        """Once so many steps have passed: how many to leave out, and how many to take after those."""
        offset = (passed - self.first) % self.period
        return (0, self.steps - offset) if offset < self.steps else (self.period - offset, self.steps)


class StepCounter(Protocol):
    """The part of a `Planner` that moving a position needs. It says nothing of records."""

    @property
    def world_size(self) -> int: ...
    def steps_done(self, position: Position) -> int: ...
    def steps_left(self, position: Position) -> int: ...
    def total_steps(self, epochs: int) -> int: ...
    def next_epoch(self, position: Position) -> Position: ...
    def start_of(self, epoch: int) -> Position: ...
    def advanced(self, position: Position, steps: int) -> Position: ...


@dataclass(frozen=True, eq=False)
class Planner(ABC):
    """Each rank takes `batch_size` units in a step."""

    has_sortings: ClassVar[bool] = False  # in its positions, which only planning the steps can tell

    order: Ordering
    batch_size: int
    last_batch: LastBatch
    rank: int
    world_size: int
    lanes: int = field(default=1, kw_only=True)

    @abstractmethod
    def chunk(self, position: Position, steps: int) -> Chunk:
        """The next `steps` steps, which must be left in the epoch."""

    def size(self, epoch: int) -> int:
        """The units that an epoch's order makes."""
        return self.order.size

    @property
    def has_distant_filler(self) -> bool:
        """Which comes from the start of the order, in the last step."""
        return self.lanes == 1

    @property
    def usual_reads(self) -> int:
        """The records in one step of one rank, roughly."""
        return self.batch_size

    @property
    def seconds(self) -> float:
        """Spent so far on counting the units."""
        return 0.0

    def steps_done(self, position: Position) -> int:
        return -(-position.consumed // self._stride)

    def steps_left(self, position: Position) -> int:
        return 0 if position.ended else self._steps_in(self._unread(position))

    def total_steps(self, epochs: int) -> int:
        if self.last_batch == "roll_over":
            return self._steps_in(self._units_in(epochs))
        if self._is_even:
            return epochs * self._steps_in(self.size(0))
        return sum(self._steps_in(self.size(epoch)) for epoch in range(epochs))

    def next_epoch(self, position: Position) -> Position:
        """The start of the next epoch. Under roll_over, all that was not consumed is carried."""
        if self.last_batch != "roll_over":
            return Position(position.epoch + 1)
        sorting = position.sorting
        return Position(position.epoch + 1, self._unread(position), sorting=sorting, carried_sorting=sorting)

    def start_of(self, epoch: int) -> Position:
        """Where an epoch starts if all before it ran to their ends."""
        return Position(epoch, self._units_in(epoch) % self._stride if self.last_batch == "roll_over" else 0)

    def next_with_steps(self, position: Position) -> Position | None:
        """Where the next batch comes from, going on through the epochs. None if there is none in sight."""
        empty = 0
        while self.steps_left(position) == 0:
            position = self.next_epoch(position)
            empty += not position.carry
            if empty > _MOST_EMPTY_EPOCHS:
                return None
        return position

    def advanced(self, position: Position, steps: int) -> Position:
        """After so many more steps, going on through the epochs."""
        while steps:
            if (start := self.next_with_steps(position)) is None:
                raise ConfigError(
                    "The loader has no steps. Add data, or use last_batch='pad' if there is some."
                )
            taken = min(steps, self.steps_left(start))
            position, steps = self._after(start, taken), steps - taken
        return position

    def holds(self, position: Position) -> bool:
        """Whether a saved position lies within the data."""
        epoch, carry = position.epoch, position.carry
        if carry and self.last_batch != "roll_over":
            return False
        while carry > 0 and epoch and not self._is_even:
            epoch, carry = epoch - 1, carry - self.size(epoch - 1)
        may_pass_end = position.ended and self.last_batch == "pad"
        return carry <= epoch * self.order.size and (may_pass_end or self._unread(position) >= 0)

    def last_step(self, position: Position) -> Chunk:
        """Of the epoch, which must have steps left. Only its filler is sure to be as it will be."""
        before_last = position.consumed + (self.steps_left(position) - 1) * self._stride
        return self.chunk(Position(position.epoch, position.carry, before_last), 1)

    def upcoming(self, position: Position, after: Position, margin: int) -> Numbers:
        """The order's spans from `position` to `margin` places past `after`, on into the next epoch.

        With lanes they are only those of this rank's lanes, and `margin` is each lane's.
        """
        if self.lanes > 1:
            return np.concatenate([NO_SPANS, *self._upcoming_in_lanes(position, after, margin)])
        size, start = self.order.size, self._places_around(position)[0]
        stop = min(max(self._places_around(after)[1], start) + margin, start + size)
        spans = [
            self.order.spans(epoch, max(start - epoch * size, 0), min(stop - epoch * size, size))
            for epoch in range(start // size, -(-stop // size))
        ]
        return np.concatenate(spans)

    def _upcoming_in_lanes(self, position: Position, after: Position, margin: int) -> Iterator[Numbers]:
        epoch, own = position.epoch, position.consumed - position.carry + self.rank
        start, stop = self._units_around(position)[0], self._units_around(after)[1]
        stop += self.lanes * -(-margin * self.size(epoch) // self.order.size)
        while start < 0:
            size = self.size(epoch := epoch - 1)
            start, stop, own = start + size, stop + size, own + size
        while stop > 0 and epoch <= position.epoch + 1:
            lanes = self._lanes(epoch)
            for span in lanes.ranges(max(start, 0), stop, lanes.read_by(own, self.world_size)):
                yield self.order.spans(epoch, *self._places_of(epoch, *span))
            # Only a carry makes the ranks go on in their turns from one epoch to the next.
            own = own - lanes.size if self.last_batch == "roll_over" else self.rank
            epoch, start, stop = epoch + 1, start - lanes.size, stop - lanes.size

    def _lanes(self, epoch: int) -> Lanes:
        return Lanes(self.lanes, self.size(epoch))

    def _units_around(self, position: Position) -> tuple[int, int]:
        """From the epoch's start: the first unit still to be read, and the end of those begun."""
        return position.consumed - position.carry, position.consumed - position.carry

    def _places_of(self, epoch: int, start: int, stop: int) -> tuple[int, int]:
        """The part of the order that some units in sequence are made of."""
        return start, stop

    def _places_around(self, position: Position) -> tuple[int, int]:
        """Counted through all the epochs: the first place still to be read, and the end of those begun."""
        size = self.order.size
        place = position.epoch * size + min(position.consumed - position.carry, size)
        return place, place

    @property
    def _stride(self) -> int:
        return self.batch_size * self.world_size

    @property
    def _is_even(self) -> bool:
        """Whether all epochs have one size."""
        return True

    def _unread(self, position: Position) -> int:
        return position.carry + self.size(position.epoch) - position.consumed

    def _units_in(self, epochs: int) -> int:
        return epochs * self.size(0) if self._is_even else sum(map(self.size, range(epochs)))

    def _steps_in(self, units: int) -> int:
        rounding = self._stride - 1 if self.last_batch == "pad" else 0
        return (units + rounding) // self._stride

    def _afters(self, position: Position, steps: int) -> list[Position]:
        epoch, carry, consumed, _, _, carried_sorting, _ = position
        stride, left = self._stride, self.steps_left(position)
        return [
            Position(epoch, carry, consumed + step * stride, step == left, None, carried_sorting)
            for step in range(1, steps + 1)
        ]

    def _after(self, position: Position, steps: int) -> Position:
        """Within the epoch."""
        if self.has_sortings:
            for done in range(0, steps, _STEPS_AT_ONCE):
                position = self.chunk(position, min(steps - done, _STEPS_AT_ONCE)).steps[-1].after
            return position
        return self._afters(position._replace(consumed=position.consumed + (steps - 1) * self._stride), 1)[0]


class PlainPlanner(Planner):
    """Its units are records, taken as the order has them."""

    def chunk(self, position: Position, steps: int) -> Chunk:
        first = position.consumed - position.carry + self.rank
        places = first + self.world_size * np.arange(steps * self.batch_size, dtype=np.int64)
        records, epochs = self._draws(position.epoch, places)
        return Chunk(records, epochs, places < self.order.size, self._steps(position, steps, places))

    def _draws(self, epoch: int, places: Numbers) -> tuple[Numbers, Numbers]:
        """From the start of the order: carried records are below 0, and filler is past its end."""
        laps, records = np.divmod(places, self.order.size)
        epochs = epoch + np.minimum(laps, 0)
        if self.lanes > 1:
            records = self._lanes(epoch).in_sequence(np.where(laps < 0, records, places))
        bounds = [0, *(np.flatnonzero(epochs[1:] != epochs[:-1]) + 1).tolist(), len(records)]
        for start, stop in itertools.pairwise(bounds):
            part = slice(start, stop)
            records[part], epochs[part] = self.order.draws(int(epochs[start]), records[part])
        return records, epochs

    def _steps(self, position: Position, steps: int, places: Numbers) -> list[Step]:
        """`places` are this rank's."""
        rows, stride = self.batch_size, self._stride
        first, unread = self.steps_done(position), self._unread(position)
        starts = rows * np.arange(steps)
        real_rows, carried_rows = (np.count_nonzero(places < end) for end in (self.order.size, 0))
        pads = (starts + rows - real_rows).clip(0, rows).tolist()
        carried = (carried_rows - starts).clip(0, rows).tolist()
        counts = [min(stride, unread - i * stride) for i in range(steps)]
        return [
            Step(i * rows, (i + 1) * rows, first + i, pads[i], carried[i], counts[i], after)
            for i, after in enumerate(self._afters(position, steps))
        ]
