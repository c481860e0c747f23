"""Gives our JPEG decoder damaged files and checkpoints, past the checksums that would keep those from it."""

import io
import random
from typing import Any

import numpy as np
from PIL import Image as Pillow

from fuzz_inputs import INPUT
from workers.native import kernels

_MOST_PIXELS = 1_000_000


def jpeg_trial(rng: random.Random) -> None:
    """With sound checkpoints the result must be libjpeg-turbo's. With others it must only stay in bounds."""
    data = _file(rng)
    checkpoints = np.zeros(rng.choice([0, 64, 512, 4096]), np.uint8)
    room = np.array([[0, len(checkpoints), 0]])
    for _ in range(4):
        _decode(data, checkpoints, room, rng, are_sound=True)
    for _ in range(4):
        damaged, copy, other_room = bytearray(data), checkpoints.copy(), room.copy()
        at = rng.randrange(len(data))
        damaged[at : at + rng.choice([0, 1, 1, 200])] = rng.randbytes(rng.choice([0, 1, 1, 3]))
        for _ in range(rng.choice([0, 1, 50]) if len(copy) else 0):
            copy[rng.randrange(max(room[0, 2], 1))] = rng.randrange(256)
        _decode(bytes(damaged), copy, other_room, rng, are_sound=False)
        other_room[0, 2] = 0
        for _ in range(2):
            _decode(bytes(damaged), copy, other_room, rng, are_sound=True)


def _file(rng: random.Random) -> bytes:
    noise = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, (rng.randint(1, 60), 30, 3), np.uint8)
    image = Pillow.fromarray(noise).resize((rng.randint(1, 150), rng.randint(1, 100)))
    image.convert(rng.choice(["RGB", "RGB", "L"])).save(
        out := io.BytesIO(),
        "JPEG",
        quality=rng.randint(1, 100),
        subsampling=rng.randrange(3),
        optimize=rng.random() < 0.5,
        restart_marker_blocks=rng.choice([0, 0, 1, 9]),
    )
    return out.getvalue()


def _decode(file: bytes, checkpoints: Any, room: Any, rng: random.Random, are_sound: bool) -> None:
    INPUT.write_bytes(file)
    data, outline = np.frombuffer(file, np.uint8).copy(), np.zeros((1, 5), np.int64)
    kernels.outline_jpegs(data, np.array([0, len(data)]), outline)
    size, channels, reduction = outline[0, :2], outline[0, 2], rng.choice([1, 1, 2, 4, 8])
    if channels not in (1, 3) or not 0 < size.prod() < _MOST_PIXELS:
        return
    reduced = -(-size // reduction)
    corner = [rng.randrange(side) for side in reduced]
    sides = [rng.randint(1, side - start) for side, start in zip(reduced, corner, strict=True)]
    view = np.array([[0, 0, 0, 0, *reduced * reduction, *reduced, *corner, *sides, 0, 0, reduction]])
    source, found = np.array([[0, len(data), *size, channels, 3]]), []
    for which in (rng.choice([kernels.Kernels.BEST, kernels.Kernels.PORTABLE]), kernels.Kernels.LIBJPEG):
        pixels, edits = np.zeros(3 * sides[0] * sides[1], np.uint8), np.zeros((1, 0, kernels.edit_size()))
        output = view, edits, pixels, kernels.Filter.NEAREST, False, 3, [0] * 4, False, pixels[:0]
        found.append((kernels.render(data, source, [output], checkpoints, room, which), pixels.tobytes()))
    if are_sound and found[0] != found[1]:
        raise AssertionError(f"{INPUT} differs from libjpeg-turbo's in the view {view.tolist()}")
