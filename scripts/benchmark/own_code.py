"""Users' own code: the drop-in beside PyTorch's DataLoader, and what a map costs."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmark import photos
from benchmark.contenders import OURS, Contender, print_table, take_turns
from benchmark.machine import scratch_folder
from benchmark.timing import Job
from benchmark.workloads import FILES, WORKLOADS

_RECORDS = {"ImageFolder": 4000, "small arrays": 200_000, "map": 200_000, "map_batches": 400_000}
_COLUMNS = 170


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench own-code", description=__doc__)
    parser.add_argument("--workload", choices=list(_RECORDS), action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender (default: 3)")
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs to repeat (default: made-up ones)")
    parser.add_argument("--baseline", help="a Python that has another release of Shardloader, for map")
    parser.add_argument("--torch", help="a Python that has torchvision and this Shardloader")
    options = parser.parse_args()

    for workload in options.workload or _RECORDS:
        with scratch_folder() as scratch:
            records, folder = _RECORDS[workload], scratch / "data"
            job = Job(workload, "", str(folder), records, _make(workload, folder, options.photos), 0.0)
            runs = take_turns(_contenders(workload, options), job, options.rounds, scratch)
        print_table(f"{workload}: {records:,} records", runs)


def _make(workload: str, folder: Path, source: Path | None) -> int:
    """Gives the checksum."""
    records = _RECORDS[workload]
    if workload == "ImageFolder":
        return photos.make(folder, records, source)
    if workload == "map":
        return WORKLOADS["tokens"].make(folder, records, WORKLOADS["tokens"].forms)
    if workload == "map_batches":
        folder.mkdir()
        for shard, rows in enumerate(np.array_split(np.arange(records), FILES)):
            columns = np.random.default_rng(shard).random((_COLUMNS - 1, len(rows)), np.float32)
            table = pa.table({"id": rows} | {f"f{n}": values for n, values in enumerate(columns)})
            pq.write_table(table, folder / f"{shard}.parquet")
    return sum(range(records))


def _contenders(workload: str, options: argparse.Namespace) -> list[Contender]:
    if not workload.startswith("map"):
        names = ("DataLoader", "DataLoader, persistent workers", f"{OURS}'s DataLoader")
        return [Contender(name, name, options.torch, "with_own_dataset") for name in names]
    pythons = {OURS: sys.executable, f"{OURS} baseline": workload == "map" and options.baseline}
    return [
        Contender(f"{name}, {variant}", variant, python, "with_own_function")
        for name, python in pythons.items()
        for variant in ("no map", "map", "no map, workers=0", "map, workers=0")
        if python
    ]


if __name__ == "__main__":
    main()
