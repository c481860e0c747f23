"""A TSV like Criteo's click logs: a label, 13 counts and 26 hashed ids, with nulls."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmark.contenders import OURS, Contender, print_table, take_turns
from benchmark.machine import scratch_folder
from benchmark.timing import Job
from benchmark.with_criteo import COUNTS, IDS, OUR_VARIANTS

_FILES, _ROWS = 4, 250_000


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench criteo", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender (default: 3)")
    options = parser.parse_args()
    with scratch_folder() as scratch:
        (folder := scratch / "data").mkdir()
        clicks = sum(_write(folder / f"day_{number}.tsv", number) for number in range(_FILES))
        job = Job("criteo", "", str(folder), _FILES * _ROWS, clicks, 0.0)
        contenders = [
            Contender(f"{OURS}, {each}", each, sys.executable, "with_criteo") for each in OUR_VARIANTS
        ]
        contenders.append(Contender("pyarrow, threaded read", "pyarrow", sys.executable, "with_criteo"))
        print_table(f"criteo: {job.records:,} records", take_turns(contenders, job, options.rounds, scratch))


def _write(path: Path, seed: int) -> int:
    rng = np.random.default_rng(seed)
    ids = pa.array([f"{number:08x}" for number in rng.integers(2**32, size=1 << 16)])
    columns = {"label": pa.array(labels := (rng.random(_ROWS) < 0.25).astype(np.int8))}
    for name in COUNTS:
        columns[name] = pa.array(rng.lognormal(2, 2, _ROWS).astype(np.int32), mask=rng.random(_ROWS) < 0.2)
    for name in IDS:
        columns[name] = ids.take(pa.array(rng.zipf(1.2, _ROWS) % len(ids), mask=rng.random(_ROWS) < 0.1))
    csv.write_csv(
        pa.table(columns), path, csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    )
    return int(labels.sum())


if __name__ == "__main__":
    main()
