"""The native decoder against the protobuf runtime, on messages in every form that the wire allows."""

import random
import struct

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from grpc_tools import protoc

from tests.helpers import ROOT
from tests.writers import nested, number, tfrecord_frame, varint
from workers.columns.buffers import fresh
from workers.columns.column import Column
from workers.decoders.descriptors import message_class
from workers.decoders.message_table import MessageTable
from workers.native import kernels

DTYPES = {
    "int32": "i4",
    "int64": "i8",
    "uint32": "u4",
    "uint64": "u8",
    "sint32": "i4",
    "sint64": "i8",
    "bool": "?",
    "fixed32": "u4",
    "sfixed32": "i4",
    "float": "f4",
    "fixed64": "u8",
    "sfixed64": "i8",
    "double": "f8",
    "bytes": None,
}
Type = descriptor_pb2.FieldDescriptorProto
FIXED_WIDTHS = {Type.TYPE_FIXED32: 4, Type.TYPE_SFIXED32: 4, Type.TYPE_FLOAT: 4}
FIXED_WIDTHS |= {Type.TYPE_FIXED64: 8, Type.TYPE_SFIXED64: 8, Type.TYPE_DOUBLE: 8}
KEYS = ["a", "b", "", "猫"]


def compiled(folder, files, tmp_path):
    assert protoc.main(["protoc", f"-I{folder}", f"--descriptor_set_out={tmp_path}/set", *files]) == 0
    return (tmp_path / "set").read_bytes()


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """A message with every scalar type, single and repeated, at the top, nested, in a oneof and in a map."""
    folder = tmp_path_factory.mktemp("protos")
    scalars = "".join(
        f"optional {kind} one_{kind} = {2 * i + 10}; repeated {kind} many_{kind} = {2 * i + 11};"
        for i, kind in enumerate(DTYPES)
    )
    (folder / "all.proto").write_text(
        f'syntax = "proto2"; message Leaf {{ {scalars} }} message Top {{ {scalars} optional Leaf leaf = 1;'
        "oneof choice { Leaf left = 2; Leaf right = 3; int64 plain = 4; } map<string, Leaf> leaves = 300; }"
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor_pb2.FileDescriptorSet.FromString(compiled(folder, ["all.proto"], folder)).file[0])
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Top"))


def unknown_field(rng, field):
    body = rng.choice(
        [(0, varint(rng.getrandbits(64))), (1, bytes(8)), (2, b"\x02\x08\x01"), (5, bytes(4)), None]
    )
    if body is None:
        return varint(field << 3 | 3) + unknown_field(rng, 901) + varint(field << 3 | 4)
    return varint(field << 3 | body[0]) + body[1]


def scalar(rng, field):
    if field.type in FIXED_WIDTHS:
        if field.type in (Type.TYPE_FLOAT, Type.TYPE_DOUBLE):
            return struct.pack("<f" if field.type == Type.TYPE_FLOAT else "<d", rng.uniform(-9, 9))
        return rng.randbytes(FIXED_WIDTHS[field.type])
    encoded = varint(rng.getrandbits(rng.choice([1, 7, 14, 16, 31, 32, 49, 56, 57, 63, 64])))
    is_padded = len(encoded) < 10 and rng.random() < 0.1
    return encoded[:-1] + bytes([encoded[-1] | 0x80, 0]) if is_padded else encoded


