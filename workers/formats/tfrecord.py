"""TFRecord: each payload between its length and CRC-32C checksums."""

import numpy as np

from workers.columns.column import Numbers
from workers.decoders.example import is_example
from workers.io.content import Content
from workers.native import kernels
from workers.readers.idx_files import IndexedContainer


def masked_crc(data: bytes) -> bytes:
    crc = kernels.crc32c(np.frombuffer(data, np.uint8))
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def _recognises(content: Content) -> bool:
    return content.head[8:12] == masked_crc(content.head[:8])


def _guess_payloads(payloads: list[bytes]) -> list[str]:
    examples = sum(map(is_example, payloads))
    if examples == 0:
        return ["raw"]
    return ["example"] if 2 * examples >= len(payloads) else ["example", "raw"]


def _listed_offsets(rows: Numbers, size: int) -> tuple[Numbers, bool]:
    """DALI's index has each record's offset and size, so any that it leaves out shows as a gap."""
    starts, sizes = rows[np.argsort(rows[:, 0])].T
    return starts, np.array_equal(starts + sizes, np.append(starts[1:], size))


TFRECORD = IndexedContainer(
    "tfrecord", kernels.Framing.TFRECORD, _recognises, _guess_payloads, _listed_offsets
)
