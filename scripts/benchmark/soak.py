"""Trains for a long time while workers are killed at random, first inside the cluster and then outside it.

Outside, the endpoint is killed too, and the trainer's demand comes and goes, so that the service sizes
itself. It fails if the batches change or anything grows.
"""

import argparse
import os
import random
import signal
import socket
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil

from benchmark.machine import footprint, in_new_process, local_mode, scratch_folder
from benchmark.served import served
from benchmark.timing import BATCH_SIZE
from benchmark.with_shardloader import start_ray
from benchmark.workloads import WORKLOADS
from loader import Batch, Dataset, Loader, connect

_WORKERS = 2
_KILL_SECONDS = (6.0, 14.0)
_MOST_GROWTH = 1.1
_RECORD_SECONDS = 40e-6
_OPTIONS: dict[str, Any] = {"shuffle": True, "last_batch": "roll_over"}


def _workers() -> list[psutil.Process]:
    return [process for process in local_mode() if process.name().startswith("ray::Actor")]


def _checked(ours: Iterator[Batch], alone: Iterator[Batch]) -> Iterator[Batch]:
    def content(batch: Batch) -> tuple[Any, ...]:
        return batch.epoch, batch.step, batch.index, batch.mask, batch["tokens"]

    for batch, expected in zip(ours, alone, strict=True):
        if not all(map(np.array_equal, content(batch), content(expected))):
            raise SystemExit(f"FAILED: {batch} differs from the one that a loader with no workers gives")
        yield batch


def _train(batches: Iterator[Batch], seconds: float, step_seconds: float = 0.0) -> None:
    ends_at = time.monotonic() + seconds
    while time.monotonic() < ends_at:
        next(batches)
        time.sleep(step_seconds)


def soak_inside(data: Dataset, seconds: float, chance: random.Random) -> bool:
    footprints, kills = [], 0
    start_ray()
    with Loader(data, BATCH_SIZE, workers=_WORKERS, **_OPTIONS) as loader:
        batches = _checked(loader.forever(), Loader(data, BATCH_SIZE, workers=0, **_OPTIONS).forever())
        next(batches)
        ends_at = time.monotonic() + seconds
        while time.monotonic() < ends_at:
            _train(batches, chance.uniform(*_KILL_SECONDS))
            if len(workers := _workers()) == _WORKERS:
                footprints.append(footprint())
            for worker in chance.sample(workers, min(chance.choice([1, 1, 2]), len(workers))):
                os.kill(worker.pid, signal.SIGKILL)
                kills += 1
    return _is_flat(loader, f"{kills} kills", footprints)


def sleeping(rows: Any) -> Any:
    time.sleep(_RECORD_SECONDS * len(rows["tokens"]))
    return rows


def soak_outside(data: Dataset, seconds: float, chance: random.Random) -> bool:
    """Each round starves the trainer, kills a process, and idles until the service has one worker."""
    footprints, kills, resizes = [], 0, set()
    held = Loader(data.map_batches(sleeping), BATCH_SIZE, **_OPTIONS)
    with served(held, workers={"min": 1, "max": 2, "shrink_after": 4}, listen=_free_address()) as service:
        loader = connect(service.url, "train")
        batches = _checked(loader.forever(), Loader(data, BATCH_SIZE, workers=0, **_OPTIONS).forever())
        ends_at = time.monotonic() + seconds
        while time.monotonic() < ends_at:
            _train(batches, chance.uniform(*_KILL_SECONDS))
            status = service.status()
            for pid in filter(
                None, (each["pid"] for each in status[("endpoints", "workers")[kills % 2]][:1])
            ):
                os.kill(pid, signal.SIGKILL)
                kills += 1
            _train(batches, _KILL_SECONDS[0])
            while len((status := service.status())["workers"]) > 1:
                _train(batches, 1.0, 0.1)
            _train(batches, 1.0, 0.1)
            resizes |= {each["time"] for each in status["scaling"]["changes"]}
            footprints.append(footprint())
        loader.close()
    return _is_flat(loader, f"{kills} kills, {len(resizes)} resizes", footprints)


def _free_address() -> str:
    """A port of 0 would change with each new endpoint."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def _is_flat(loader: Loader, events: str, footprints: list[dict[str, int]]) -> bool:
    stats = loader.stats()
    print(
        f"{stats['batches']:,} batches over {loader.epoch:,} epochs, all unchanged; {events}, "
        f"{stats['retries']} retries"
    )
    third, is_flat = max(len(footprints) // 3, 1), True
    for name in footprints[0]:
        early, late = (
            statistics.median(each[name] for each in part)
            for part in (footprints[:third], footprints[-third:])
        )
        print(
            f"{name}: {early:.0f} in the first third, {late:.0f} in the last ({late / early:.2f}x)",
            flush=True,
        )
        is_flat &= late <= _MOST_GROWTH * early
    return is_flat


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=15.0, help="for each of the two (default: 15)")
    parser.add_argument("--seed", type=int, default=0, help="for the kills")
    parser.add_argument("--only", choices=("inside", "outside"))
    options = parser.parse_args()
    for name, soak in {"inside": soak_inside, "outside": soak_outside}.items():
        if options.only not in (None, name):
            continue
        with scratch_folder() as scratch:
            WORKLOADS["tokens"].make(scratch / "data", 200_000)
            if not in_new_process(
                soak, Dataset(scratch / "data"), 60 * options.minutes, random.Random(options.seed)
            ):
                raise SystemExit("FAILED: something grew by more than a tenth")
    print("OK")


if __name__ == "__main__":
    main()