def generate(rng, descriptor):
    """Fields in any order and any number of times, packed or not, among unknown ones."""
    parts = []
    messages = [field for field in descriptor.fields if field.message_type]
    for _ in range(rng.choice([0, 1, 2, 3, 6])):
        field = rng.choice(messages if messages and rng.random() < 0.5 else descriptor.fields)
        if rng.random() < 0.15:
            parts.append(unknown_field(rng, 900))
        elif field.message_type and rng.random() < 0.05:
            parts.append(number(field.number, 1))  # the wrong wire type
        elif field.message_type and field.message_type.GetOptions().map_entry:
            value = field.message_type.fields_by_name["value"].message_type
            entry = [nested(1, rng.choice(KEYS).encode()) for _ in range(rng.choice([0, 1, 1, 1, 2]))]
            entry += [nested(2, generate(rng, value)) for _ in range(rng.choice([0, 1, 1, 1, 2]))]
            parts.append(nested(field.number, b"".join(rng.sample(entry, len(entry)))))
        elif field.message_type:
            parts.append(nested(field.number, generate(rng, field.message_type)))
        elif field.type == Type.TYPE_BYTES:
            parts.append(nested(field.number, rng.randbytes(rng.choice([0, 3, 200]))))
        elif field.is_repeated and rng.random() < 0.6:
            count = rng.choice([0, 1, 5, rng.randrange(80)])
            parts.append(nested(field.number, b"".join(scalar(rng, field) for _ in range(count))))
        else:
            wire_type = {4: 5, 8: 1, None: 0}[FIXED_WIDTHS.get(field.type)]
            parts.append(varint(field.number << 3 | wire_type) + scalar(rng, field))
    return b"".join(parts)


def decode(kernel, payloads, lent=0):
    data = np.frombuffer(b"".join(map(tfrecord_frame, payloads)), np.uint8)
    table = kernels.FileTable(kernels.Framing.TFRECORD, 1)
    table.attach(0, data, kernels.scan_frames(kernels.Framing.TFRECORD, data))
    buffers = [fresh(lent) for _ in range(len(kernel.widths) + 1)]
    rows = np.arange(len(payloads))
    return [Column(*arrays) for arrays in table.decode(kernel, rows * 0, rows, buffers, False)]


def native_row(column, row, dtype):
    if dtype is None:
        return column.strings(row, row + 1)
    return column.values.view(dtype)[column.offsets[row] : column.offsets[row + 1]].tolist()


def runtime_row(message, path):
    for step in path[:-1]:
        if hasattr(message, "DESCRIPTOR"):
            message = getattr(message, step)
        elif step in message:
            message = message[step]
        else:
            return []
    if path[-1] in message.DESCRIPTOR.oneofs_by_name:
        chosen = message.WhichOneof(path[-1])
        return [message.DESCRIPTOR.fields_by_name[chosen].number] if chosen else []
    value = getattr(message, path[-1])
    if message.DESCRIPTOR.fields_by_name[path[-1]].is_repeated:
        return list(value)
    return [value] if message.HasField(path[-1]) else []


class Subject:
    def __init__(self, message, values, oneofs):
        self.message = message
        table = MessageTable(message.DESCRIPTOR)
        self.columns = [(path, table.values(*path), dtype) for path, dtype in values.items()]
        self.columns += [(path, table.chosen(*path), "u4") for path in oneofs]
        self.kernel = table.build()

    def compare(self, payloads, lent=0):
        """How many values both found."""
        columns, found = decode(self.kernel, payloads, lent), 0
        for row, payload in enumerate(payloads):
            parsed = self.message.FromString(payload)
            for path, column, dtype in self.columns:
                expected = runtime_row(parsed, path)
                assert repr(native_row(columns[column], row, dtype)) == repr(expected), (path, payload.hex())
                found += len(expected)
        return found


@pytest.fixture(params=["everything", "Example", "Record"])
def subject(request, everything):
    if request.param == "everything":
        homes = [(), ("leaf",), ("left",), ("leaves", "a"), ("leaves", "")]
        values = {
            (*home, f"{count}_{kind}"): dtype
            for home in homes
            for count in ("one", "many")
            for kind, dtype in DTYPES.items()
        }
        return Subject(everything, values | {("plain",): "i8"}, [("choice",)])
    if request.param == "Record":
        values = {
            ("image", "shape"): "i4",
            ("image", "label"): "i4",
            ("image", "pixel"): None,
            ("image", "data"): "f4",
        }
        return Subject(message_class("Record"), values, [])
    lists = {"bytes_list": None, "float_list": "f4", "int64_list": "i8"}
    features = [("features", "feature", key) for key in KEYS[1:]]
    values = {(*feature, kind, "value"): dtype for feature in features for kind, dtype in lists.items()}
    return Subject(message_class("Example"), values, [(*feature, "kind") for feature in features])


