"""Shardloader with its defaults, but for what the variant names."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmark.timing import INTEGERS, LOCAL_SIDE, MEAN, PHOTO_SIDE, STD, WIDE, Job, report
from loader import Dataset, Field, Image, Loader, Normalize, RandomFlip, RandomResizedCrop

_LARGE, _COPIES, _FIRST = "four copies", 4, "first epoch"
OPTIONS: dict[str, dict[str, Any]] = {
    "object store": {"transport": "object_store"},
    "threads": {"executor": "threads"},
    "workers=0": {"workers": 0},
    "small window": {"shuffle_window": 250_000},
    "cached": {"cache": "8GiB"},
}
WITHOUT_RAY = ("threads", "workers=0")
_USUAL = ("defaults", "object store", "threads", "workers=0")
VARIANTS = {
    "pixels": _USUAL,
    "tokens": _USUAL,
    "table": ("defaults", "threads", _LARGE, f"{_LARGE}, threads", "small window"),
    "wide": (_LARGE, f"{_LARGE}, threads"),
    "photos": ("defaults", "threads", _FIRST, "cached"),
    "large-photos": ("defaults", "reduce", f"reduce, {_FIRST}"),
    "timm": ("defaults",),
    "dino": ("defaults",),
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


def _recipe(workload: str) -> dict[str, Any]:
    from loader import ColorJitter, GaussianBlur, RandAugment, RandomErasing, RandomGrayscale, RandomSolarize

    normalize = Normalize(MEAN, STD)
    if workload == "timm":
        crop, erasing = (
            RandomResizedCrop(PHOTO_SIDE, interpolation="bicubic"),
            RandomErasing(0.25, value="random"),
        )
        augment = RandAugment(interpolation="bilinear")
        return {"image": Image("image", crop, RandomFlip(), augment, normalize, erasing, layout="CHW")}

    def view(side: int, scale: tuple[float, float], *ops: Any, views: int | None = None) -> Image:
        crop = RandomResizedCrop(side, scale, interpolation="bicubic")
        colours = ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8), RandomGrayscale(0.2)
        return Image("image", crop, RandomFlip(), *colours, *ops, normalize, layout="CHW", views=views)

    return {
        "first": view(PHOTO_SIDE, (0.4, 1), GaussianBlur(9)),
        "second": view(PHOTO_SIDE, (0.4, 1), GaussianBlur(9, p=0.1), RandomSolarize(128, 0.2)),
        "image": view(LOCAL_SIDE, (0.05, 0.4), GaussianBlur(9, p=0.5), views=8),
    }


def _dataset(job: Job, copies: int) -> Dataset:
    if job.workload == "wide":
        fields = {name: Field(default=0) for name in (*WIDE["i"], *WIDE["f"])}
        fields |= {name: Field(shape=(None,), ragged=True) for name in WIDE["ids"]}
        return Dataset(job.files("parquet") * copies, fields=fields)
    if job.workload == "table":
        return Dataset(job.files("parquet") * copies)
    wanted = FIELDS.get(job.workload, FIELDS["photos"])
    if job.workload in ("timm", "dino"):
        wanted = wanted | _recipe(job.workload)
    elif "reduce" in job.variant:
        wanted = wanted | {"image": Image("image", *wanted["image"].ops, reduce=True)}
    return Dataset(job.files("tfrecord"), fields=wanted)


def _first_epochs(data: Dataset, rows: int) -> Iterator[Any]:
    """Each from a new loader, with none of the checkpoints that the last one made."""
    start_ray()
    while True:
        shutil.rmtree(f"{os.environ['SHARDLOADER_CACHE_DIR']}/jpeg-v1", ignore_errors=True)
        with Loader(data, rows, shuffle=True) as loader:
            yield from ((batch["image"], batch["label"][batch.mask]) for batch in loader)


def main() -> None:
    job = Job.from_command_line()
    parts, rows = job.variant.split(", "), job.batch_size
    copies, options = _COPIES if _LARGE in parts else 1, OPTIONS.get(parts[-1], {})
    job, data = (
        replace(job, records=copies * job.records, checksum=copies * job.checksum),
        _dataset(job, copies),
    )
    if _FIRST in parts:
        report(job, _first_epochs(data, rows))
        return
    name = next(iter(FIELDS.get(job.workload, INTEGERS)))
    with Loader(data, rows, shuffle=True, **options) as loader:
        batches: Iterator[Any] = (batch[name][: rows - batch.pad] for batch in loader.forever())
        if job.is_photos:
            batches = ((batch["image"], batch["label"][batch.mask]) for batch in loader.forever())
        report(job, batches, lambda: parts[-1] in WITHOUT_RAY or is_past_start(loader))


if __name__ == "__main__":
    main()
