"""`loader demo`: data-parallel training on two processes, with roll-over and a hard reset."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loader import Dataset, Field, Loader
from loader.cli import shapes
from loader.cli.common import Workers
from loader.cli.trainers import Trainers
from workers.common.cache_dir import CACHE_VARIABLE

_FILE_SIZES = (700, 13, 1290)
_TRAINERS, _BATCH_SIZE, _EPOCHS = 2, 32, 8
_HARD_RESET_BEFORE = 5
_LEARNING_RATE = 0.3


class _Step(NamedTuple):
    """One trainer's share of a step. The loss and gradients are already scaled to add up over trainers."""

    epoch: int
    rows: int
    carried: int
    loss: float
    gradients: shapes.Weights


def demo(workers: Workers = None) -> None:
    """Make a small image set, and train a classifier on it with two trainers."""
    with tempfile.TemporaryDirectory(prefix="shardloader-demo-") as folder:
        os.environ[CACHE_VARIABLE] = os.path.join(folder, ".cache")  # so that nothing stays behind
        shapes.write_images(Path(folder), _FILE_SIZES)
        fields = {"image": Field(dtype="uint8", shape=(shapes.SIDE, shapes.SIDE)), "label": Field()}
        loader = Loader(
            Dataset(folder, fields=fields), _BATCH_SIZE, shuffle=True, last_batch="roll_over", workers=workers
        )
        count = sum(_FILE_SIZES)
        print(f"Made {count:,} images ({', '.join(shapes.CLASSES)}) in {len(_FILE_SIZES)} TFRecord files.")
        print(f"{_TRAINERS} trainers take {_BATCH_SIZE} rows each per step, and what is left rolls over.")
        print("Starting...\n", flush=True)
        with Trainers(_train, loader.split(_TRAINERS)) as trainers:
            _coordinate(trainers, count)


def _train(loader: Loader, connection: Connection) -> None:
    weights = shapes.initial_weights()
    for epoch in range(_EPOCHS):
        if epoch == _HARD_RESET_BEFORE:
            loader.hard_reset()
        for batch in loader:
            loss, gradients = shapes.loss_and_gradients(weights, batch["image"], batch["label"])
            share = 1 / batch.global_count
            scaled = [gradient * share for gradient in gradients]
            connection.send(_Step(batch.epoch, len(batch.index), batch.carried, loss * share, scaled))
            for weight, gradient in zip(weights, connection.recv(), strict=True):
                weight -= _LEARNING_RATE * gradient


def _coordinate(trainers: Trainers, count: int) -> None:
    losses, left_over = [], 0
    for epoch, group in itertools.groupby(_all_reduce(trainers), key=lambda step: step.epoch):
        steps = list(group)
        carried, rows = sum(step.carried for step in steps), sum(step.rows for step in steps)
        losses.append(sum(step.loss for step in steps) / len(steps))
        if epoch == 0:
            print("epoch  rolled in  steps  records  left over   loss")
        if epoch == _HARD_RESET_BEFORE:
            print(f"       hard_reset() drops the {left_over} left over")
        left_over = carried + count - rows
        bar = "#" * round(24 * losses[-1] / losses[0])
        print(f"{epoch:5}{carried:11}{len(steps):7}{rows:9}{left_over:11}{losses[-1]:7.3f} {bar}", flush=True)
    print(f"\nThe loss fell from {losses[0]:.3f} to {losses[-1]:.3f}. Try your own files: loader run FILES")


def _all_reduce(trainers: Trainers) -> Iterator[_Step]:
    """Add up each step over the trainers, and send them the gradients."""
    while all(shares := [trainers.receive(rank) for rank in range(_TRAINERS)]):
        epochs, rows, carried, losses, gradients = zip(*shares, strict=True)
        total = [np.sum(layer, axis=0) for layer in zip(*gradients, strict=True)]
        trainers.broadcast(total)
        yield _Step(epochs[0], sum(rows), sum(carried), sum(losses), total)
