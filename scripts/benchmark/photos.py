"""The JPEGs of the workloads of photographs."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmark.workloads import FILES, write_examples

RECORDS = {"photos": 8000, "large-photos": 192, "timm": 2048, "dino": 512}
_MADE, _LARGE, _LARGE_SIZE = 200, 12, (4000, 3000)


def make(folder: Path, records: int, source: Path | None, are_large: bool = False) -> int:
    """The same records as TFRecord shards and as class folders. Gives the sum of the labels."""
    found = sorted(source.rglob("*")) if source else []
    images = (
        [path.read_bytes() for path in found if path.suffix.lower() in (".jpg", ".jpeg")]
        if source
        else list(_drawn())
    )
    if not images:
        raise SystemExit(f"{source} has no JPEG files")
    if are_large:
        images = [_tiled(images[first::_LARGE] or images) for first in range(_LARGE)]
    labels = np.arange(records) % len(images)

    def file(number: int) -> bytes:
        """With a comment of its own, or the copies would share their checkpoints."""
        image: bytes = images[labels[number]]
        return image[:2] + b"\xff\xfe\0\x0a%08d" % number + image[2:]

    (folder / "records").mkdir(parents=True)
    for shard, part in enumerate(np.array_split(np.arange(records), FILES)):
        write_examples(
            folder / f"records/{shard}.tfrecord",
            ({"image": file(n), "label": [int(labels[n])]} for n in part.tolist()),
        )
    for number, label in enumerate(labels):
        (path := folder / f"classes/{label:06}/{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file(number))
    return int(labels.sum())


def _tiled(images: list[bytes]) -> bytes:
    """12 megapixels, encoded as a phone would."""
    whole = Image.new("RGB", _LARGE_SIZE)
    corners = itertools.product(range(0, whole.width, 500), range(0, whole.height, 375))
    for corner, image in zip(corners, itertools.cycle(images)):
        whole.paste(Image.open(io.BytesIO(image)).resize((500, 375)), corner)
    whole.save(out := io.BytesIO(), "JPEG", quality=90)
    return out.getvalue()


def _drawn() -> Iterator[bytes]:
    """Like ImageNet's: about 500 by 375 and 100 KB, with detail at every scale and no chroma subsampling."""
    random = np.random.default_rng(0)
    for _ in range(_MADE):
        size = (500, int(random.integers(330, 420)))[:: int(random.choice([1, 1, -1]))]
        pixels = np.full((size[1], size[0], 3), 128.0)
        for side, strength in ((4, 0.6), (20, 0.3), (80, 0.15), (300, 0.07)):
            noise = Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8))
            pixels += strength * (np.asarray(noise.resize((size[0], size[1]))) - 128.0)
        Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8)).save(
            out := io.BytesIO(), "JPEG", quality=96, subsampling=0
        )
        yield out.getvalue()
