"""SINGA's files of keys and values: DataShard and KVFile, which share a layout, and BinFile."""

from functools import partial

from workers.decoders.singa import DECODERS, bare_record_shown_by
from workers.io.content import Content
from workers.native import kernels
from workers.readers.framed import FramedContainer


def _recognises_shard(content: Content) -> bool:
    # There is no signature, but few other files open with two small 64-bit lengths just so far apart.
    value_at = 8 + int.from_bytes(content.head[:8], "little")
    value_length = content.head[value_at : value_at + 8]
    return len(value_length) == 8 and 0 < int.from_bytes(value_length, "little") < 2**31


def _recognises_binfile(content: Content) -> bool:
    return content.head.startswith((b"sg\0\0", b"sg\1\0"))


def _guess_payloads(bare_record: str, payloads: list[bytes]) -> list[str]:
    """The two bare records parse alike, so the container says which it is unless a record shows it."""
    bare_record = bare_record_shown_by(payloads) or bare_record
    names = ("record", "early_record", bare_record)
    votes = {name: sum(map(DECODERS[name].recognises, payloads)) for name in names}
    seen = [name for name, count in votes.items() if count]
    if len(seen) == 1 and 2 * votes[seen[0]] >= len(payloads):
        return seen
    return [*seen, "raw"]


SINGA = FramedContainer(
    "singa", kernels.Framing.SINGA_KV, _recognises_shard, partial(_guess_payloads, "record_proto")
)
SINGA_BINFILE = FramedContainer(
    "singa_binfile", kernels.Framing.SINGA_BIN, _recognises_binfile, partial(_guess_payloads, "image_record")
)
