"""TFRecord: each payload between its length and CRC-32C checksums."""

import numpy as np

from workers.decoders.example import is_example
from workers.files import OpenFile
from workers.formats.framed import FramedContainer
from workers.native import kernels


def masked_crc(data: bytes) -> bytes:
    crc = kernels.crc32c(np.frombuffer(data, np.uint8))
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def _recognises(file: OpenFile) -> bool:
    return file.head[8:12] == masked_crc(file.head[:8])


def _guess_payloads(payloads: list[bytes]) -> list[str]:
    examples = sum(map(is_example, payloads))
    if examples == 0:
        return ["raw"]
    return ["example"] if 2 * examples >= len(payloads) else ["example", "raw"]


TFRECORD = FramedContainer("tfrecord", kernels.Framing.TFRECORD, _recognises, _guess_payloads)
