"""Shardloader with its defaults, but for what the variant names."""

from dataclasses import replace
from typing import Any

from benchmark.timing import INTEGERS, PHOTO_SIDE, Job, report
from loader import Dataset, Field, Image, Loader, RandomFlip, RandomResizedCrop

_LARGE, _COPIES = "four copies", 4
OPTIONS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "object store": {"transport": "object_store"},
    "workers=0": {"workers": 0},
    "small window": {"shuffle_window": 250_000},
    _LARGE: {},
    "cached": {"cache": "8GiB"},
}
_USUAL = ("defaults", "object store", "workers=0")
VARIANTS = {
    "pixels": _USUAL,
    "tokens": _USUAL,
    "table": ("defaults", _LARGE, "small window"),
    "photos": ("defaults", "cached"),
}

FIELDS: dict[str, Any] = {
    "pixels": {"image": Field(dtype="uint8", shape=(32, 32, 3)), "label": Field()},
    "tokens": {"tokens": Field()},
    "photos": {"image": Image("image", RandomResizedCrop(PHOTO_SIDE), RandomFlip()), "label": "label"},
}


def main() -> None:
    job = Job.from_command_line()
    files = job.files("parquet" if job.workload == "table" else "tfrecord")
    if job.variant == _LARGE:
        files *= _COPIES
        job = replace(job, records=_COPIES * job.records, checksum=_COPIES * job.checksum)
    data = Dataset(files, fields=FIELDS.get(job.workload))
    name, rows = next(iter(FIELDS.get(job.workload, INTEGERS))), job.batch_size
    with Loader(data, rows, shuffle=True, **OPTIONS[job.variant]) as loader:
        if job.workload == "photos":
            report(job, ((batch["image"], batch["label"][batch.mask]) for batch in loader.forever()))
        else:
            report(job, (batch[name][: rows - batch.pad] for batch in loader.forever()))


if __name__ == "__main__":
    main()
