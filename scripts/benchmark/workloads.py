"""The benchmark's data, made from a fixed seed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from loader import Writer

FILES = 16


@dataclass(frozen=True)
class Workload:
    """`write` fills one file, and returns the sum of its records' first values, for runs to match."""

    records: int
    write: Callable[[Path, int, np.random.Generator], int]

    def make(self, folder: Path, records: int) -> int:
        folder.mkdir()
        random = np.random.default_rng(0)
        counts = [len(part) for part in np.array_split(np.arange(records), FILES)]
        return sum(self.write(folder / f"{n}.tfrecord", count, random) for n, count in enumerate(counts))


def write_examples(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with Writer(path) as writer:
        writer.write_all(records)


def _write_pixels(path: Path, count: int, random: np.random.Generator) -> int:
    images = random.integers(0, 256, (count, 3072), dtype=np.uint8)
    labels = random.integers(0, 1000, count).tolist()
    write_examples(path, ({"image": images[i].tobytes(), "label": [labels[i]]} for i in range(count)))
    return int(images[:, 0].sum())


def token_lengths(count: int, random: np.random.Generator) -> Any:
    return np.clip(random.lognormal(np.log(100), 0.7, count).astype(int), 1, 512)


def _write_tokens(path: Path, count: int, random: np.random.Generator) -> int:
    lengths = token_lengths(count, random)
    rows = np.split(random.integers(1, 50_000, lengths.sum()), np.cumsum(lengths)[:-1])
    write_examples(path, ({"tokens": row} for row in rows))
    return sum(int(row[0]) for row in rows)


WORKLOADS = {"pixels": Workload(200_000, _write_pixels), "tokens": Workload(400_000, _write_tokens)}
