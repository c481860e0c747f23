"""Runs each contender on each workload in turn, in a process of its own, and compares medians."""

import argparse
import sys
from pathlib import Path

import numpy as np

from benchmark import chart, photos, with_photo_peers, with_recipe_peers, with_record_peers
from benchmark.contenders import OURS, Contender, print_table, take_turns
from benchmark.machine import scratch_folder
from benchmark.timing import Job
from benchmark.with_shardloader import VARIANTS
from benchmark.workloads import WORKLOADS

_TFDATA_VARIANTS = {
    **dict.fromkeys(("pixels", "tokens", "table"), ("file by file", "parallel interleave")),
    "photos": ("file by file",),
}
# Those that the first releases can run.
_BASELINE_VARIANTS = {
    **dict.fromkeys(("pixels", "tokens"), ("defaults",)),
    "table": ("defaults", "four copies"),
    "photos": ("defaults", "first epoch"),
}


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
        records = int((photos.RECORDS.get(workload) or WORKLOADS[workload].records) * options.scale)
        with scratch_folder() as scratch:
            folder = scratch / "data"
            if workload in photos.RECORDS:
                checksum = photos.make(folder, records, options.photos, workload == "large-photos")
            else:
                checksum = WORKLOADS[workload].make(folder, records, WORKLOADS[workload].forms)
            runs = take_turns(
                _contenders(workload, options),
                Job(workload, "", str(folder), records, checksum, 0.0),
                options.rounds,
                scratch,
            )
        print_table(f"{workload}: {records:,} records", runs)
        rates[workload] = {each.label: float(np.median(results, axis=0)[0]) for each, results in runs.items()}
    if options.chart:
        options.chart.write_text(chart.bars(rates, OURS))


def _peers(workload: str) -> tuple[str, list[str]]:
    """Other than tf.data, with the module that runs them."""
    if workload == "photos":
        return "with_photo_peers", list(with_photo_peers.PEERS)
    if workload in photos.RECORDS:
        return "with_recipe_peers", list(with_recipe_peers.PEERS)
    left_out = {"table": ("arrays",), "wide": ("arrays", "DALI", "Ray Data")}.get(workload, ())
    return "with_record_peers", [name for name in with_record_peers.PEERS if not name.endswith(left_out)]


def _contenders(workload: str, options: argparse.Namespace) -> list[Contender]:
    found = [
        Contender(f"{OURS}, {each}", each, sys.executable, "with_shardloader") for each in VARIANTS[workload]
    ]
    for each in _BASELINE_VARIANTS.get(workload, ()):
        found.append(Contender(f"{OURS} baseline, {each}", each, options.baseline, "with_shardloader"))
    for variant in _TFDATA_VARIANTS.get(workload, ()):
        found.append(Contender(f"tf.data, {variant}", variant, options.tensorflow, "with_tfdata"))
    module, names = _peers(workload)
    found += [Contender(name, name, options.torch, module) for name in names]
    return [
        each for each in found if each.python and any(part in each.label for part in options.only or [""])
    ]


if __name__ == "__main__":
    main()
