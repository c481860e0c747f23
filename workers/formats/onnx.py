"""ONNX's `.pb` files: one TensorProto, or a SequenceProto of them. Neither has a signature."""

import itertools
from collections.abc import Iterator

from workers.decoders.descriptors import message_class
from workers.decoders.tensor_types import BY_CODE, STRING
from workers.io.content import Content
from workers.native import kernels
from workers.protocol.catalog import Index
from workers.readers.framed import FramedContainer, index_of_frames
from workers.readers.scanning import scan_whole

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_MOST_FIELDS = 200
_TYPE, _TENSORS, _OF_TENSORS = 2, 3, 1


def _outline(content: Content) -> list[tuple[int, int, int]]:
    """The first top-level fields: number, wire type, and value or length. Damage never raises."""
    data = content.whole().data if content.is_mappable else memoryview(content.head)
    return list(itertools.islice(_fields(data), _MOST_FIELDS))


def _fields(data: memoryview) -> Iterator[tuple[int, int, int]]:
    at = 0

    def varint() -> int:
        nonlocal at
        value = 0
        for shift, byte in enumerate(data[at : at + 10]):
            value |= (byte & 0x7F) << 7 * shift
            at += 1
            if byte < 0x80:
                break
        return value

    while at < len(data):
        number, wire_type = divmod(varint(), 8)
        value = varint() if wire_type in (_VARINT, _DELIMITED) else 0
        at += value if wire_type == _DELIMITED else _FIXED_SIZES.get(wire_type, 0)
        yield number, wire_type, value


def _is_sequence(content: Content) -> bool:
    # A tensor's field 3 is its segment, but a segment comes with values in later fields.
    outline = _outline(content)
    kinds = {(number, wire_type) for number, wire_type, _ in outline}
    is_of_tensors = (_TYPE, _VARINT, _OF_TENSORS) in outline
    return is_of_tensors and kinds <= {(1, _DELIMITED), (_TYPE, _VARINT), (_TENSORS, _DELIMITED)}


def _is_tensor(content: Content) -> bool:
    outline, known = _outline(content), message_class("TensorProto").DESCRIPTOR.fields_by_number
    codes = [value for number, wire_type, value in outline if (number, wire_type) == (_TYPE, _VARINT)]
    is_typed = len(codes) == 1 and (codes[0] in BY_CODE or codes[0] == STRING)
    return is_typed and all(number in known and kind in (0, 1, 2, 5) for number, kind, _ in outline)


class _OnnxContainer(FramedContainer):
    def index(self, content: Content) -> Index:
        """A message has no end but its file's, so it can't be scanned a piece at a time."""
        offsets = scan_whole(content, self.framing, self.name)
        if self is ONNX_SEQUENCE and len(offsets) == 2:
            is_empty = all(number != _TENSORS for number, _, _ in _fields(content.whole().data))
            offsets = offsets[1:] if is_empty else offsets
        return index_of_frames(offsets, content)


def _guess_payloads(payloads: list[bytes]) -> list[str]:
    return ["tensor"]


ONNX = _OnnxContainer("onnx", kernels.Framing.WHOLE_FILE, _is_tensor, _guess_payloads)
ONNX_SEQUENCE = _OnnxContainer("onnx_sequence", kernels.Framing.ONNX_SEQUENCE, _is_sequence, _guess_payloads)
