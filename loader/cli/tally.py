"""Checks, from the record numbers that trainers received, that each arrived exactly once."""

import numpy as np

from loader.plans.planner import LastBatch
from workers.columns.column import Flags, Numbers


class DrawTally:
    """For mixes and batching by length, where a row's place doesn't tell its pass over the data.

    `drawn` is how often each record is in the epochs' orders.
    """

    def __init__(self, drawn: Numbers, trainers: int, last_batch: LastBatch) -> None:
        self._due = drawn.copy()
        self._must_be_whole = last_batch == "pad"
        self.steps = [0] * trainers
        self.rows = [0] * trainers

    @property
    def left_over(self) -> int:
        return int(self._due.sum())

    def add(self, rank: int, steps: int, epochs: Numbers, records: Numbers) -> None:
        self.steps[rank] += steps
        self.rows[rank] += len(records)
        np.subtract.at(self._due, records, 1)

    def problems(self) -> list[str]:
        found = _unequal(self.steps)
        if extra := np.count_nonzero(self._due < 0):
            found.append(f"{extra:,} records arrived too often")
        if self._must_be_whole and (short := np.count_nonzero(self._due > 0)):
            found.append(f"{short:,} records arrived too seldom")
        return found


def _unequal(steps: list[int]) -> list[str]:
    return [f"the trainers took unequal steps: {steps}"] if len(set(steps)) > 1 else []


class Tally:
    """Counts in passes over the data. A pass is an epoch, except that rolled-over rows end the one before."""

    def __init__(
        self, count: int, batch_size: int, trainers: int, epochs: int, last_batch: LastBatch
    ) -> None:
        self._count = count
        self._trainers = trainers
        self._rolls_over = last_batch == "roll_over"
        step = batch_size * trainers
        if self._rolls_over:
            total = epochs * count // step * step
            self._expected = [min(max(total - number * count, 0), count) for number in range(epochs)]
        else:
            self._expected = [count - (count % step if last_batch == "discard" else 0)] * epochs
        self.left_over = epochs * count - sum(self._expected)
        self.steps = [0] * trainers
        self.rows = [0] * trainers
        self._received = [0] * epochs
        self._distinct = [0] * epochs
        self._seen: dict[int, Flags] = {}  # for the passes under way

    def add(self, rank: int, steps: int, epochs: Numbers, records: Numbers) -> None:
        """A trainer's next unmasked rows, each with its batch's epoch."""
        passes = epochs
        if self._rolls_over:
            passes = ((self.rows[rank] + np.arange(len(records))) * self._trainers + rank) // self._count
        self.steps[rank] += steps
        self.rows[rank] += len(records)
        for number in np.unique(passes).tolist():
            self._add_to_pass(min(number, len(self._expected) - 1), records[passes == number])

    def problems(self) -> list[str]:
        found = _unequal(self.steps)
        for number, expected in enumerate(self._expected):
            received, distinct = self._received[number], self._distinct[number]
            if not expected == received == distinct:
                found.append(
                    f"epoch {number} had {received:,} rows of {distinct:,} records, not {expected:,}"
                )
        return found

    def _add_to_pass(self, number: int, records: Numbers) -> None:
        if number not in self._seen:
            self._seen[number] = np.zeros(self._count, bool)
        seen = self._seen[number]
        new = np.sort(records[~seen[records]])
        seen[new] = True
        self._distinct[number] += len(new) - int(np.count_nonzero(new[1:] == new[:-1]))
        self._received[number] += len(records)
        if self._received[number] == self._expected[number]:
            del self._seen[number]
