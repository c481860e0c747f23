"""The photos workload: JPEGs through a random resized crop to 224 and a flip, as uint8 in batches of 128."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmark.workloads import FILES, write_examples

RECORDS = 8000
_MADE = 200


def make(folder: Path, records: int, source: Path | None) -> int:
    """The same records as TFRecord shards and as class folders. Gives the sum of the labels."""
    found = sorted(source.rglob("*")) if source else []
    images = (
        [path.read_bytes() for path in found if path.suffix.lower() in (".jpg", ".jpeg")]
        if source
        else list(_drawn())
    )
    if not images:
        raise SystemExit(f"{source} has no JPEG files")
    labels = np.arange(records) % len(images)
    (folder / "records").mkdir(parents=True)
    for shard, part in enumerate(np.array_split(labels, FILES)):
        write_examples(
            folder / f"records/{shard}.tfrecord",
            ({"image": images[n], "label": [n]} for n in part.tolist()),
        )
    for number, label in enumerate(labels):
        (path := folder / f"classes/{label:06}/{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(images[label])
    return int(labels.sum())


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
