"""Shardloader on photos that are each a file, found by their class folders or by a CSV of paths."""

from benchmark.timing import PHOTO_SIDE, Job, report
from benchmark.with_shardloader import FIELDS, OPTIONS, is_past_start
from loader import Dataset, File, Image, Loader, RandomFlip, RandomResizedCrop

VARIANTS = ("class folders", "CSV of paths", "class folders, cached", "CSV of paths, cached")


def main() -> None:
    job = Job.from_command_line()
    if job.variant.startswith("class folders"):
        data = Dataset(f"{job.folder}/classes", fields=FIELDS["photos"])
    else:
        image = Image(File("path"), RandomResizedCrop(PHOTO_SIDE), RandomFlip())
        data = Dataset(job.files("csv")).decode(image=image)
    options = OPTIONS["cached" if job.variant.endswith("cached") else "defaults"]
    with Loader(data, job.batch_size, shuffle=True, **options) as loader:
        batches = ((batch["image"], batch["label"][batch.mask]) for batch in loader.forever())
        report(job, batches, lambda: is_past_start(loader))


if __name__ == "__main__":
    main()
