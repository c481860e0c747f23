"""The planner whose units are records, taken as the order has them."""

import itertools

import numpy as np

from loader.plans.planner import Chunk, Planner, Position, Step
from workers.columns.column import Numbers


class PlainPlanner(Planner):
    def chunk(self, position: Position, steps: int) -> Chunk:
        first = position.consumed - position.carry + self.rank
        places = first + self.world_size * np.arange(steps * self.batch_size, dtype=np.int64)
        records, epochs = self._draws(position.epoch, places)
        return Chunk(records, epochs, places < self.order.size, self._steps(position, steps, places))

    def _draws(self, epoch: int, places: Numbers) -> tuple[Numbers, Numbers]:
        """From the start of the order: carried records are below 0, and filler is past its end."""
        laps, records = np.divmod(places, self.order.size)
        epochs = epoch + np.minimum(laps, 0)
        bounds = [0, *(np.flatnonzero(epochs[1:] != epochs[:-1]) + 1).tolist(), len(records)]
        for start, stop in itertools.pairwise(bounds):
            records[start:stop], epochs[start:stop] = self.order.draws(
                int(epochs[start]), records[start:stop]
            )
        return records, epochs

    def _steps(self, position: Position, steps: int, places: Numbers) -> list[Step]:
        """`places` are this rank's."""
        rows, stride = self.batch_size, self._stride
        first, unread = self.steps_done(position), self._unread(position)
        starts = rows * np.arange(steps)
        real_rows, carried_rows = (np.count_nonzero(places < end) for end in (self.order.size, 0))
        pads, carried = (
            each.clip(0, rows).tolist() for each in (starts + rows - real_rows, carried_rows - starts)
        )
        return [
            Step(
                i * rows,
                (i + 1) * rows,
                first + i,
                pads[i],
                carried[i],
                min(stride, unread - i * stride),
                after,
            )
            for i, after in enumerate(self._afters(position, steps))
        ]
