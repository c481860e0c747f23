"""Decoders turn payloads into columns, whatever container they came from."""

from workers.decoders import singa
from workers.decoders.base import Decoder
from workers.decoders.example import ExampleDecoder
from workers.decoders.plain import IMAGE_HEADER, RAW

DECODERS: dict[str, Decoder] = {
    "example": ExampleDecoder(),
    "image_header": IMAGE_HEADER,
    **singa.DECODERS,
    "raw": RAW,
}
