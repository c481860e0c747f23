"""A user's own message, compiled by protoc, against the protobuf runtime."""

import importlib.util
import pickle
import random
import sys

import numpy as np
import pytest

from loader import ConfigError, DataError, Dataset, Field, Loader
from tests.helpers import run
from tests.writers import example, nested, number, recordio_frame, write_frames, write_tfrecord

PROTO = """
syntax = "proto3";
package shop;
import "google/protobuf/timestamp.proto";

message Photo {
  enum Kind { NONE = 0; DAY = 1; NIGHT = 2; }
  message Point { sint32 x = 1; repeated fixed64 marks = 2; }
  message Box { float score = 1; string label = 2; Point corner = 3; repeated Point path = 4; }
  uint64 id = 1;
  Kind kind = 2;
  bool is_sold = 3;
  bytes pixels = 4;
  repeated double weights = 5;
  repeated Box boxes = 6;
  map<string, int32> counts = 7;
  google.protobuf.Timestamp taken = 8;
  optional sint64 price = 9;
  repeated Photo similar = 10;
}
"""


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proto")
    (folder / "photo.proto").write_text(PROTO)
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "photo.proto"]
    run([*protoc, "--python_out=.", "--include_imports", "--descriptor_set_out=photo.binpb"], cwd=folder)
    run([*protoc, "--descriptor_set_out=no-imports.binpb"], cwd=folder)
    return folder


@pytest.fixture(scope="module")
def photo_class(compiled):
    """From a module that no worker can import."""
    spec = importlib.util.spec_from_file_location("photo_pb2", compiled / "photo_pb2.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Photo


@pytest.fixture(scope="module")
def photos(photo_class):
    rng = random.Random(0)

    def some(make):
        return [make() for _ in range(rng.randrange(4))]

    def point():
        return {"x": rng.randint(-2, 2), "marks": some(lambda: rng.choice([0, 2**64 - 1]))}

    def box():
        parts = {
            "score": rng.choice([0, 0.5]),
            "label": rng.choice(["", "猫"]),
            "corner": point(),
            "path": some(point),
        }
        return {name: value for name, value in parts.items() if rng.random() < 0.8}

    return [
        photo_class(
            id=i * 2**57,
            kind=i % 3,
            is_sold=i % 2,
            pixels=bytes(i % 4),
            weights=some(rng.random),
            boxes=some(box),
            counts={"a.b": i} if i % 2 else {},
            taken={"seconds": -i} if i % 5 else None,
            price=i if i != 7 else None,
            similar=some(lambda: {"id": 1}),
        )
        for i in range(60)
    ]


@pytest.fixture(scope="module")
def path(compiled, photos):
    return write_frames(
        compiled / "photos.rec", [recordio_frame(photo.SerializeToString()) for photo in photos]
    )


def as_the_runtime_reads(photo):
    points = [point for box in photo.boxes for point in box.path]
    return {
        "id": photo.id,
        "kind": photo.kind,
        "is_sold": photo.is_sold,
        "pixels": photo.pixels,
        "weights": list(photo.weights),
        "boxes.score": [box.score for box in photo.boxes],
        "boxes.label": [box.label for box in photo.boxes],
        "boxes.corner.x": [box.corner.x for box in photo.boxes],
        "boxes.corner.marks": [mark for box in photo.boxes for mark in box.corner.marks],
        "boxes.path.x": [point.x for point in points],
        "boxes.path.marks": [mark for point in points for mark in point.marks],
        "counts.key": list(photo.counts),
        "counts.value": list(photo.counts.values()),
        "taken.seconds": photo.taken.seconds,
        "taken.nanos": 0,
        "price": photo.price if photo.HasField("price") else None,
        "similar": [other.SerializeToString() for other in photo.similar],
    }


def plain(value):
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def test_every_field_reads_as_the_runtime_reads_it(path, photos, photo_class, compiled):
    for given in (
        {"message": photo_class},
        {"message": "shop.Photo", "descriptors": compiled / "photo.binpb"},
    ):
        data = pickle.loads(pickle.dumps(Dataset(path, **given)))
        assert [{n: plain(v) for n, v in record.items()} for record in data] == list(
            map(as_the_runtime_reads, photos)
        )
    assert [str(data.schema[name].dtype) for name in ("id", "is_sold", "boxes.score")] == [
        "uint64",
        "bool",
        "float32",
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_pad_nested_lists_and_mark_what_was_not_set(path, photos, photo_class, workers):
    fields = {"x": Field("boxes.corner.x", pad=9), "label": "boxes.label", "price": Field(default=-1)}
    data = Dataset(path, message=photo_class, fields=fields | {"count": Field("counts[a.b]", default=-1)})
    with Loader(data, 20, shuffle=True, workers=workers) as loader:
        for batch in loader:
            for row, i in enumerate(batch.index):
                expected = as_the_runtime_reads(photos[i])
                assert batch["x"][row].tolist() == (expected["boxes.corner.x"] + [9] * 3)[:3]
                assert batch["label"][row] == expected["boxes.label"]
                assert (batch["price"][row], batch.valid["price"][row]) == (
                    (-1, False) if i == 7 else (i, True)
                )
                assert batch["count"][row] == (i if i % 2 else -1)
    with pytest.raises(DataError, match=r"record 7, .*'price': is missing. Give it a default"):
        list(Loader(Dataset(path, message=photo_class), 20, workers=workers))


def test_damage_inside_a_repeated_message_names_its_record(tmp_path, photos, photo_class):
    payloads = [photo.SerializeToString() for photo in photos[:6]]
    payloads[4] += nested(6, nested(4, b"\x08"))
    data = Dataset(write_tfrecord(tmp_path / "data", payloads), message=photo_class, fields=["boxes.path.x"])
    with pytest.raises(DataError, match=r"record 4, .*not well formed"):
        list(Loader(data, 6, workers=0))


def test_a_config_names_the_message_and_its_descriptors(path, compiled):
    dataset = "{files: photos.rec, message: shop.Photo, descriptors: photo.binpb, fields: [kind]}"
    (compiled / "config.yaml").write_text(f"dataset: {dataset}\nbatch_size: 4")
    assert next(iter(Loader.from_config(compiled / "config.yaml", workers=0)))["kind"].tolist() == [
        0,
        1,
        2,
        0,
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"message": "Photo"}, "don't define. Did you mean 'shop.Photo'"),
        ({"descriptors": None}, "full name together with descriptors="),
        ({"descriptors": "photo.proto"}, "is not a descriptor set. Make one with `protoc"),
        ({"descriptors": "absent"}, "can't be read"),
        ({"descriptors": "no-imports.binpb"}, "lacks 'google/protobuf/timestamp.proto'"),
        ({"format": "recordio/raw"}, "Give 'recordio'"),
        ({"fields": ["boxes.corner.y"]}, "Did you mean 'boxes.corner.x'"),
        ({"fields": ["id[3]"]}, r"no field 'id\[3\]'"),
        ({"fields": ["taken", "taken.seconds"]}, "both whole and in part"),
    ],
)
def test_a_mistake_is_explained(path, compiled, monkeypatch, options, message):
    monkeypatch.chdir(compiled)
    with pytest.raises(ConfigError, match=message):
        Dataset(path, **{"message": "shop.Photo", "descriptors": "photo.binpb"} | options)[0]


