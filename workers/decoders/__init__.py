"""Decoders turn payloads into columns, whatever container they came from."""

from workers.decoders import singa
from workers.decoders.base import Decoder
from workers.decoders.example import ExampleDecoder
from workers.decoders.own_message import own_message_decoder
from workers.decoders.plain import IMAGE_HEADER, RAW
from workers.decoders.sequence_example import SequenceDecoder
from workers.decoders.tensor import TensorDecoder
from workers.messages import Payload, SequenceNames

DECODERS: dict[str, Decoder] = {
    "example": ExampleDecoder(),
    "image_header": IMAGE_HEADER,
    **singa.DECODERS,
    "tensor": TensorDecoder(),
    "raw": RAW,
}


def decoder_of(payload: Payload) -> Decoder:
    if isinstance(payload, SequenceNames):
        return SequenceDecoder(payload)
    return DECODERS[payload] if isinstance(payload, str) else own_message_decoder(payload)
