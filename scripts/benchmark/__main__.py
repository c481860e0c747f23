"""Runs each contender on each workload in turn, in a process of its own, and compares medians."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from benchmark import photos
from benchmark.timing import Job
from benchmark.with_photo_peers import PEERS
from benchmark.with_shardloader import PHOTO_VARIANTS, VARIANTS
from benchmark.workloads import WORKLOADS

OURS = "Shardloader"
TFDATA_VARIANTS = ("parallel interleave", "interleave", "file by file")


class Contender(NamedTuple):
    name: str
    variant: str
    python: str
    module: str
    epochs: int  # enough for a few seconds

    def rate(self, job: Job, cache: Path) -> float:
        environment = {"SHARDLOADER_CACHE_DIR": str(cache), "PYTHONPATH": str(Path(__file__).parents[1])}
        command = [self.python, "-m", f"benchmark.{self.module}", json.dumps(asdict(job))]
        run = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, check=False
        )
        if run.returncode:
            raise SystemExit(f"{self.name} ({self.variant}) failed:\n{run.stderr}")
        return float(run.stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--workload", choices=[*WORKLOADS, "photos"], action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender (default: 3)")
    parser.add_argument("--scale", type=float, default=1.0, help="share of the full record count")
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs to repeat (default: made-up ones)")
    parser.add_argument("--tensorflow", help="a Python that has TensorFlow")
    parser.add_argument("--torch", help="a Python that has the other peers of the photos workload")
    options = parser.parse_args()

    for workload in options.workload or [*WORKLOADS, "photos"]:
        records = int(
            (photos.RECORDS if workload == "photos" else WORKLOADS[workload].records) * options.scale
        )
        rates: dict[Contender, list[float]] = {each: [] for each in _contenders(workload, options)}
        # In memory where possible: a shared machine may reclaim its page cache between runs.
        with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as scratch:
            folder = Path(scratch, "data")
            if workload == "photos":
                checksum = photos.make(folder, records, options.photos)
            else:
                checksum = WORKLOADS[workload].make(folder, records)
            for _ in range(options.rounds):
                for contender in rates:
                    job = Job(workload, contender.variant, str(folder), records, checksum, contender.epochs)
                    rates[contender].append(contender.rate(job, Path(scratch, "cache")))
        _print_table(f"{workload}: {records:,} records, median records per second (least to most)", rates)


def _contenders(workload: str, options: argparse.Namespace) -> list[Contender]:
    if workload == "photos":
        found = [Contender(OURS, v, sys.executable, "with_shardloader", 2) for v in PHOTO_VARIANTS]
        found.append(Contender("tf.data", "file by file", options.tensorflow, "with_tfdata", 1))
        found += [Contender(name, name, options.torch, "with_photo_peers", 1) for name in PEERS]
    else:
        found = [Contender(OURS, v, sys.executable, "with_shardloader", 20) for v in VARIANTS]
        found += [Contender("tf.data", v, options.tensorflow, "with_tfdata", 4) for v in TFDATA_VARIANTS]
    return [each for each in found if each.python]


def _print_table(title: str, rates: dict[Contender, list[float]]) -> None:
    medians = {contender: statistics.median(runs) for contender, runs in rates.items()}
    best_peer = max((rate for contender, rate in medians.items() if contender.name != OURS), default=None)
    print(title)
    for contender, runs in rates.items():
        ratio = f"  {medians[contender] / best_peer:.2f}x the best peer" if best_peer else ""
        spread = f"({min(runs):,.0f} to {max(runs):,.0f})"
        label = ", ".join(dict.fromkeys((contender.name, contender.variant)))
        print(f"  {label:<30}{medians[contender]:>11,.0f} {spread:<26}{ratio}")
    print(flush=True)


if __name__ == "__main__":
    main()
