"""`loader run`: feeds trainer processes that only count what they get."""

import functools
import time
from multiprocessing.connection import Connection
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from loader import Batch, Dataset, Loader
from loader.cli.common import FieldNames, Format, Inputs, Workers, config_among, progress_bar, some
from loader.cli.tally import DrawTally, Tally
from loader.cli.trainers import Trainers
from loader.dataset import tree_of
from loader.interop.arrays import as_numpy
from loader.iterator import session_of
from workers.columns.column import Numbers

_DEFAULT_BATCH_SIZE = 256
_REPORT_SECONDS = 0.1


class _Sizes(NamedTuple):
    records: int
    steps: int
    drawn: Numbers | None  # as `DrawTally` takes it


class _Report(NamedTuple):
    steps: int
    epochs: Numbers
    records: Numbers
    first_batch_at: float
    sent_at: float


def run(
    inputs: Inputs,
    trainers: Annotated[int, typer.Option(min=1, help="Trainer processes to feed.")] = 1,
    epochs: Annotated[int, typer.Option(min=1, help="Epochs to run.")] = 1,
    batch_size: Annotated[int | None, typer.Option(help="Rows per trainer and step.  [default: 256]")] = None,
    shuffle: Annotated[bool | None, typer.Option(help="Shuffle each epoch.  [default: no-shuffle]")] = None,
    seed: Annotated[int | None, typer.Option(help="The shuffle's seed.  [default: 0]")] = None,
    last_batch: Annotated[str | None, typer.Option(help="pad, discard or roll_over.  [default: pad]")] = None,
    workers: Workers = None,
    field: FieldNames = None,
    format: Format = None,
) -> None:
    """Feed trainer processes, report the speed, and check that every record arrived exactly once.

    Options override a config's values.
    """
    flags = {"batch_size": batch_size, "shuffle": shuffle, "seed": seed, "last_batch": last_batch}
    options: dict[str, Any] = {k: v for k, v in (flags | {"workers": workers}).items() if v is not None}
    if config := config_among(inputs, field, format):
        loader = Loader.from_config(config, **options)
    else:
        options.setdefault("batch_size", _DEFAULT_BATCH_SIZE)
        loader = Loader(Dataset(inputs, fields=field or None, format=format), **options)
    if not _feed_trainers(loader, trainers, epochs):
        raise typer.Exit(1)


def _feed_trainers(loader: Loader, trainers: int, epochs: int) -> bool:
    """Print the outcome, and return whether the check passed."""
    started, last_batch = time.time(), session_of(loader).settings.last_batch
    tally: Tally | DrawTally | None = None
    first_at, last_at = float("inf"), started
    with (
        Trainers(functools.partial(_count_batches, epochs), loader.split(trainers)) as processes,
        progress_bar() as progress,
    ):
        bar = progress.add_task("starting", total=None)
        for rank, message in processes.messages():
            if isinstance(message, _Sizes):
                tally = tally or (
                    Tally(message.records, loader.batch_size, trainers, epochs, last_batch)
                    if message.drawn is None
                    else DrawTally(message.drawn, trainers, last_batch)
                )
                progress.update(bar, total=trainers * message.steps)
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
    fate = "discarded" if last_batch == "discard" else "rolled over to the next epoch"
    but = f", but for {tally.left_over:,} {fate}" if tally.left_over else ""
    often = "as often as the mix draws it" if tree_of(loader.dataset).is_mixed else "exactly once per epoch"
    print("FAILED: " + "; ".join(problems) if problems else f"OK: every record arrived {often}{but}")
    return not problems


def _count_batches(epochs: int, loader: Loader, connection: Connection) -> None:
    steps = loader.total_steps(epochs)  # first, so that the workers do the indexing
    connection.send(_Sizes(len(loader.dataset), steps, _drawn(loader, epochs)))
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


def _drawn(loader: Loader, epochs: int) -> Numbers | None:
    if session_of(loader).settings.batching is None and not tree_of(loader.dataset).is_mixed:
        return None
    order, drawn = session_of(loader).planner().order, np.zeros(len(loader.dataset), np.int64)
    for epoch in range(epochs if order.size else 0):
        np.add.at(drawn, order.draws(epoch, np.arange(order.size))[0], 1)
    return drawn


def _records_of(batch: Batch) -> Numbers:
    """A record that is cut across packed rows counts in its first."""
    mask = np.asarray(batch.mask)
    records: Numbers = as_numpy(batch.index)[mask]
    if batch.segment_offsets is not None:
        records = records[(records >= 0) & (as_numpy(batch.segment_offsets)[mask] == 0)]
    return records
