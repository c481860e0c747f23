"""ONNX's `.pb` files: one TensorProto, or a SequenceProto of them. Neither has a signature."""

import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

from workers.decoders.descriptors import message_class
from workers.decoders.tensor_types import BY_CODE, EXTERNAL, STRING
from workers.io.content import Content
from workers.io.files import SAMPLE_BYTES
from workers.native import kernels
from workers.protocol.catalog import Index
from workers.readers.framed import FramedContainer, index_of_frames
from workers.readers.scanning import scan_whole

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_MOST_FIELDS = 200
_DIMS, _TYPE, _TENSORS, _RAW_DATA, _LOCATION = 1, 2, 3, 9, 14
_OF_TENSORS = 1


_Outline: TypeAlias = list[tuple[int, int, memoryview | int]]


def _outline(data: memoryview) -> _Outline:
    """The first fields: number, wire type, and the value or its bytes. Damage never raises."""
    return list(itertools.islice(_fields(data), _MOST_FIELDS))


def _start_of(content: Content) -> memoryview:
    return content.whole().data if content.is_mappable else memoryview(content.head)


def _fields(data: memoryview) -> Iterator[tuple[int, int, memoryview | int]]:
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
        yield number, wire_type, data[at : at + value] if wire_type == _DELIMITED else value
        at += value if wire_type == _DELIMITED else _FIXED_SIZES.get(wire_type, 0)


def _is_sequence(content: Content) -> bool:
    # A tensor's field 3 is its segment, but a segment comes with values in later fields.
    outline = _outline(_start_of(content))
    kinds = {(number, wire_type) for number, wire_type, _ in outline}
    is_of_tensors = (_TYPE, _VARINT, _OF_TENSORS) in outline
    if not is_of_tensors or not kinds <= {(1, _DELIMITED), (_TYPE, _VARINT), (_TENSORS, _DELIMITED)}:
        return False
    tensors = [value for number, _, value in outline if number == _TENSORS and isinstance(value, memoryview)]
    return not tensors or any(_has_a_tensors_fields(_outline(each)) for each in tensors)


def _is_tensor(content: Content) -> bool:
    data = _start_of(content)
    outline = _outline(data)
    is_all = len(outline) < _MOST_FIELDS and (content.is_mappable or len(data) < SAMPLE_BYTES)
    return _has_a_tensors_fields(outline) and (not is_all or _has_values(outline))


def _has_a_tensors_fields(outline: _Outline) -> bool:
    known = message_class("TensorProto").DESCRIPTOR.fields_by_number
    return _type_of(outline) is not None and all(
        number in known and wire_type in _wire_types(known[number]) for number, wire_type, _ in outline
    )


def _type_of(outline: _Outline) -> int | None:
    codes = [value for number, _, value in outline if number == _TYPE and isinstance(value, int)]
    return codes[0] if len(codes) == 1 and (codes[0] in BY_CODE or codes[0] == STRING) else None


def _wire_types(field: Any) -> set[int]:
    if field.type in (field.TYPE_BYTES, field.TYPE_STRING, field.TYPE_MESSAGE):
        return {_DELIMITED}
    single = {field.TYPE_FLOAT: 5, field.TYPE_DOUBLE: 1}.get(field.type, _VARINT)
    return {single, _DELIMITED} if field.is_repeated else {single}


def _has_values(outline: _Outline) -> bool:
    """Or has no need of any. Whether they fit its dims is left to the decoder, which says what is wrong."""
    kind, fields = BY_CODE.get(_type_of(outline) or 0), message_class("TensorProto").DESCRIPTOR.fields_by_name
    homes = {_RAW_DATA, fields[kind.field if kind else "string_data"].number}
    dims = [value for number, _, value in outline if number == _DIMS]
    is_empty = any(0 in each if isinstance(each, memoryview) else each == 0 for each in dims)
    return is_empty or (_LOCATION, _VARINT, EXTERNAL) in outline or any(each[0] in homes for each in outline)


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
