"""Which records make each step, for each rank. Integer arithmetic only.

An epoch's stream is any carried records, then its order. Step s takes stream positions s*G to
s*G + G - 1, and rank r every W-th of those from the r-th. With N=10, B=2, W=2 and a carry of 2:

    stream   8 9 0 1 | 2 3 4 5 | 6 7 8 9
    rank 0   8   0   | 2   4   | 6   8
    rank 1     9   1 |   3   5 |   7   9
"""

import itertools
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from loader.order import Order
from workers.columns import Flags, Numbers

LastBatch: TypeAlias = Literal["pad", "discard", "roll_over"]


class Position(NamedTuple):
    """A place in the sequence of epochs, the same for all ranks and any batch size.

    `consumed` counts stream positions, filler included. `ended` says that the epoch's last batch has
    been delivered, which the other three can't tell at another batch size.
    """

    epoch: int
    carry: int = 0
    consumed: int = 0
    ended: bool = False


class Step(NamedTuple):
    start: int  # its rows within the run
    stop: int
    number: int
    pad: int
    carried: int
    global_count: int
    after: Position


@dataclass(frozen=True)
class Run:
    """Consecutive steps of one epoch for one rank. `epochs` says whose order each row was drawn from."""

    records: Numbers
    epochs: Numbers
    mask: Flags
    steps: list[Step]


class Planner(Protocol):
    @property
    def most_rows(self) -> int:
        """In one step of one rank."""

    def steps_done(self, position: Position) -> int: ...

    def steps_left(self, position: Position) -> int: ...

    def total_steps(self, epochs: int) -> int: ...

    def next_epoch(self, position: Position) -> Position:
        """The start of the next epoch. Under roll_over, all that was not consumed is carried."""

    def start_of(self, epoch: int) -> Position:
        """Where an epoch starts if all before it ran to their ends."""

    def run(self, position: Position, steps: int) -> Run:
        """The next `steps` steps, which must be left in the epoch."""

    def last_step(self, position: Position) -> Run:
        """Of the epoch, which must have steps left."""

    def near(self, position: Position, after: Position, margin: int) -> Numbers:
        """`Order.spans` from `position` to `margin` places past `after`, on into the next epoch."""


def next_with_steps(planner: Planner, position: Position) -> Position:
    """Where the next batch comes from, going on through the epochs. There must be one."""
    while planner.steps_left(position) == 0:
        position = planner.next_epoch(position)
    return position


def following_epoch(position: Position, size: int, last_batch: LastBatch) -> Position:
    unread = position.carry + size - position.consumed
    return Position(position.epoch + 1, unread if last_batch == "roll_over" else 0)


@dataclass(frozen=True)
class PlainPlanner:
    """Every step has `batch_size` rows for every rank."""

    order: Order
    batch_size: int
    last_batch: LastBatch
    rank: int
    world_size: int

    @property
    def most_rows(self) -> int:
        return self.batch_size

    @property
    def _global_batch(self) -> int:
        return self.batch_size * self.world_size

    def steps_done(self, position: Position) -> int:
        return -(-position.consumed // self._global_batch)

    def steps_left(self, position: Position) -> int:
        return 0 if position.ended else self._steps_in(position.carry + self.order.size - position.consumed)

    def total_steps(self, epochs: int) -> int:
        if self.last_batch == "roll_over":
            return self._steps_in(epochs * self.order.size)
        return epochs * self._steps_in(self.order.size)

    def next_epoch(self, position: Position) -> Position:
        return following_epoch(position, self.order.size, self.last_batch)

    def start_of(self, epoch: int) -> Position:
        carry = epoch * self.order.size % self._global_batch
        return Position(epoch, carry if self.last_batch == "roll_over" else 0)

    def run(self, position: Position, steps: int) -> Run:
        epoch, carry, consumed, _ = position
        size, rows, stride = self.order.size, self.batch_size, self._global_batch
        # Counted from the start of the order: carried records are below 0, and filler from `size` up.
        places = consumed - carry + self.rank + self.world_size * np.arange(steps * rows, dtype=np.int64)
        mask = places < size
        epochs = epoch + np.minimum(places // size, 0)
        records = places % size
        bounds = [0, *(np.flatnonzero(epochs[1:] != epochs[:-1]) + 1).tolist(), len(records)]
        for start, stop in itertools.pairwise(bounds):
            records[start:stop] = self.order.records(int(epochs[start]), records[start:stop])

        real_rows, carried_rows = np.searchsorted(places, [size, 0]).tolist()
        first, left = self.steps_done(position), self.steps_left(position)
        return Run(
            records,
            epochs,
            mask,
            [
                Step(
                    start=i * rows,
                    stop=(i + 1) * rows,
                    number=first + i,
                    pad=min(max((i + 1) * rows - real_rows, 0), rows),
                    carried=min(max(carried_rows - i * rows, 0), rows),
                    global_count=min(stride, carry + size - consumed - i * stride),
                    after=Position(epoch, carry, consumed + (i + 1) * stride, i + 1 == left),
                )
                for i in range(steps)
            ],
        )

    def last_step(self, position: Position) -> Run:
        before_last = position.consumed + (self.steps_left(position) - 1) * self._global_batch
        return self.run(position._replace(consumed=before_last), 1)

    def near(self, position: Position, after: Position, margin: int) -> Numbers:
        size = self.order.size
        start, stop = (p.epoch * size + min(p.consumed - p.carry, size) for p in (position, after))
        stop = min(stop + margin, start + size)
        return np.concatenate(
            [
                self.order.spans(epoch, max(start - epoch * size, 0), min(stop - epoch * size, size))
                for epoch in range(start // size, -(-stop // size))
            ]
        )

    def _steps_in(self, positions: int) -> int:
        rounding = self._global_batch - 1 if self.last_batch == "pad" else 0
        return (positions + rounding) // self._global_batch
