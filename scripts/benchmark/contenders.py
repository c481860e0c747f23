"""Runs contenders in turn, each in a process of its own, and prints their figures."""

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from benchmark.machine import used_memory
from benchmark.timing import Figures, Job

OURS = "Shardloader"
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


Runs: TypeAlias = dict[Contender, list[list[float]]]


def take_turns(contenders: list[Contender], job: Job, rounds: int, scratch: Path) -> Runs:
    runs: Runs = {each: [] for each in contenders}
    for _ in range(rounds):
        for contender, results in runs.items():
            results.append(contender.run(replace(job, variant=contender.variant), scratch))
            print(f"{contender.label}: {results[-1][0]:,.0f}", file=sys.stderr, flush=True)
    return runs


def print_table(title: str, runs: Runs) -> None:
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
