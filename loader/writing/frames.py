"""Each container's framing of a payload, as its own writer does it."""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass

from workers.common.errors import DataError
from workers.formats import recordio
from workers.formats.tfrecord import masked_crc

_RECORDIO_LENGTH_BITS = 29


@dataclass(frozen=True)
class Framing:
    """`frame` takes a payload and its key, which may be empty. `payload` is the usual one."""

    suffix: str
    payload: str
    frame: Callable[[bytes, bytes], bytes]


def _tfrecord(payload: bytes, key: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return length + masked_crc(length) + payload + masked_crc(payload)


def _recordio(payload: bytes, key: bytes) -> bytes:
    if len(payload) >> _RECORDIO_LENGTH_BITS:
        raise DataError(f"has {len(payload):,} bytes, and RecordIO takes under 512 MiB. Use TFRecord.")
    # The magic word may open only a part, so the payload is split wherever it has one in such a place.
    magics = re.finditer(re.escape(recordio.MAGIC), payload)
    cuts = [found.start() for found in magics if found.start() % 4 == 0]
    flags = [1, *[2] * (len(cuts) - 1), 3] if cuts else [0]
    frames = []
    for flag, cut, stop in zip(flags, [-4, *cuts], [*cuts, len(payload)], strict=True):
        part = payload[cut + 4 : stop]
        header = recordio.MAGIC + struct.pack("<I", flag << _RECORDIO_LENGTH_BITS | len(part))
        frames.append(header + part + bytes(-len(part) % 4))
    return b"".join(frames)


def _sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def _singa_value(payload: bytes) -> bytes:
    if not payload:
        raise DataError("is empty, which SINGA's readers take for the end of the file. Leave it out.")
    return _sized(payload)


def _singa(payload: bytes, key: bytes) -> bytes:
    return _sized(key) + _singa_value(payload)


def _singa_binfile(payload: bytes, key: bytes) -> bytes:
    return (b"sg\1\0" + _sized(key) if key else b"sg\0\0") + _singa_value(payload)


FRAMINGS = {
    "tfrecord": Framing(".tfrecord", "example", _tfrecord),
    "recordio": Framing(".rec", "image_header", _recordio),
    "singa": Framing(".bin", "record_proto", _singa),
    "singa_binfile": Framing(".bin", "image_record", _singa_binfile),
}
