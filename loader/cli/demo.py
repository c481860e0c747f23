"""`loader demo`: data-parallel training on two processes, with roll-over and a hard reset."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from loader import Dataset, Field, Loader, Writer
from loader.cli.common import Workers
from loader.cli.trainers import Trainers
from workers.columns.column import Array
from workers.common.cache_dir import CACHE_VARIABLE

_Weights: TypeAlias = list[Array]

_SIDE = 16
_CLASSES = ("disc", "ring", "plus", "cross")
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
    gradients: _Weights


def demo(workers: Workers = None) -> None:
    """Make a small image set, and train a classifier on it with two trainers."""
    with tempfile.TemporaryDirectory(prefix="shardloader-demo-") as folder:
        os.environ[CACHE_VARIABLE] = os.path.join(folder, ".cache")  # so that nothing stays behind
        write_images(Path(folder), _FILE_SIZES)
        fields = {"image": Field(dtype="uint8", shape=(_SIDE, _SIDE)), "label": Field()}
        data = Dataset(folder, fields=fields)
        loader = Loader(data, _BATCH_SIZE, shuffle=True, last_batch="roll_over", workers=workers)
        count = sum(_FILE_SIZES)
        print(f"Made {count:,} images ({', '.join(_CLASSES)}) in {len(_FILE_SIZES)} TFRecord files.")
        print(f"{_TRAINERS} trainers take {_BATCH_SIZE} rows each per step, and what is left rolls over.")
        print("Starting...\n", flush=True)
        with Trainers(_train, loader.split(_TRAINERS)) as trainers:
            _coordinate(trainers, count)


def _train(loader: Loader, connection: Connection) -> None:
    weights = _initial_weights()
    for epoch in range(_EPOCHS):
        if epoch == _HARD_RESET_BEFORE:
            loader.hard_reset()
        for batch in loader:
            loss, gradients = _loss_and_gradients(weights, batch["image"], batch["label"])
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


def write_images(folder: Path, counts: tuple[int, ...]) -> None:
    """One file for each count."""
    random = np.random.default_rng(0)
    for number, count in enumerate(counts):
        labels = random.integers(len(_CLASSES), size=count).tolist()
        with Writer(folder / f"shapes-{number}.tfrecord") as writer:
            for label in labels:
                writer.write({"image": _draw(_CLASSES[label], random).tobytes(), "label": label})


def _draw(shape: str, random: np.random.Generator) -> Array:
    y, x = np.indices((_SIDE, _SIDE)) - random.uniform(5.5, 9.5, (2, 1, 1))
    radius, distance = random.uniform(4, 6), np.hypot(x, y)
    ink = {
        "disc": distance < radius,
        "ring": distance > radius - 1.5,
        "plus": np.minimum(abs(x), abs(y)) < 1,
        "cross": abs(abs(x) - abs(y)) < 1.2,
    }[shape] & (distance < radius)
    image: Array = np.clip(180 * ink + random.normal(40, 25, ink.shape), 0, 255).astype(np.uint8)
    return image


def _initial_weights() -> _Weights:
    random, hidden = np.random.default_rng(1), 48
    return [random.normal(0, 0.08, (_SIDE * _SIDE, hidden)), random.normal(0, 0.08, (hidden, len(_CLASSES)))]


def _loss_and_gradients(weights: _Weights, images: Array, labels: Array) -> tuple[float, _Weights]:
    """Cross-entropy of a network with one hidden layer, summed over the rows."""
    inputs = images.reshape(len(images), -1) / 255 - 0.3
    hidden = np.maximum(inputs @ weights[0], 0)
    scores = hidden @ weights[1]
    chances = np.exp(scores - scores.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    loss = -np.log(chances[np.arange(len(labels)), labels]).sum()
    errors = chances - np.eye(len(_CLASSES))[labels]
    return float(loss), [inputs.T @ ((errors @ weights[1].T) * (hidden > 0)), hidden.T @ errors]
