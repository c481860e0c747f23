"""A PyTorch script as it is, with PyTorch's DataLoader or with ours."""

import itertools
from typing import Any

import numpy as np

from benchmark.timing import BATCH_SIZE, CORES, PHOTO_BATCH_SIZE, PHOTO_SIDE, Job, report


class SmallArrays:
    def __init__(self, count: int) -> None:
        self.features = np.random.default_rng(0).random((count, 64), np.float32)
        self.labels = np.arange(count)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.features[index], self.labels[index]


def image_folder(root: str) -> Any:
    """The usual recipe for ImageNet."""
    from torchvision import datasets, transforms

    steps = [
        transforms.RandomResizedCrop(PHOTO_SIDE),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
    ]
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    return datasets.ImageFolder(f"{root}/classes", transforms.Compose([*steps, normalize]))


def main() -> None:
    job = Job.from_command_line()
    if job.variant.startswith("DataLoader"):
        from torch.utils.data import DataLoader
    else:
        from loader import DataLoader
    is_images, options = job.workload == "ImageFolder", {"persistent_workers": "persistent" in job.variant}
    dataset = image_folder(job.folder) if is_images else SmallArrays(job.records)
    loader = DataLoader(
        dataset, PHOTO_BATCH_SIZE if is_images else BATCH_SIZE, True, num_workers=CORES, **options
    )
    report(job, (labels.numpy() for _ in itertools.count() for _, labels in loader))


if __name__ == "__main__":
    main()
