"""MXNet's RecordIO: payloads, whole or in parts, each after a magic word. And InsightFace's use of it."""

import struct
from dataclasses import replace

import numpy as np

from workers.columns.column import Numbers
from workers.decoders.plain import body_after_image_header, is_image
from workers.io.content import Content
from workers.native import kernels
from workers.protocol.catalog import Index
from workers.readers.framed import index_of_frames
from workers.readers.idx_files import IndexedContainer

MAGIC = b"\x0a\x23\xd7\xce"

# InsightFace's bookkeeping: a whole record of an image header with two labels, and no image.
_RANGE_SIZE = 40
_RANGE_START = MAGIC + struct.pack("<II", _RANGE_SIZE - 8, 2)


def _recognises(content: Content) -> bool:
    return content.head.startswith(MAGIC)


def _guess_payloads(payloads: list[bytes]) -> list[str]:
    # Nothing marks the image header. An image just after it is proof; room for one is not.
    bodies = [body for body in map(body_after_image_header, payloads) if body is not None]
    images = sum(map(is_image, bodies))
    if images and 2 * (images + bodies.count(b"")) >= len(payloads):
        return ["image_header"]
    return ["image_header", "raw"] if images or 2 * len(bodies) > len(payloads) else ["raw"]


def _listed_offsets(rows: Numbers, size: int) -> tuple[Numbers, bool]:
    """Each line has a key and an offset. Where the keys have gaps, records may have been left out."""
    keys = np.sort(rows[:, 0])
    return np.sort(rows[:, 1]), bool((np.diff(keys) == 1).all())


def _has_ranges(content: Content) -> bool:
    ends = (content.head, b"" if content.compression else content.file.tail[-_RANGE_SIZE:])
    return _recognises(content) and any(end.startswith(_RANGE_START) for end in ends)


class _InsightFace(IndexedContainer):
    def index(self, content: Content) -> Index:
        """The images only, if one of the records around them is key 0's, which says how many they are."""
        index = super().index(content)
        offsets = index.numbers
        images = np.flatnonzero(np.diff(offsets) != _RANGE_SIZE)
        if len(images) == 0 or images[-1] + 1 - images[0] != len(images):
            return index
        first, stop = int(images[0]), int(images[-1]) + 1
        for record in {0, stop, index.count - 1} - {first, stop - 1, index.count}:
            frame = content.read(int(offsets[record]), int(offsets[record + 1])).tobytes()
            if frame.startswith(_RANGE_START) and frame[-8:-4] == struct.pack("<f", len(images) + 1):
                kept = index_of_frames(offsets[first : stop + 1].copy(), content)
                return replace(kept, note=index.note, companion=index.companion)
        return index


RECORDIO = IndexedContainer(
    "recordio", kernels.Framing.RECORDIO, _recognises, _guess_payloads, _listed_offsets
)
INSIGHTFACE = _InsightFace(
    "insightface", kernels.Framing.RECORDIO, _has_ranges, _guess_payloads, _listed_offsets
)
