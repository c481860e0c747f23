"""Recovers the numbers in a file of one channel, where Pillow stretches them or ignores their sign."""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from workers.columns.column import Array

Correction: TypeAlias = Callable[[Array], Array]

_PACKED = re.compile(r"\bL;([24])R?\b")  # Pillow's names for grey pixels of 2 and 4 bits
_SAMPLE_FORMAT, _UNSIGNED, _SIGNED = 339, 1, 2


def correction(image: Any, data: bytes) -> Correction | None:
    """From Pillow's pixels to the stored numbers; None if those are the same. Call it before loading."""
    if image.mode == "L" and image.tile and (packed := _PACKED.search(str(image.tile[0][3]))):
        return lambda values: values // (255 // (2 ** int(packed[1]) - 1))
    if image.format == "TIFF":
        stored = {("L", _SIGNED): "int8", ("I", _UNSIGNED): "uint32"}
        dtype = stored.get((image.mode, image.tag_v2.get(_SAMPLE_FORMAT, (_UNSIGNED,))[0]))
        return None if dtype is None else lambda values: values.view(dtype)
    if image.format == "PPM" and image.mode in ("L", "I"):
        white, (decoder, _, _, arguments) = 255 if image.mode == "L" else 65535, image.tile[0]
        most = white if decoder == "raw" else arguments[1]
        narrow = np.min_scalar_type(white)
        return None if most == white else lambda values: np.round(values * (most / white)).astype(narrow)
    if image.format == "JPEG2000" and image.mode in ("L", "I;16"):
        _, bits, is_signed = jpeg2000_samples(data)
        spare = (8 if image.mode == "L" else 16) - bits
        if is_signed and spare >= 0:
            return lambda values: (values >> spare).astype(np.int32) - 2 ** (bits - 1)
        if spare > 0:
            return lambda values: values >> spare
    return None


def jpeg2000_samples(data: bytes) -> tuple[int, int, bool]:
    """The number of channels, and the first one's bits and whether it is signed, from the SIZ segment."""
    start = data.find(b"\xff\x4f\xff\x51")
    if start < 0 or len(data) < start + 43:
        return 0, 0, False
    return int.from_bytes(data[start + 40 : start + 42]), data[start + 42] % 128 + 1, data[start + 42] >= 128
