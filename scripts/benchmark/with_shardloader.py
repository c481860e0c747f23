"""Shardloader with its defaults, but for what the variant names."""

from typing import Any

from benchmark.timing import BATCH_SIZE, PHOTO_BATCH_SIZE, PHOTO_SIDE, Job, report
from loader import Dataset, Field, Image, Loader, RandomFlip, RandomResizedCrop

VARIANTS: dict[str, dict[str, Any]] = {
    "actors": {},
    "object store": {"transport": "object_store"},
    "workers=0": {"workers": 0},
}
PHOTO_VARIANTS: dict[str, dict[str, Any]] = {"uncached": {}, "cached": {"cache": "8GiB"}}


def photos(job: Job) -> None:
    fields: dict[str, Any] = {
        "image": Image("image", RandomResizedCrop(PHOTO_SIDE), RandomFlip()),
        "label": "label",
    }
    data = Dataset(f"{job.folder}/records", fields=fields)
    with Loader(data, PHOTO_BATCH_SIZE, shuffle=True, **PHOTO_VARIANTS[job.variant]) as loader:
        report(job, ((batch["image"], batch["label"][batch.mask]) for batch in loader.forever()))


def main() -> None:
    job = Job.from_command_line()
    if job.workload == "photos":
        photos(job)
        return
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
