"""Shardloader and pyarrow on the Criteo-like TSV. pyarrow only reads: it neither shuffles nor batches."""

import itertools
from typing import Any

import pyarrow as pa
from pyarrow import csv

from benchmark.timing import Job, report
from benchmark.with_shardloader import is_past_start
from loader import Dataset, Field, Loader

COUNTS, IDS = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
NAMES = ["label", *COUNTS, *IDS]

OUR_VARIANTS = {"ids as numbers": Field(IDS, dtype="uint32", base=16), "ids as text": Field(IDS)}


def main() -> None:
    job = Job.from_command_line()
    if job.variant not in OUR_VARIANTS:
        types = dict.fromkeys(NAMES, pa.int32()) | dict.fromkeys(IDS, pa.string())
        options = (
            csv.ReadOptions(column_names=NAMES),
            csv.ParseOptions(delimiter="\t"),
            csv.ConvertOptions(column_types=types),
        )
        report(
            job,
            (csv.read_csv(path, *options)["label"].to_numpy() for path in itertools.cycle(job.files("tsv"))),
        )
        return
    fields: dict[str, Any] = {
        "label": "label",
        "dense": Field(COUNTS, dtype="float32"),
        "sparse": OUR_VARIANTS[job.variant],
    }
    data = Dataset(job.files("tsv"), header=NAMES, fields=fields, default=0)
    with Loader(data, job.batch_size, shuffle=True) as loader:
        report(job, (batch["label"][batch.mask] for batch in loader.forever()), lambda: is_past_start(loader))


if __name__ == "__main__":
    main()
