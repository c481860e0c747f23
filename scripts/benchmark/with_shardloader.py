"""Shardloader with its defaults, but for what the variant names."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmark.timing import INTEGERS, PHOTO_SIDE, Job, report
from loader import Dataset, Field, Image, Loader, RandomFlip, RandomResizedCrop

_LARGE, _COPIES = "four copies", 4
OPTIONS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "object store": {"transport": "object_store"},
    "threads": {"executor": "threads"},
    "workers=0": {"workers": 0},
    "small window": {"shuffle_window": 250_000},
    _LARGE: {},
    "cached": {"cache": "8GiB"},
}
WITHOUT_RAY = ("threads", "workers=0")
_USUAL = ("defaults", "object store", "threads", "workers=0")
VARIANTS = {
    "pixels": _USUAL,
    "tokens": _USUAL,
    "table": ("defaults", "threads", _LARGE, "small window"),
    "photos": ("defaults", "threads", "cached"),
}

FIELDS: dict[str, Any] = {
    "pixels": {"image": Field(dtype="uint8", shape=(32, 32, 3)), "label": Field()},
    "tokens": {"tokens": Field()},
    "photos": {"image": Image("image", RandomResizedCrop(PHOTO_SIDE), RandomFlip()), "label": "label"},
}


def start_ray() -> None:
    """Until it is running, threads would serve a loader in its place."""
    with Loader(Dataset.from_arrays([0]), 1) as loader:
        any(is_past_start(loader) for _ in loader.forever())


def is_past_start(loader: Loader) -> bool:
    pieces = loader.stats()["pieces"]
    return bool(pieces["segment"] or pieces["object_store"])


def main() -> None:
    job = Job.from_command_line()
    files = job.files("parquet" if job.workload == "table" else "tfrecord")
    if job.variant == _LARGE:
        files *= _COPIES
        job = replace(job, records=_COPIES * job.records, checksum=_COPIES * job.checksum)
    data = Dataset(files, fields=FIELDS.get(job.workload))
    name, rows = next(iter(FIELDS.get(job.workload, INTEGERS))), job.batch_size
    with Loader(data, rows, shuffle=True, **OPTIONS[job.variant]) as loader:
        batches: Iterator[Any] = (batch[name][: rows - batch.pad] for batch in loader.forever())
        if job.workload == "photos":
            batches = ((batch["image"], batch["label"][batch.mask]) for batch in loader.forever())
        report(job, batches, lambda: job.variant in WITHOUT_RAY or is_past_start(loader))


if __name__ == "__main__":
    main()
