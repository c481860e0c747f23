"""`loader run`: feeds trainer processes that only count what they get."""

import functools
import time
from multiprocessing.connection import Connection
from typing import Annotated, NamedTuple

import numpy as np
import typer

from loader import Batch, ConfigError, Dataset, Loader
from loader.cli.common import FieldNames, Format, Inputs, Workers, config_among, given, progress_bar, some
from loader.cli.trainers import Trainers
from loader.dataset import tree_of
from loader.interop.arrays import as_numpy
from loader.iterator import tree_session_of
from loader.plans.planner import LastBatch
from workers.columns.column import Flags, Numbers

_DEFAULT_BATCH_SIZE = 256
_REPORT_SECONDS = 0.1


class _Report(NamedTuple):
    steps: int
    epochs: Numbers
    records: Numbers
    first_batch_at: float
    sent_at: float


class _Tally:
    """What the trainers have received. `left_over` is the records that were due and didn't come."""

    def __init__(self, trainers: int, last_batch: LastBatch) -> None:
        self.last_batch = last_batch
        self.steps = [0] * trainers
        self.rows = [0] * trainers
        self.left_over = 0

    def add(self, rank: int, steps: int, epochs: Numbers, records: Numbers) -> None:
        """A trainer's next unmasked rows, each with its batch's epoch."""
        self.steps[rank] += steps
        self.rows[rank] += len(records)

    def problems(self) -> list[str]:
        return [f"the trainers took unequal steps: {self.steps}"] if len(set(self.steps)) > 1 else []


class Tally(_Tally):
    """Counts in passes over the data. A pass is an epoch, except that rolled-over rows end the one before."""

    def __init__(
        self, count: int, batch_size: int, trainers: int, epochs: int, last_batch: LastBatch
    ) -> None:
        super().__init__(trainers, last_batch)
        self._count = count
        step = batch_size * trainers
        if last_batch == "roll_over":
            total = epochs * count // step * step
            self._expected = [min(max(total - number * count, 0), count) for number in range(epochs)]
        else:
            self._expected = [count - (count % step if last_batch == "discard" else 0)] * epochs
        self.left_over = epochs * count - sum(self._expected)
        self._received = [0] * epochs
        self._distinct = [0] * epochs
        self._seen: dict[int, Flags] = {}  # for the passes under way

    def add(self, rank: int, steps: int, epochs: Numbers, records: Numbers) -> None:
        passes = epochs
        if self.last_batch == "roll_over":
            passes = ((self.rows[rank] + np.arange(len(records))) * len(self.rows) + rank) // self._count
        super().add(rank, steps, epochs, records)
        for number in np.unique(passes).tolist():
            self._add_to_pass(min(number, len(self._expected) - 1), records[passes == number])

    def problems(self) -> list[str]:
        found = super().problems()
        for number, expected in enumerate(self._expected):
            received, distinct = self._received[number], self._distinct[number]
            if not expected == received == distinct:
                had = f"{received:,} rows of {distinct:,} records"
                found.append(f"epoch {number} had {had}, not {expected:,}")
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


class DrawTally(_Tally):
    """For mixes and batching by length, where a row's place doesn't tell its pass over the data.

    `drawn` is how often each record is in the epochs' orders.
    """

    def __init__(self, drawn: Numbers, trainers: int, last_batch: LastBatch) -> None:
        super().__init__(trainers, last_batch)
        self._due = drawn.copy()
        self.left_over = int(drawn.sum())

    def add(self, rank: int, steps: int, epochs: Numbers, records: Numbers) -> None:
        super().add(rank, steps, epochs, records)
        np.subtract.at(self._due, records, 1)
        self.left_over -= len(records)

    def problems(self) -> list[str]:
        found = super().problems()
        if extra := np.count_nonzero(self._due < 0):
            found.append(f"{extra:,} records arrived too often")
        if self.last_batch == "pad" and (short := np.count_nonzero(self._due > 0)):
            found.append(f"{short:,} records arrived too seldom")
        return found


