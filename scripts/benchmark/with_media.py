"""Shardloader and DataLoader on sounds and videos that a CSV lists."""

import csv
import itertools
import random
from pathlib import Path
from typing import Any

import av
import numpy as np
import soundfile
import soxr

from benchmark.timing import CORES, Job, report

PEER_WORKERS = (CORES, 2 * CORES)
_RATE, _CROP_SECONDS, _FRAMES, _STRIDE, _SIDE = 16_000, 4, 16, 4, 224


def _ours(job: Job) -> None:
    from benchmark.with_shardloader import is_past_start
    from loader import Audio, Dataset, File, Loader, RandomCrop, RandomFlip, Video

    codecs: dict[str, Any] = {
        "speech": Audio(File("path"), sample_rate=_RATE),
        "crops": Audio(File("path"), sample_rate=_RATE, crop=_CROP_SECONDS),
        "clips": Video(File("path"), RandomCrop(_SIDE), RandomFlip(), frames=_FRAMES, stride=_STRIDE),
    }
    with Loader(
        Dataset(job.files("csv")).decode(x=codecs[job.workload]), job.batch_size, shuffle=True
    ) as loader:
        report(job, (batch["label"][batch.mask] for batch in loader.forever()), lambda: is_past_start(loader))


def _speech(path: Path) -> Any:
    return soundfile.read(path, dtype="float32")[0]


def _crop(path: Path) -> Any:
    with soundfile.SoundFile(path) as sound:
        count = _CROP_SECONDS * sound.samplerate
        sound.seek(random.randint(0, sound.frames - count))
        samples = sound.read(count, "float32")
        return soxr.resample((samples[:, 0] + samples[:, 1]) / 2, sound.samplerate, _RATE)


def _clip(path: Path) -> Any:
    """It takes the frame rate to be constant, which is so here."""
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        step, first = stream.duration // stream.frames, random.randrange(stream.frames - _FRAMES * _STRIDE)
        top, left = random.randint(0, stream.height - _SIDE), random.randint(0, stream.width - _SIDE)
        wanted, to_rgb = (
            range(first * step, (first + _FRAMES * _STRIDE) * step, _STRIDE * step),
            av.video.reformatter.VideoReformatter(),
        )
        container.seek(wanted[0], stream=stream)
        frames = itertools.islice(
            (frame for frame in container.decode(stream) if frame.pts in wanted), _FRAMES
        )
        pictures = (to_rgb.reformat(frame, format="rgb24", threads=1).to_ndarray() for frame in frames)
        clip = np.stack([picture[top : top + _SIDE, left : left + _SIDE] for picture in pictures])
    return np.ascontiguousarray(clip[:, :, ::-1]) if random.random() < 0.5 else clip


def _theirs(job: Job) -> None:
    import torch

    read = {"speech": _speech, "crops": _crop, "clips": _clip}[job.workload]
    rows = list(csv.DictReader(Path(job.folder, "list.csv").read_text().splitlines()))

    class Files:
        def __len__(self) -> int:
            return len(rows)

        def __getitem__(self, number: int) -> Any:
            return torch.from_numpy(read(Path(job.folder, rows[number]["path"]))), int(rows[number]["label"])

    def padded(items: list[Any]) -> Any:
        sounds, labels = zip(*items, strict=True)
        return torch.nn.utils.rnn.pad_sequence(sounds, batch_first=True), torch.tensor(labels)

    options = {"num_workers": int(job.variant), "persistent_workers": True}
    collate = padded if job.workload == "speech" else None
    loader = torch.utils.data.DataLoader(Files(), job.batch_size, shuffle=True, collate_fn=collate, **options)
    report(job, (labels.numpy() for _ in itertools.count() for _, labels in loader))


if __name__ == "__main__":
    job = Job.from_command_line()
    (_ours if job.variant == "ours" else _theirs)(job)
