"""A stream's steps. Its rows are numbered without end, and rank r of W takes those that equal r modulo W."""

from dataclasses import dataclass, field

import numpy as np

from loader.plans.planner import Chunk, Planner, Position, Step
from loader.streams.notes import Notes

ENDLESS = 2**62


@dataclass(frozen=True)
class StreamChunk(Chunk):
    """Its records are global rows. `notes` are filled in as those are made."""

    notes: Notes = field(default_factory=Notes)


def row_of(position: Position) -> int:
    return position.carry + position.consumed


@dataclass(frozen=True, eq=False)
class StreamPlanner(Planner):
    """With no `steps_per_epoch`, it has one epoch that never ends."""

    steps_per_epoch: int | None = None

    def chunk(self, position: Position, steps: int) -> Chunk:
        size = self.batch_size
        rows = self.first_row(row_of(position)) + self.world_size * np.arange(steps * size, dtype=np.int64)
        planned = [
            Step(
                i * size, (i + 1) * size, position.steps + i, 0, 0, self._stride, self._after(position, i + 1)
            )
            for i in range(steps)
        ]
        return StreamChunk(rows, np.zeros_like(rows), np.ones(len(rows), bool), planned)

    def first_row(self, start: int) -> int:
        """The rank's own from there on. It keeps its lanes, whatever the size of the steps before."""
        return start + (self.rank - start) % self.world_size

    def steps_done(self, position: Position) -> int:
        return position.steps

    def steps_left(self, position: Position) -> int:
        return max((self.steps_per_epoch or ENDLESS) - position.steps, 0)

    def total_steps(self, epochs: int) -> int:
        return epochs * (self.steps_per_epoch or ENDLESS)

    def next_epoch(self, position: Position) -> Position:
        return Position(position.epoch + 1, row_of(position)) if self.steps_per_epoch else position

    def start_of(self, epoch: int) -> Position:
        return Position(epoch, epoch * (self.steps_per_epoch or 0) * self._stride)

    def _after(self, position: Position, steps: int) -> Position:
        consumed, steps = position.consumed + steps * self._stride, position.steps + steps
        return Position(position.epoch, position.carry, consumed, steps == self.steps_per_epoch, steps=steps)
