"""Audio and video beside PyTorch's DataLoader, with the same libraries."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
import soundfile

from benchmark.contenders import OURS, Contender, print_table, take_turns
from benchmark.machine import scratch_folder
from benchmark.timing import Job
from benchmark.with_media import PEER_WORKERS

_DISTINCT = 16  # files, of which the others are links


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench media", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender (default: 3)")
    parser.add_argument("--only", choices=list(_WORKLOADS), help="one workload (default: all)")
    options = parser.parse_args()
    contenders = [Contender(OURS, "ours", sys.executable, "with_media")]
    contenders += [
        Contender(f"DataLoader, {n} workers", str(n), sys.executable, "with_media") for n in PEER_WORKERS
    ]
    for name in [options.only] if options.only else _WORKLOADS:
        with scratch_folder() as scratch:
            job = _make(scratch / "data", name)
            print_table(
                f"{name}: {job.records:,} records", take_turns(contenders, job, options.rounds, scratch)
            )


def _make(folder: Path, workload: str) -> Job:
    write, suffix, count = _WORKLOADS[workload]
    folder.mkdir()
    for number in range(count):
        if number < _DISTINCT:
            write(folder / f"{number}.{suffix}", np.random.default_rng(number))
        else:
            os.link(folder / f"{number % _DISTINCT}.{suffix}", folder / f"{number}.{suffix}")
    (folder / "list.csv").write_text("path,label\n" + "".join(f"{n}.{suffix},{n}\n" for n in range(count)))
    return Job(workload, "", str(folder), count, sum(range(count)), 0.0)


def _sound(path: Path, rng: np.random.Generator, seconds: float, rate: int, channels: int) -> None:
    """Filtered noise, which compresses to about half, as speech does."""
    noise = rng.normal(0, 0.02, (round(seconds * rate) + 7, channels))
    soundfile.write(path, np.lib.stride_tricks.sliding_window_view(noise, 8, axis=0).sum(axis=2), rate)


def _video(path: Path, rng: np.random.Generator) -> None:
    """Ten seconds of a pan over a texture, at the size that Kinetics is usually stored in."""
    texture = np.kron(rng.integers(0, 200, (70, 120, 3)), np.ones((8, 8, 1))) + rng.integers(
        0, 40, (560, 960, 3)
    )
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, options={"g": "60"})
        stream.height, stream.width = 256, 340
        for step in range(300):
            pixels = texture[step : step + 256, 2 * step : 2 * step + 340].astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


_WORKLOADS: dict[str, tuple[Callable[[Path, np.random.Generator], None], str, int]] = {
    "speech": (lambda path, rng: _sound(path, rng, rng.uniform(8, 16), 16_000, 1), "flac", 2048),
    "crops": (lambda path, rng: _sound(path, rng, 30, 44_100, 2), "flac", 1024),
    "clips": (_video, "mp4", 256),
}

if __name__ == "__main__":
    main()
