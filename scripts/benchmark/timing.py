"""The training loop that every contender is timed in. It runs in the peers' environments too."""

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

BATCH_SIZE = 256
PHOTO_BATCH_SIZE, PHOTO_SIDE = 128, 224


@dataclass(frozen=True)
class Job:
    workload: str
    variant: str
    folder: str
    records: int
    checksum: int
    epochs: int

    @classmethod
    def from_command_line(cls) -> "Job":
        return cls(**json.loads(sys.argv[1]))


def report(job: Job, batches: Iterator[Any]) -> None:
    """Print the records per second after a first epoch, which is not timed.

    `batches` gives a NumPy array of each step's real rows, through all the epochs. For photos it
    gives the pictures and their labels, and may run on from one epoch into the next within a batch.
    """
    if job.workload == "photos":
        batches = _labels_by_epoch(job, batches)
    _consume_epoch(job, batches)
    started = time.perf_counter()
    for _ in range(job.epochs):
        _consume_epoch(job, batches)
    print(job.epochs * job.records / (time.perf_counter() - started), flush=True)


def _labels_by_epoch(job: Job, batches: Iterator[Any]) -> Iterator[Any]:
    left = job.records
    for pictures, labels in batches:
        if pictures.dtype != "uint8" or sorted(pictures.shape[1:]) != [3, PHOTO_SIDE, PHOTO_SIDE]:
            raise SystemExit(f"Wrong pictures: {pictures.dtype} {pictures.shape}, for {job}")
        yield from filter(len, (labels[:left], labels[left:]))
        left = (left - len(labels)) % job.records or job.records


def _consume_epoch(job: Job, batches: Iterator[Any]) -> None:
    records = checksum = 0
    while records < job.records:
        rows = next(batches)
        records += len(rows)
        checksum += int(rows.reshape(len(rows), -1)[:, 0].sum())
    if (records, checksum) != (job.records, job.checksum):
        raise SystemExit(f"Wrong epoch: {records} records with checksum {checksum}, for {job}")
