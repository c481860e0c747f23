"""Runs each contender on each workload in turn, in a process of its own, and compares medians."""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmark import chart, photos, with_photo_peers, with_record_peers
from benchmark.machine import scratch_folder, used_memory
from benchmark.timing import Figures, Job
from benchmark.with_shardloader import VARIANTS
from benchmark.workloads import WORKLOADS

OURS = "Shardloader"
TFDATA_VARIANTS = ("file by file", "parallel interleave")
_SETTLING_SECONDS, _POLL_SECONDS = 1.0, 0.1


class Contender(NamedTuple):
    label: str
    variant: str
    python: str
    module: str

    @property
    def is_peer(self) -> bool:
        """One that is given arrays has no file to parse or check, and is shown apart."""
        return not self.label.startswith(OURS) and not self.label.endswith("arrays")

    def run(self, job: Job, scratch: Path) -> list[float]:
        """Its `Figures`, and then the most memory that it took, in MB."""
        environment = {
            "SHARDLOADER_CACHE_DIR": str(scratch / "cache"),
            "PYTHONPATH": str(Path(__file__).parents[1]),
        }
        time.sleep(_SETTLING_SECONDS)
        memory, output = [used_memory()], scratch / "output"
        command = [
            self.python,
            "-P",  # or this checkout would hide a baseline's packages
            "-m",
            f"benchmark.{self.module}",
            json.dumps(asdict(job) | {"launched_at": time.time()}),
        ]
        with output.open("w") as out, output.with_suffix(".errors").open("w") as errors:
            process = subprocess.Popen(command, env=os.environ | environment, stdout=out, stderr=errors)
        while process.poll() is None:
            memory.append(used_memory())
            time.sleep(_POLL_SECONDS)
        if process.returncode:
            raise SystemExit(f"{self.label} failed:\n{output.with_suffix('.errors').read_text()}")
        return [*json.loads(output.read_text().splitlines()[-1]), (max(memory) - memory[0]) / 1e6]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--workload", choices=list(VARIANTS), action="append", help="default: all")
    parser.add_argument("--only", action="append", help="just the contenders whose names have this in them")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender (default: 3)")
    parser.add_argument("--scale", type=float, default=1.0, help="share of the full record count")
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs to repeat (default: made-up ones)")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the rates in")
    parser.add_argument(
        "--baseline", help="a Python that has another release of Shardloader, to run beside this"
    )
    parser.add_argument("--tensorflow", help="a Python that has TensorFlow")
    parser.add_argument("--torch", help="a Python that has the other peers")
    options = parser.parse_args()

    rates = {}
    for workload in options.workload or VARIANTS:
        records = int(
            (photos.RECORDS if workload == "photos" else WORKLOADS[workload].records) * options.scale
        )
        runs: dict[Contender, list[list[float]]] = {each: [] for each in _contenders(workload, options)}
        with scratch_folder() as scratch:
            folder = scratch / "data"
            if workload == "photos":
                checksum = photos.make(folder, records, options.photos)
            else:
                checksum = WORKLOADS[workload].make(folder, records, WORKLOADS[workload].forms)
            for _ in range(options.rounds):
                for contender, results in runs.items():
                    job = Job(workload, contender.variant, str(folder), records, checksum, 0.0)
                    results.append(contender.run(job, scratch))
                    print(f"{contender.label}: {results[-1][0]:,.0f}", file=sys.stderr, flush=True)
        _print_table(f"{workload}: {records:,} records", runs)
        rates[workload] = {each.label: float(np.median(results, axis=0)[0]) for each, results in runs.items()}
    if options.chart:
        options.chart.write_text(chart.bars(rates, OURS))


def _contenders(workload: str, options: argparse.Namespace) -> list[Contender]:
    is_photos = workload == "photos"
    found = [
        Contender(f"{OURS}, {each}", each, sys.executable, "with_shardloader") for each in VARIANTS[workload]
    ]
    for each in VARIANTS[workload]:
        if each != "threads":  # which the first releases lack
            found.append(Contender(f"{OURS} baseline, {each}", each, options.baseline, "with_shardloader"))
    for variant in TFDATA_VARIANTS[: 1 if is_photos else None]:
        found.append(Contender(f"tf.data, {variant}", variant, options.tensorflow, "with_tfdata"))
    for name in (with_photo_peers if is_photos else with_record_peers).PEERS:
        if not (name.endswith("arrays") and workload == "table"):
            found.append(
                Contender(name, name, options.torch, "with_photo_peers" if is_photos else "with_record_peers")
            )
    return [
        each for each in found if each.python and any(part in each.label for part in options.only or [""])
    ]


def _print_table(title: str, runs: dict[Contender, list[list[float]]]) -> None:
    """In Markdown, as docs/performance.md has it."""
    best_peer = max(
        (np.median(results, axis=0)[0] for each, results in runs.items() if each.is_peer), default=0
    )
    print(
        f"{title}\n\n| | Records/s | Ratio | CPU, µs | Trainer's, µs | p99 wait, ms | First batch, s "
        "| Peak MB |"
    )
    print("|---" * 8 + "|")
    for contender, results in runs.items():
        *medians, memory = np.median(results, axis=0)
        figures, rates = Figures(*medians), [result[0] for result in results]
        unit, suffix = (1000, "k") if min(rates) >= 10_000 else (1, "")
        print(
            f"| {contender.label} | {figures.rate / unit:,.0f}{suffix} ({min(rates) / unit:,.0f} to "
            f"{max(rates) / unit:,.0f}) "
            f"| {f'{figures.rate / best_peer:.2f}' if best_peer else ''} | {figures.cpu:,.2f} | "
            f"{figures.trainer_cpu:,.2f} | {figures.p99_wait:,.1f} | {figures.first_batch:.2f} | "
            f"{memory:,.0f} |"
        )
    print(flush=True)


if __name__ == "__main__":
    main()
