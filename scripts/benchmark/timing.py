"""The training loop that every contender is timed in. It runs in the peers' environments too."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

BATCH_SIZE = 256
PHOTO_BATCH_SIZE, PHOTO_SIDE, LOCAL_SIDE = 128, 224, 96
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
INTEGERS, FLOATS = [f"i{n}" for n in range(26)], [f"f{n}" for n in range(13)]
WIDE = {kind: [f"{kind}{n}" for n in range(count)] for kind, count in (("i", 60), ("f", 120), ("ids", 20))}
SHUFFLE_BUFFER = 10_000
CORES = len(os.sched_getaffinity(0))

_BATCH_SIZES = {
    "photos": PHOTO_BATCH_SIZE,
    "large-photos": 32,
    "timm": PHOTO_BATCH_SIZE,
    "dino": 64,
    "table": 4096,
    "wide": 4096,
    "criteo": 4096,
    "speech": 32,
    "crops": 32,
    "clips": 8,
}
_PHOTO = [3, PHOTO_SIDE, PHOTO_SIDE]
_ROWS = {
    "pixels": ("uint8", [3, 32, 32]),
    "photos": ("uint8", _PHOTO),
    "large-photos": ("uint8", _PHOTO),
    "timm": ("float32", _PHOTO),
    "dino": ("float32", [3, 8, LOCAL_SIDE, LOCAL_SIDE]),
}
_WARM_SECONDS, _LEAST_SECONDS = 2.0, 3.0


@dataclass(frozen=True)
class Job:
    workload: str
    variant: str
    folder: str
    records: int
    checksum: int
    launched_at: float

    @classmethod
    def from_command_line(cls) -> "Job":
        return cls(**json.loads(sys.argv[1]))

    @property
    def batch_size(self) -> int:
        return _BATCH_SIZES.get(self.workload, BATCH_SIZE)

    @property
    def is_photos(self) -> bool:
        return self.workload in _ROWS.keys() - {"pixels"}

    def files(self, suffix: str) -> list[str]:
        return sorted(map(str, Path(self.folder).rglob(f"*.{suffix}")))


class Figures(NamedTuple):
    rate: float  # records per second
    cpu: float  # microseconds per record, over the whole machine
    trainer_cpu: float
    p99_wait: float  # milliseconds
    first_batch: float  # seconds from the launch of the process


def machine_cpu_seconds() -> float:
    """So that no helper process is missed, however it was started. Nothing else may be running."""
    user, nice, system, _, _, *interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + sum(interrupts)) / os.sysconf("SC_CLK_TCK")


def report(job: Job, batches: Iterator[Any], has_started: Callable[[], bool] = lambda: True) -> None:
    """Print the `Figures` of whole epochs, for some seconds, after some that are not timed.

    `batches` gives each step's real rows as a NumPy array, through all the epochs; or for photos, the
    images and their labels. One may run on from an epoch into the next. The warm-up counts from
    when `has_started` first holds.
    """
    waits: list[float] = []
    values = _first_values(job, batches, waits)
    _consume_epoch(job, values)
    warm_at = job.launched_at + waits[0] + _WARM_SECONDS
    while not has_started():
        _consume_epoch(job, values)
        warm_at = time.time() + _WARM_SECONDS
    while time.time() < warm_at:
        _consume_epoch(job, values)
    first_batch, epochs = waits[0], 0
    waits.clear()
    cpu, own_cpu, started = machine_cpu_seconds(), time.process_time(), time.perf_counter()
    while (seconds := time.perf_counter() - started) < _LEAST_SECONDS:
        _consume_epoch(job, values)
        epochs += 1
    cpu, own_cpu, records = machine_cpu_seconds() - cpu, time.process_time() - own_cpu, epochs * job.records
    p99 = float(np.quantile(waits, 0.99))
    print(
        json.dumps(
            Figures(records / seconds, 1e6 * cpu / records, 1e6 * own_cpu / records, 1e3 * p99, first_batch)
        )
    )
    sys.stdout.flush()


def _first_values(job: Job, batches: Iterator[Any], waits: list[float]) -> Iterator[Any]:
    """Cut where an epoch ends."""
    left, batch = job.records, next(batches)
    waits.append(time.time() - job.launched_at)
    rows = batch[0] if job.is_photos else batch
    if job.workload in _ROWS and (rows.dtype, sorted(rows.shape[1:])) != _ROWS[job.workload]:
        raise SystemExit(f"Wrong images: {rows.dtype} {rows.shape}, for {job}")
    while True:
        values = batch[1] if job.is_photos else batch
        values = values.reshape(len(values), -1)[:, 0]
        yield from (values,) if len(values) <= left else (values[:left], values[left:])
        left, asked = (left - len(values)) % job.records or job.records, time.perf_counter()
        batch = next(batches)
        waits.append(time.perf_counter() - asked)


def _consume_epoch(job: Job, values: Iterator[Any]) -> None:
    records = checksum = 0
    while records < job.records:
        some = next(values)
        records, checksum = records + len(some), checksum + int(some.sum())
    if (records, checksum) != (job.records, job.checksum):
        raise SystemExit(f"Wrong epoch: {records} records with checksum {checksum}, for {job}")