def generated(subject, rng, count):
    descriptor = subject.message.DESCRIPTOR
    payloads = (
        generate(rng, descriptor) + generate(rng, descriptor) for _ in range(count)
    )  # joined, they merge
    return [payload for payload in payloads if parses(subject, payload)]


def parses(subject, payload):
    try:
        subject.message.FromString(payload)
    except DecodeError:
        return False
    return True


@pytest.mark.parametrize("lent", [0, 300, 1 << 20])
def test_generated_messages_decode_as_the_runtime_decodes_them(subject, lent):
    payloads = generated(subject, random.Random(lent), 800)
    assert len(payloads) > 400
    assert subject.compare(payloads, lent) > 2000


def test_damaged_messages_raise_a_fault_only_where_the_runtime_does_too(subject):
    rng, faults = random.Random(1), 0
    for payload in filter(None, generated(subject, rng, 2500)):
        at = rng.randrange(len(payload))
        damaged = payload[:at] + rng.choice(
            [b"", rng.randbytes(1) + payload[at + 1 :], b"\xff" * 11 + payload[at:]]
        )
        try:
            decode(subject.kernel, [damaged])
        except kernels.Fault as fault:
            assert fault.args[0] is kernels.FaultKind.MALFORMED_MESSAGE
            assert not parses(subject, damaged), damaged.hex()
            faults += 1
    assert faults > 500


def test_packed_varints_decode_at_every_length_around_the_window():
    table = MessageTable(message_class("Int64List").DESCRIPTOR)
    table.values("value")
    rows = [[1] * lead + [last] * 3 for lead in range(140) for last in (0, 300, 2**56 - 1, 2**56, -1)]
    (column, _) = decode(table.build(), [nested(1, b"".join(map(varint, row))) for row in rows])
    assert [native_row(column, i, "i8") for i in range(len(rows))] == rows


@pytest.mark.parametrize("kind", ["int32", "int64"])
def test_long_lists_of_short_varints_decode_whatever_longer_ones_are_among_them(everything, kind):
    rng, table = random.Random(0), MessageTable(everything.DESCRIPTOR)
    number, field = table.values(f"many_{kind}"), everything.DESCRIPTOR.fields_by_name[f"many_{kind}"].number
    rows = [[rng.getrandbits(rng.choice([0, 7, 8, 14, 21, 28])) for _ in range(n)] for n in range(0, 1500, 7)]
    for row in rows[1::3]:
        row[rng.randrange(len(row))] = rng.choice([2**28, 2**31 - 1, -1])
    bodies = [b"".join(varint(value % 2**64) for value in row) for row in rows]
    payloads = [varint(field << 3 | 2) + varint(len(body)) + body for body in (*bodies, bodies[-1] + b"\x80")]
    column = decode(table.build(), payloads[:-1])[number]
    assert column.values.view(DTYPES[kind]).tolist() == [value for row in rows for value in row]
    assert column.counts.tolist() == list(map(len, rows))
    with pytest.raises(kernels.Fault):
        decode(table.build(), payloads[-1:])


def test_endlessly_nested_groups_do_not_overflow_the_stack():
    with pytest.raises(kernels.Fault):
        decode(MessageTable(message_class("Example").DESCRIPTOR).build(), [b"\x7b" * 1_000_000])


def test_the_shipped_descriptors_are_those_of_the_proto_files(tmp_path):
    files = sorted(path.name for path in (ROOT / "protos").glob("*.proto"))
    assert (
        compiled(ROOT / "protos", files, tmp_path) == (ROOT / "workers/decoders/messages.binpb").read_bytes()
    )