def test_records_of_another_message_are_not_read_as_defaults(tmp_path, photo_class):
    with pytest.raises(ConfigError, match=r"None of the sampled records is a shop\.Photo"):
        Dataset(write_tfrecord(tmp_path / "data", [example(id=[1])]), message=photo_class)[0]


def test_proto2_defaults_oneofs_and_groups(tmp_path):
    (tmp_path / "old.proto").write_text("""
        syntax = "proto2";
        message Old {
          optional string unit = 1 [default = "kg"];
          optional float scale = 2 [default = 1.5];
          oneof size { int32 count = 3; string word = 4; }
          optional group Extra = 5 { optional int32 x = 6; }
        }
    """)
    run([sys.executable, "-m", "grpc_tools.protoc", "-I.", "old.proto", "-oold.binpb"], cwd=tmp_path)
    path = write_tfrecord(
        tmp_path / "data", [number(3, 7) + nested(4, b"last"), nested(1, b"") + number(3, 0)]
    )
    given = {"message": "Old", "descriptors": (tmp_path / "old.binpb").read_bytes()}
    assert list(Dataset(path, fields=["unit", "scale", "count", "word"], **given)) == [
        {"unit": "kg", "scale": 1.5, "count": None, "word": "last"},
        {"unit": "", "scale": 1.5, "count": 0, "word": None},
    ]
    with pytest.raises(ConfigError, match="'extra' is a protobuf group"):
        Dataset(path, **given)[0]
