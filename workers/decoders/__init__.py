"""Decoders turn payloads into columns, whatever container they came from."""

from collections.abc import Callable

from workers.common.limits import Limits
from workers.decoders import singa
from workers.decoders.base import Decoder, Sampler
from workers.decoders.datum import DatumDecoder
from workers.decoders.example import ExampleDecoder
from workers.decoders.json_objects import JsonDecoder, json_types
from workers.decoders.plain import IMAGE_HEADER, KEY_VALUE, RAW
from workers.decoders.protobuf import own_message_decoder
from workers.decoders.sequence_example import SequenceDecoder, example_or_sequence
from workers.decoders.tensor import TensorDecoder
from workers.decoders.webdataset import MembersDecoder, members
from workers.schema.field import Field
from workers.schema.schema import JsonTypes, Members, Payload, SequenceNames

DECODERS: dict[str, Decoder] = {
    "example": ExampleDecoder(),
    "image_header": IMAGE_HEADER,
    **singa.DECODERS,
    "datum": DatumDecoder(),
    "tensor": TensorDecoder(),
    "key_value": KEY_VALUE,
    "raw": RAW,
}

# For payloads whose decoder depends on a sample, or on the fields that are asked for.
REFINERS: dict[str, Callable[[Sampler, list[Field], Limits], Payload]] = {
    "example": example_or_sequence,
    "json": json_types,
    "members": members,
}

PAYLOADS = tuple(DECODERS | REFINERS)


def decoder_of(payload: Payload) -> Decoder:
    match payload:
        case str():
            return DECODERS[payload]
        case SequenceNames():
            return SequenceDecoder(payload)
        case JsonTypes():
            return JsonDecoder(payload)
        case Members():
            return MembersDecoder(payload)
    return own_message_decoder(payload)
