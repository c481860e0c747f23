"""The demo's images, and a classifier small enough to train on them with NumPy."""

from pathlib import Path
from typing import TypeAlias

import numpy as np

from loader import Writer
from workers.columns.column import Array

SIDE = 16
CLASSES = ("disc", "ring", "plus", "cross")

Weights: TypeAlias = list[Array]


def write_images(folder: Path, counts: tuple[int, ...]) -> None:
    """One file for each count."""
    random = np.random.default_rng(0)
    for number, count in enumerate(counts):
        labels = random.integers(len(CLASSES), size=count).tolist()
        with Writer(folder / f"shapes-{number}.tfrecord") as writer:
            writer.write_all(
                {"image": _draw(CLASSES[each], random).tobytes(), "label": each} for each in labels
            )


def _draw(shape: str, random: np.random.Generator) -> Array:
    y, x = np.indices((SIDE, SIDE)) - random.uniform(5.5, 9.5, (2, 1, 1))
    radius, distance = random.uniform(4, 6), np.hypot(x, y)
    ink = {
        "disc": distance < radius,
        "ring": distance > radius - 1.5,
        "plus": np.minimum(abs(x), abs(y)) < 1,
        "cross": abs(abs(x) - abs(y)) < 1.2,
    }[shape] & (distance < radius)
    image: Array = np.clip(180 * ink + random.normal(40, 25, ink.shape), 0, 255).astype(np.uint8)
    return image


def initial_weights() -> Weights:
    random, hidden = np.random.default_rng(1), 48
    return [random.normal(0, 0.08, (SIDE * SIDE, hidden)), random.normal(0, 0.08, (hidden, len(CLASSES)))]


def loss_and_gradients(weights: Weights, images: Array, labels: Array) -> tuple[float, Weights]:
    """Cross-entropy of a network with one hidden layer, summed over the rows."""
    inputs = images.reshape(len(images), -1) / 255 - 0.3
    hidden = np.maximum(inputs @ weights[0], 0)
    scores = hidden @ weights[1]
    chances = np.exp(scores - scores.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    loss = -np.log(chances[np.arange(len(labels)), labels]).sum()
    errors = chances - np.eye(len(CLASSES))[labels]
    return float(loss), [inputs.T @ ((errors @ weights[1].T) * (hidden > 0)), hidden.T @ errors]
