"""MXNet's RecordIO: payloads, whole or in parts, each after a magic word."""

from workers.decoders.plain import body_after_image_header, is_picture
from workers.files import OpenFile
from workers.formats.framed import FramedContainer
from workers.native import kernels

MAGIC = b"\x0a\x23\xd7\xce"


def _recognises(file: OpenFile) -> bool:
    return file.head.startswith(MAGIC)


def _guess_payloads(payloads: list[bytes]) -> list[str]:
    # Nothing marks the image header. A picture just after it is proof; room for one is not.
    bodies = [body for body in map(body_after_image_header, payloads) if body is not None]
    pictures = sum(map(is_picture, bodies))
    if pictures and 2 * (pictures + bodies.count(b"")) >= len(payloads):
        return ["image_header"]
    return ["image_header", "raw"] if pictures or 2 * len(bodies) > len(payloads) else ["raw"]


RECORDIO = FramedContainer("recordio", kernels.Framing.RECORDIO, _recognises, _guess_payloads)
