"""Made-up images with detail at every scale, and Pillow's reading of them."""

import io

import numpy as np
from PIL import Image as Pillow

from loader import Dataset, Loader


def scene(height, width, seed=0, channels=3):
    noise = np.random.default_rng(seed)
    coarse = noise.integers(0, 200, (4, 5, channels), np.uint8)
    smooth = [np.asarray(Pillow.fromarray(coarse[..., c]).resize((width, height))) for c in range(channels)]
    return (np.minimum(np.stack(smooth, 2), 200) + noise.integers(0, 55, (height, width, channels))).astype(
        np.uint8
    )


def encoded(picture, format="JPEG", **options):
    picture = Pillow.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    picture.save(out := io.BytesIO(), format, **options)
    return out.getvalue()


def opened(data, mode="RGB"):
    return Pillow.open(io.BytesIO(data)).convert(mode)


def dataset_of(pictures, image):
    return Dataset.from_arrays({"data": pictures}, fields={"image": image})


def batch_of(pictures, image, **options):
    (batch,) = Loader(dataset_of(pictures, image), len(pictures), workers=0, **options)
    return batch
