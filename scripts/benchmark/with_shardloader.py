"""Shardloader with its defaults, but for what the variant names."""

from typing import Any

from benchmark.timing import BATCH_SIZE, Job, report
from loader import Dataset, Field, Loader

VARIANTS: dict[str, dict[str, Any]] = {
    "actors": {},
    "object store": {"transport": "object_store"},
    "workers=0": {"workers": 0},
}


def main() -> None:
    job = Job.from_command_line()
    fields = {"tokens": Field()}
    if job.workload == "pixels":
        fields = {"image": Field(dtype="uint8", shape=(32, 32, 3)), "label": Field()}
    name = next(iter(fields))
    with Loader(
        Dataset(job.folder, fields=fields), BATCH_SIZE, shuffle=True, **VARIANTS[job.variant]
    ) as loader:
        report(job, (batch[name][: BATCH_SIZE - batch.pad] for batch in loader.forever()))


if __name__ == "__main__":
    main()
