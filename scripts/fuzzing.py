"""Damages small files of every format at random, and reads them. Anything but a LoaderError is a finding.

The file being tried is kept as build/fuzz/input, for when a sanitizer ends the process.
"""

import argparse
import functools
import itertools
import os
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fuzz_inputs import (
    INPUT,
    image_trial,
    make_images,
    make_media,
    make_seeds,
    mds_trial,
    media_trial,
    trial,
    whole_files,
)
from fuzz_jpeg import jpeg_trial
from loader import Dataset, Loader, LoaderError
from workers.io.files import DiskFile
from workers.native import kernels


def _read(options: dict[str, Any]) -> None:
    data = Dataset(INPUT, **options)
    for batch in itertools.islice(Loader(data, 3, on_error="skip", workers=0, timeout=0.001), 20):
        batch.to_arrow()
    list(itertools.islice(data, 50))


def _on_heap(file: DiskFile) -> Any:
    """A sanitizer sees reads past the end of heap memory, and not of a mapped file."""
    return file.read(0, file.stamp.size)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if "sanitized" not in str(kernels.__file__):
        sys.exit(f"{kernels.__file__} is not the sanitized build. Run scripts/fuzz.")

    DiskFile.map = _on_heap  # type: ignore[method-assign, assignment]
    warnings.filterwarnings("ignore", category=UserWarning)
    INPUT.parent.mkdir(parents=True, exist_ok=True)
    rng, outcomes = random.Random(options.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(SHARDLOADER_CACHE_DIR=folder, SHARDLOADER_MAX_PIXELS="1000000")
        seeds, deadline = make_seeds(Path(folder)), time.monotonic() + options.seconds
        trials: list[Callable[[random.Random], tuple[bytes, dict[str, Any]]]] = [
            *[functools.partial(trial, seeds, whole_files(Path(folder)))] * 12,
            *[functools.partial(image_trial, make_images())] * 5,
            *[functools.partial(media_trial, make_media())] * 2,
            mds_trial,
        ]
        while time.monotonic() < deadline:
            jpeg_trial(rng)
            outcomes["jpeg"] += 1
            data, reading = rng.choice(trials)(rng)
            INPUT.write_bytes(data)
            try:
                _read(reading)
                outcomes["read"] += 1
            except LoaderError:
                outcomes["refused"] += 1
            except Exception as error:
                error.add_note(f"Reading {INPUT} with {reading}")
                raise
    print(f"No findings: {outcomes['read']:,} files read, and {outcomes['refused']:,} refused with an error.")
    print(
        f"{outcomes['jpeg']:,} JPEGs were decoded 16 times each, with damage to them and their checkpoints."
    )


if __name__ == "__main__":
    main()
