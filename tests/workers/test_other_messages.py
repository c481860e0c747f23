"""A protobuf message of some other type is not taken for one that we know, though it may parse as one."""

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, struct_pb2

from loader import DataError, Dataset
from tests.writers import (
    JPEG,
    datum,
    example,
    feature,
    nested,
    number,
    sequence_example,
    singa_frame,
    singa_image,
    write_frames,
    write_lmdb,
    write_tfrecord,
)

WRITERS = {
    "tfrecord": write_tfrecord,
    "lmdb": lambda path, payloads: write_lmdb(path, [(b"%d" % i, each) for i, each in enumerate(payloads)]),
    "singa": lambda path, payloads: write_frames(path, map(singa_frame, payloads)),
}


def with_struct():
    values = struct_pb2.Struct()
    values.update({"width": 1.5, "is_new": True, "note": ""})
    return nested(1, values.SerializeToString())


def with_descriptors():
    files = descriptor_pb2.FileDescriptorSet()
    files.file.add(name="\n\x03abc", package="shop")
    return files.SerializeToString()


OTHERS = {
    "a Struct": with_struct(),
    "a set of descriptors": with_descriptors(),
    "names in a list": nested(1, nested(1, nested(1, b"alice")) + nested(1, nested(1, b"bob"))),
    "empty items in a list": nested(1, nested(1, b"") * 2),
    "a time in a header": nested(1, nested(1, nested(1, number(1, 5) + number(2, 7)))),
    "points by name": nested(1, nested(1, nested(1, b"nose") + nested(2, number(1, 3) + number(2, 4)))),
    "a second list": nested(2, nested(1, nested(1, b"alice"))),
    "an id and a name": number(1, 77) + number(2, 3) + nested(3, b"alice"),
    "an id and a body": number(1, 77) + nested(4, b"some text"),
    "three counts and a body": number(1, 7) + number(2, 1) + number(3, 9) + nested(4, b"some text..."),
    "a flagged body": number(1, 77) + nested(4, b"some text") + number(7, 1),
    "a kind and tags": number(1, 77) + number(2, 8) + nested(6, b"red") + nested(6, b"old"),
    "a kind and a blob": number(1, 77) + number(2, 2) + nested(9, b"blob"),
    "a zero, a kind and a name": number(1, 0) + number(2, 1) + nested(4, b"name"),
    "a kind and a map": number(2, 1) + nested(13, nested(1, b"colour") + nested(2, b"red")),
    "a person in field 5": nested(5, nested(3, b"alice") + number(9, 1)),
    "a person in field 2": nested(2, number(1, 77) + nested(3, b"alice")),
}


@pytest.mark.parametrize("container", WRITERS)
@pytest.mark.parametrize("name", OTHERS)
def test_another_message_is_read_as_its_bytes(tmp_path, container, name):
    data = Dataset(WRITERS[container](tmp_path / "data", [OTHERS[name]] * 3))
    assert set(data.schema) <= {"data", "key"} and data[2]["data"] == OTHERS[name]


@pytest.mark.parametrize(
    "message",
    [
        *(OTHERS[name] for name in ("an id and a name", "a kind and a map")),
        nested(1, b"alice") + number(2, 1) + nested(3, nested(1, b"street") + nested(2, b"town")),
        number(1, 77) + number(2, 1) + number(4, 9),
        number(1, 77) + number(2, 1) + nested(8, b"alice"),
    ],
)
def test_a_file_of_another_message_is_not_taken_for_onnx(tmp_path, message):
    (tmp_path / "other.pb").write_bytes(message)
    with pytest.raises(DataError, match="is in no known format"):
        Dataset(tmp_path / "other.pb")[0]


PIXELS = np.arange(6, dtype=np.uint8).reshape(1, 2, 3)
EXTENDED = nested(1, nested(1, nested(1, b"id") + nested(2, feature([1]) + number(9, 1))))


@pytest.mark.parametrize(
    ("container", "payload", "name"),
    [
        ("tfrecord", example(id=[]), "id"),
        ("tfrecord", example(id=None), "id"),
        ("tfrecord", example(**{"\x01": [1]}), "\x01"),
        ("tfrecord", EXTENDED, "id"),
        ("tfrecord", sequence_example({}, steps=[]), "steps"),
        ("tfrecord", sequence_example({}, steps=[None, [1]]), "steps"),
        ("lmdb", datum(PIXELS), "image"),
        ("lmdb", datum(PIXELS.astype(np.float32)), "image"),
        ("lmdb", datum(encoded=b"P5 1 1 255 a"), "image"),
        ("lmdb", number(1, 3) + number(2, 9) + number(3, 9) + datum(encoded=b"P5 1 1 255 a"), "image"),
        ("lmdb", number(1, 3) + datum(encoded=JPEG), "image"),
        ("singa", singa_image(PIXELS, shape=()), "image"),
        ("singa", singa_image(np.frombuffer(JPEG, np.uint8), shape=(3, 9, 9)), "image"),
    ],
)
def test_an_unusual_message_of_ours_is_still_detected(tmp_path, container, payload, name):
    assert name in Dataset(WRITERS[container](tmp_path / "data", [payload] * 3)).schema