def run(
    inputs: Inputs,
    trainers: Annotated[int, typer.Option(min=1, help="Trainer processes to feed.")] = 1,
    epochs: Annotated[int, typer.Option(min=1, help="Epochs to run.")] = 1,
    batch_size: Annotated[int | None, typer.Option(help="Rows per trainer and step.  [default: 256]")] = None,
    shuffle: Annotated[bool | None, typer.Option(help="Shuffle each epoch.  [default: no-shuffle]")] = None,
    seed: Annotated[int | None, typer.Option(help="The shuffle's seed.  [default: 0]")] = None,
    last_batch: Annotated[str | None, typer.Option(help="pad, discard or roll_over.  [default: pad]")] = None,
    steps_per_epoch: Annotated[int | None, typer.Option(help="For a config's stream.")] = None,
    workers: Workers = None,
    field: FieldNames = None,
    format: Format = None,
) -> None:
    """Feed trainer processes, report the speed, and check that every record arrived exactly once.

    Options override a config's values.
    """
    options = given(batch_size=batch_size, shuffle=shuffle, seed=seed, last_batch=last_batch, workers=workers)
    options |= given(steps_per_epoch=steps_per_epoch)
    if config := config_among(inputs, field, format):
        loader = Loader.from_config(config, **options)
    else:
        options.setdefault("batch_size", _DEFAULT_BATCH_SIZE)
        loader = Loader(Dataset(inputs, fields=field or None, format=format), **options)
    if tree_of(loader.dataset).is_stream and not tree_session_of(loader).settings.steps_per_epoch:
        raise ConfigError("The config has a stream, which never ends. Give --steps-per-epoch.")
    if not _feed_trainers(loader, trainers, epochs):
        raise typer.Exit(1)


def _feed_trainers(loader: Loader, trainers: int, epochs: int) -> bool:
    """Print the outcome, and return whether the check passed."""
    started = time.time()
    tally: _Tally | None = None
    first_at, last_at = float("inf"), started
    with (
        Trainers(functools.partial(_count_batches, trainers, epochs), loader.split(trainers)) as processes,
        progress_bar() as progress,
    ):
        bar = progress.add_task("starting", total=None)
        for rank, message in processes.messages():
            if not isinstance(message, _Report):  # each trainer's first
                steps, empty = message
                tally = tally or empty
                progress.update(bar, total=trainers * steps)
            elif tally:
                tally.add(rank, message.steps, message.epochs, message.records)
                first_at, last_at = min(first_at, message.first_batch_at), max(last_at, message.sent_at)
                progress.update(bar, advance=message.steps, description="batches")
    assert tally is not None

    rows, seconds = sum(tally.rows), max(last_at - first_at, 1e-6)
    print(f"{some(trainers, 'trainer')}, {some(epochs, 'epoch')}: {some(tally.steps[0], 'step')} each")
    if rows:
        print(
            f"{some(rows, 'record')} in {seconds:.2f} s, after {first_at - started:.1f} s of start-up: "
            f"{rows / seconds:,.0f} records/s"
        )
    problems = tally.problems()
    fate = "discarded" if tally.last_batch == "discard" else "rolled over to the next epoch"
    but = f", but for {tally.left_over:,} {fate}" if tally.left_over else ""
    often = "as often as the mix draws it" if tree_of(loader.dataset).is_mixed else "exactly once per epoch"
    found = "the trainers took equal steps" if type(tally) is _Tally else f"every record arrived {often}{but}"
    print("FAILED: " + "; ".join(problems) if problems else f"OK: {found}")
    return not problems


def _count_batches(trainers: int, epochs: int, loader: Loader, connection: Connection) -> None:
    steps = loader.total_steps(epochs)  # first, so that the workers do the indexing
    connection.send((steps, _new_tally(loader, trainers, epochs)))
    received: list[tuple[int, Numbers]] = []
    first_at = sent_at = 0.0
    for step, batch in enumerate((batch for _ in range(epochs) for batch in loader), start=1):
        now = time.time()
        first_at = first_at or now
        received.append((batch.epoch, _records_of(batch)))
        if step >= steps or now > sent_at + _REPORT_SECONDS:
            numbers, rows = zip(*received, strict=True)
            row_epochs = np.repeat(numbers, list(map(len, rows)))
            connection.send(_Report(len(rows), row_epochs, np.concatenate(rows), first_at, now))
            received, sent_at = [], now


def _new_tally(loader: Loader, trainers: int, epochs: int) -> _Tally:
    if tree_of(loader.dataset).is_stream:  # whose records nothing has counted
        return _Tally(trainers, "pad")
    state = loader.state_dict()
    if state["batching"] is None and not tree_of(loader.dataset).is_mixed:
        return Tally(len(loader.dataset), loader.batch_size, trainers, epochs, state["last_batch"])
    order, drawn = tree_session_of(loader).planner().order, np.zeros(len(loader.dataset), np.int64)
    for epoch in range(epochs if order.size else 0):
        np.add.at(drawn, order.draws(epoch, np.arange(order.size))[0], 1)
    return DrawTally(drawn, trainers, state["last_batch"])


def _records_of(batch: Batch) -> Numbers:
    """A record that is cut across packed rows counts in its first."""
    mask = np.asarray(batch.mask)
    records: Numbers = as_numpy(batch.index)[mask]
    if records.ndim > 1:
        records = records[(records >= 0) & (as_numpy(batch.segment_offsets)[mask] == 0)]
    return records
