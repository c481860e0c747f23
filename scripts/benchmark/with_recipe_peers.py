"""PyTorch's DataLoader on large photographs and on the recipes, with torchvision's tensors or with Pillow."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmark.timing import CORES, LOCAL_SIDE, MEAN, PHOTO_SIDE, STD, Job, report

PEERS = ("DataLoader", "DataLoader, Pillow")


def _transform(workload: str) -> Callable[[Any], Any]:
    import torch
    from torchvision.transforms import v2

    flip, bicubic = v2.RandomHorizontalFlip(), v2.InterpolationMode.BICUBIC
    normalize = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]

    def composed(*steps: Any) -> Callable[[Any], Any]:
        found: Callable[[Any], Any] = v2.Compose([*steps, v2.ToPureTensor()])
        return found

    def view(side: int, scale: tuple[float, float], blurs: float, *others: Any) -> Callable[[Any], Any]:
        crop = v2.RandomResizedCrop(side, scale, interpolation=bicubic)
        colours = v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), v2.RandomGrayscale(0.2)
        return composed(
            crop, flip, *colours, v2.RandomApply([v2.GaussianBlur(9)], blurs), *others, *normalize
        )

    if workload == "timm":
        augment = v2.RandAugment(interpolation=v2.InterpolationMode.BILINEAR)
        erasing = v2.RandomErasing(0.25, value="random", inplace=True)
        return composed(
            v2.RandomResizedCrop(PHOTO_SIDE, interpolation=bicubic), flip, augment, *normalize, erasing
        )
    if workload == "dino":
        first, second = (
            view(PHOTO_SIDE, (0.4, 1), 1),
            view(PHOTO_SIDE, (0.4, 1), 0.1, v2.RandomSolarize(128, 0.2)),
        )
        local = view(LOCAL_SIDE, (0.05, 0.4), 0.5)
        return lambda image: (first(image), second(image), torch.stack([local(image) for _ in range(8)]))
    return composed(v2.RandomResizedCrop(PHOTO_SIDE), flip)


def _drafted(path: str) -> Any:
    """Chooses the crop first, and has Pillow decode at the smallest size that is enough for it."""
    import torch
    from PIL import Image
    from torchvision.transforms import v2

    image = Image.open(path)
    width, crop = image.width, v2.RandomResizedCrop(PHOTO_SIDE).make_params([image])
    least = PHOTO_SIDE / min(crop["height"], crop["width"])
    image.draft("RGB", (math.ceil(least * image.width), math.ceil(least * image.height)))
    scale, left, top = image.width / width, crop["left"], crop["top"]
    box = (scale * left, scale * top, scale * (left + crop["width"]), scale * (top + crop["height"]))
    pixels = v2.functional.pil_to_tensor(image.resize((PHOTO_SIDE,) * 2, Image.Resampling.BILINEAR, box))
    return pixels.flip(2) if torch.rand(()) < 0.5 else pixels


def dataloader(job: Job) -> Iterator[Any]:
    import torch
    from torchvision import datasets, io

    folder = functools.partial(datasets.ImageFolder, Path(job.folder, "classes"))
    if not job.variant.endswith("Pillow"):
        data = folder(_transform(job.workload), loader=lambda path: io.decode_image(path, "RGB"))
    else:
        data = folder(loader=_drafted) if job.workload == "large-photos" else folder(_transform(job.workload))
    # One pass over endless shuffles, so that these short epochs don't each begin with idle workers.
    sampler = torch.utils.data.RandomSampler(data, num_samples=1000 * len(data))
    for images, labels in torch.utils.data.DataLoader(
        data, job.batch_size, sampler=sampler, num_workers=CORES
    ):
        yield (images[-1] if isinstance(images, list) else images).numpy(), labels.numpy()


if __name__ == "__main__":
    job = Job.from_command_line()
    report(job, dataloader(job))
