"""The peers of the photos workload, each with a worker or thread for every core, as its guide advises."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmark.peer_grain import shuffled_tasks, through_grain
from benchmark.peer_ray import quiet_ray
from benchmark.timing import CORES, PHOTO_BATCH_SIZE, PHOTO_SIDE, Job, report


def _torchvision_steps() -> Any:
    from torchvision.transforms import v2

    return v2.Compose([v2.RandomResizedCrop(PHOTO_SIDE, antialias=True), v2.RandomHorizontalFlip()])


def dataloader(root: Path) -> Iterator[Any]:
    """torchvision's own decoder and uint8 tensors, which its performance notes put ahead of Pillow."""
    import torch
    from torchvision import datasets, io

    data = datasets.ImageFolder(root, _torchvision_steps(), loader=lambda path: io.decode_image(path, "RGB"))
    batches = torch.utils.data.DataLoader(
        data, PHOTO_BATCH_SIZE, shuffle=True, num_workers=CORES, persistent_workers=True
    )
    while True:
        yield from ((images.numpy(), labels.numpy()) for images, labels in batches)


def dali(root: Path) -> Iterator[Any]:
    from nvidia.dali import fn, pipeline_def, types

    def graph() -> Any:
        files, labels = fn.readers.file(file_root=str(root), shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(
            files,
            device="cpu",
            output_type=types.RGB,
            random_area=[0.08, 1.0],
            random_aspect_ratio=[3 / 4, 4 / 3],
        )
        return fn.flip(fn.resize(images, size=[PHOTO_SIDE] * 2), horizontal=fn.random.coin_flip()), labels

    pipeline = pipeline_def(graph)(batch_size=PHOTO_BATCH_SIZE, num_threads=CORES, device_id=None)
    pipeline.build()
    while True:
        yield tuple(np.asarray(each.as_tensor()) for each in pipeline.run())


def _load_batch(batch: list[Path]) -> Any:
    """With OpenCV, which releases the GIL and doesn't antialias.

    A task for each batch is about 40% quicker here than one for each image.
    """
    import cv2

    def load(path: Path) -> Any:
        image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)
        image = cv2.resize(_random_crop(image), (PHOTO_SIDE, PHOTO_SIDE))
        return cv2.flip(image, 1) if random.random() < 0.5 else image, int(path.parent.name)

    cv2.setNumThreads(0)
    images, labels = zip(*map(load, batch), strict=True)
    return np.stack(images), np.array(labels)


def grain(root: Path, variant: str) -> Iterator[Any]:
    paths = sorted(root.rglob("*.jpg"))
    tasks = shuffled_tasks(len(paths), PHOTO_BATCH_SIZE, lambda some: _load_batch([paths[n] for n in some]))
    return through_grain(tasks, variant)


def spdl(root: Path) -> Iterator[Any]:
    from spdl.pipeline import PipelineBuilder

    paths = sorted(root.rglob("*.jpg"))
    order = (path for _ in itertools.count() for path in random.sample(paths, len(paths)))
    builder = PipelineBuilder().add_source(order).aggregate(PHOTO_BATCH_SIZE)
    builder = builder.pipe(_load_batch, concurrency=CORES + 1, output_order="input")
    pipeline = builder.add_sink(3).build(num_threads=CORES + 1)
    with pipeline.auto_stop():
        yield from pipeline


def _random_crop(image: Any) -> Any:
    height, width = image.shape[:2]
    for _ in range(10):
        area, ratio = (
            height * width * random.uniform(0.08, 1),
            math.exp(random.uniform(-1, 1) * math.log(4 / 3)),
        )
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = random.randint(0, height - rows), random.randint(0, width - columns)
            return image[top : top + rows, left : left + columns]
    return image


def ray_data(root: Path) -> Iterator[Any]:
    import torch
    from torchvision import io

    ray = quiet_ray(root.parents[1])
    steps = _torchvision_steps()

    def load(row: dict[str, Any]) -> dict[str, Any]:
        image = io.decode_image(torch.frombuffer(bytearray(row["bytes"]), dtype=torch.uint8), "RGB")
        return {"image": steps(image).numpy(), "label": int(Path(row["path"]).parent.name)}

    data = ray.data.read_binary_files(str(root), include_paths=True, shuffle="files").map(load)
    while True:
        yield from (
            (batch["image"], batch["label"])
            for batch in data.iter_batches(batch_size=PHOTO_BATCH_SIZE, prefetch_batches=2)
        )


PEERS: dict[str, Callable[[Path], Iterator[Any]]] = {
    "DataLoader": dataloader,
    "DALI": dali,
    "SPDL": spdl,
    "Ray Data": ray_data,
    **{name: functools.partial(grain, variant=name) for name in ("Grain, threads", "Grain, processes")},
}

if __name__ == "__main__":
    job = Job.from_command_line()
    report(job, PEERS[job.variant](Path(job.folder, "classes")))
