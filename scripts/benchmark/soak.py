"""Trains for a long time while workers are killed at random.

Fails if the stream changes or anything grows.
"""

import argparse
import os
import random
import signal
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil

from benchmark.machine import footprint, local_mode, scratch_folder
from benchmark.timing import BATCH_SIZE
from benchmark.with_shardloader import start_ray
from benchmark.workloads import WORKLOADS
from loader import Batch, Dataset, Loader

_WORKERS = 2
_KILL_SECONDS = (6.0, 14.0)
_MOST_GROWTH = 1.1


def _workers() -> list[psutil.Process]:
    return [process for process in local_mode() if process.name().startswith("ray::Actor")]


def _checked(ours: Iterator[Batch], alone: Iterator[Batch]) -> Iterator[Batch]:
    def content(batch: Batch) -> tuple[Any, ...]:
        return batch.epoch, batch.step, batch.index, batch.mask, batch["tokens"]

    for batch, expected in zip(ours, alone, strict=True):
        if not all(map(np.array_equal, content(batch), content(expected))):
            raise SystemExit(f"FAILED: {batch} differs from the one that a loader with no workers gives")
        yield batch


def soak(data: Dataset, seconds: float, chance: random.Random) -> bool:
    options: dict[str, Any] = {"shuffle": True, "last_batch": "roll_over"}
    footprints, kills = [], 0
    start_ray()
    with Loader(data, BATCH_SIZE, workers=_WORKERS, **options) as loader:
        batches = _checked(loader.forever(), Loader(data, BATCH_SIZE, workers=0, **options).forever())
        next(batches)
        ends_at = time.monotonic() + seconds
        while time.monotonic() < ends_at:
            kill_at = time.monotonic() + chance.uniform(*_KILL_SECONDS)
            while time.monotonic() < kill_at:
                next(batches)
            if len(workers := _workers()) == _WORKERS:
                footprints.append(footprint())
            for worker in chance.sample(workers, min(chance.choice([1, 1, 2]), len(workers))):
                os.kill(worker.pid, signal.SIGKILL)
                kills += 1
        stats = loader.stats()
    print(
        f"{stats['batches']:,} batches over {loader.epoch:,} epochs, all unchanged; {kills} kills, "
        f"{stats['retries']} retries"
    )
    third, is_flat = max(len(footprints) // 3, 1), True
    for name in footprints[0]:
        early, late = (
            statistics.median(each[name] for each in part)
            for part in (footprints[:third], footprints[-third:])
        )
        print(f"{name}: {early:.0f} in the first third, {late:.0f} in the last ({late / early:.2f}x)")
        is_flat &= late <= _MOST_GROWTH * early
    return is_flat


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=15.0, help="default: 15")
    parser.add_argument("--seed", type=int, default=0, help="for the kills")
    options = parser.parse_args()
    with scratch_folder() as scratch:
        WORKLOADS["tokens"].make(scratch / "data", 200_000)
        if not soak(Dataset(scratch / "data"), 60 * options.minutes, random.Random(options.seed)):
            raise SystemExit("FAILED: something grew by more than a tenth")
    print("OK")


if __name__ == "__main__":
    main()
