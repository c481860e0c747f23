"""The training loop that every contender is timed in. It runs in the peers' environments too."""

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

BATCH_SIZE = 256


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

    `batches` gives a NumPy array of each step's real rows, through all the epochs.
    """
    _consume_epoch(job, batches)
    started = time.perf_counter()
    for _ in range(job.epochs):
        _consume_epoch(job, batches)
    print(job.epochs * job.records / (time.perf_counter() - started), flush=True)


def _consume_epoch(job: Job, batches: Iterator[Any]) -> None:
    records = checksum = 0
    while records < job.records:
        rows = next(batches)
        records += len(rows)
        checksum += int(rows.reshape(len(rows), -1)[:, 0].sum())
    if (records, checksum) != (job.records, job.checksum):
        raise SystemExit(f"Wrong epoch: {records} records with checksum {checksum}, for {job}")
