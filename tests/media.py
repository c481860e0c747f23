"""Sounds and videos from the real writers, and what the real readers give for them."""

import io
import json
from fractions import Fraction

import av
import numpy as np
import soundfile

from tests.images import encoded


def tone(seconds, rate=16_000, channels=1, seed=0):
    """Never the same twice, so that a wrong offset shows."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    pitch = 200 + 50 * seed + 90 * np.arange(channels) + 150 * time
    return (0.4 * np.sin(2 * np.pi * pitch * time)).astype(np.float32)


def sound_file(samples, rate=16_000, format="FLAC", subtype=None):
    soundfile.write(out := io.BytesIO(), samples, rate, subtype, format=format)
    return out.getvalue()


def samples_of(data):
    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0]


def moving_scene(number, height=48, width=64):
    y, x = np.mgrid[:height, :width]
    channels = [(x + 2 * number) * 4, (y + number) * 5, np.full_like(x, number * 3)]
    return (np.stack(channels, axis=2) % 256).astype(np.uint8)


def video_file(
    count=40,
    format="mp4",
    codec="libx264",
    times=None,
    size=(48, 64),
    muxing=None,
    scene=moving_scene,
    **options,
):
    with av.open(out := io.BytesIO(), "w", format, container_options=muxing or {}) as container:
        stream = container.add_stream(codec, 25, options={"g": "12", "sc_threshold": "0"} | options)
        stream.height, stream.width = size
        for number, time in enumerate(times or range(count)):
            frame = av.VideoFrame.from_ndarray(scene(number, *size), "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return out.getvalue()


def frames_of(data):
    """By a full decode."""
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def write_speech(folder, count=8):
    """A NeMo manifest whose words each have their own pitch."""
    lines = []
    for n in range(count):
        (folder / f"{n}.flac").write_bytes(sound_file(tone(seconds := 0.3 + n % 5 / 10, seed=9 * (n % 2))))
        lines.append(
            json.dumps({"audio_filepath": f"{n}.flac", "duration": seconds, "text": ("no", "yes")[n % 2]})
        )
    (folder / "manifest.json").write_text("\n".join(lines))
    return folder / "manifest.json"


def write_coco(path, images, count=8):
    """Each photo is dark, with one bright box."""
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "box"}]}
    for folder in (path.parent, images):
        folder.mkdir(parents=True, exist_ok=True)
    for n in range(count):
        pixels, (x, y, side) = np.zeros((64, 80, 3), np.uint8), (10 + n * 7 % 40, 8 + n * 5 % 24, 12 + n % 16)
        pixels[y : y + side, x : x + side] = 200
        (images / f"{n}.jpg").write_bytes(encoded(pixels))
        coco["images"].append({"id": n, "file_name": f"{n}.jpg"})
        coco["annotations"].append({"id": n, "image_id": n, "category_id": 1, "bbox": [x, y, side, side]})
    path.write_text(json.dumps(coco))
    return path
