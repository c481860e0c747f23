import gzip
import os
import random
import struct

import numpy as np
import pytest

from loader import ConfigError, DataError, Dataset, Field, Loader, LoaderError
from tests.writers import (
    JPEG,
    RECORDIO_MAGIC,
    example,
    nested,
    number,
    recordio_frame,
    singa_frame,
    singa_image,
    tfrecord_frame,
    with_image_header,
    write_frames,
    write_tfrecord,
)

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
FRAMES = {
    "tfrecord": [tfrecord_frame(example(x=[i] * 3, y=[b"abc"])) for i in range(4)],
    "recordio": [
        recordio_frame(with_image_header(JPEG[:4] + RECORDIO_MAGIC + JPEG, [i, 2])) for i in range(4)
    ],
    "singa": [singa_frame(nested(5, singa_image(PIXELS, i))) for i in range(4)],
    "singa_binfile": [b"sg\1\0" + singa_frame(singa_image(PIXELS, i)) for i in range(4)],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "no-extension"


def whole(data):
    return next(iter(Loader(data, len(data), workers=0)))


def test_split_recordio_payloads_get_their_magic_back(path):
    magic = RECORDIO_MAGIC
    payloads = [b"", magic, magic * 3, b"abcd" + magic + b"e", b"a" + magic, b"abcd" + magic, b"xyz"]
    assert whole(Dataset(write_frames(path, map(recordio_frame, payloads))))["data"] == payloads


def test_an_image_header_is_read_even_when_split(path):
    magic = int.from_bytes(RECORDIO_MAGIC, "little")
    payloads = [with_image_header(JPEG, 3.0, id=magic, id2=2**64 - 1), with_image_header(b"", [1.0, 2.0])]
    batch = whole(Dataset(write_frames(path, map(recordio_frame, payloads))))
    assert batch["data"] == [JPEG, b""]
    assert (batch["label"].tolist(), batch.lengths["label"].tolist()) == ([[3, 0], [1, 2]], [1, 2])
    assert (batch["id"].tolist(), batch["id2"].tolist()) == ([magic, 0], [2**64 - 1, 0])


def test_where_the_bytes_cannot_tell_the_error_names_the_choices(path):
    write_frames(path, [recordio_frame(with_image_header(b"\1\2\3", 7.0))])
    with pytest.raises(DataError, match="format='recordio/image_header' or format='recordio/raw'"):
        Dataset(path)[0]
    assert Dataset(path, format="recordio/image_header")[0]["label"] == 7
    assert len(Dataset(path, format="recordio/raw")[0]["data"]) == 27


def test_any_container_takes_any_payload(path):
    write_frames(path, [recordio_frame(example(x=[5]))])
    assert Dataset(path, format="recordio/example")[0] == {"x": 5}


@pytest.mark.parametrize(
    "wrap", [lambda image: image, lambda image: nested(5, image), lambda image: nested(2, image)]
)
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_singa_images_are_shaped_arrays(path, wrap, dtype):
    image = PIXELS.astype(dtype)
    frames = [
        singa_frame(wrap(singa_image(image + i, label)), b"%d" % i) for i, label in enumerate((-2, None))
    ]
    batch = whole(Dataset(write_frames(path, frames)))
    assert np.array_equal(batch["image"], [image, image + 1]) and batch["image"].dtype == dtype
    assert (batch["label"].tolist(), batch["key"]) == ([-2, 0], [b"0", b"1"])
    flat = whole(Dataset(path, fields={"image": Field(dtype="float32", shape=24)}))
    assert flat["image"][0].tolist() == list(range(24))


def test_singa_images_of_different_sizes_are_padded_on_each_axis(path):
    images = [np.ones((3, 1, 2), np.uint8), np.full((3, 2, 1), 2, np.uint8)]
    batch = whole(Dataset(write_frames(path, [singa_frame(singa_image(image)) for image in images])))
    assert batch["image"][:, 0].tolist() == [[[1, 1], [0, 0]], [[2, 0], [2, 0]]]
    assert batch.lengths["image"].tolist() == [[1, 2], [2, 1]]
    with pytest.raises(DataError, match=r"record 1.*has shape \(3, 2, 1\).*shape=\(3, None, None\)"):
        whole(Dataset(path, fields={"image": Field(shape=(3, 1, 2))}))


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (singa_image(PIXELS, shape=(5, 5)), r"24 values, but the record gives its shape as \(5, 5\)"),
        (singa_image(PIXELS, shape=(-4, -6)), "24 values, but"),
        (singa_image(PIXELS, shape=(2**16, 2**16, 2**16, 2**16, 24)), "24 values, but"),
        (singa_image(PIXELS.astype("float32")), "values in 'data'"),
        (singa_image(PIXELS[:0], shape=(0, 2**30, 2**30)), "padding 4 rows"),
        (b"\x1a\x7f", "not a well-formed protobuf"),
    ],
)
def test_a_singa_record_that_contradicts_itself_or_the_rest_raises(path, odd, message):
    write_frames(path, [singa_frame(value) for value in [singa_image(PIXELS)] * 3 + [odd]])
    with pytest.raises(DataError, match=message):
        whole(Dataset(path))


@pytest.mark.parametrize("container", FRAMES)
def test_a_file_cut_anywhere_is_refused_and_the_advice_keeps_the_rest(path, container):
    frames = FRAMES[container]
    start = len(b"".join(frames[:3]))
    for cut in range(1, len(frames[3])):
        path.write_bytes(b"".join(frames)[: start + cut])
        with pytest.raises(DataError, match=f"cut off.*truncate a copy to {start} bytes") as caught:
            len(Dataset(path))
        assert (caught.value.path, caught.value.record, caught.value.offset) == (str(path), 3, start)
    os.truncate(path, start)
    assert len(Dataset(path)) == 3


def test_every_flipped_bit_of_a_tfrecord_is_caught(path):
    frames = FRAMES["tfrecord"]
    for bit in range(8 * len(frames[2])):
        damaged = bytearray(frames[2])
        damaged[bit // 8] ^= 1 << bit % 8
        write_frames(path, [*frames[:2], damaged, frames[3]])
        with pytest.raises(DataError, match=r"record 2, .* CRC"):
            whole(Dataset(path))


@pytest.mark.parametrize(
    ("container", "frame", "message"),
    [
        ("tfrecord", tfrecord_frame(b"x", claimed_length=2**64 - 1), "length is damaged"),
        ("tfrecord", tfrecord_frame(b"x", claimed_length=2**40), "length is damaged"),
        ("tfrecord", tfrecord_frame(b"\x0a\xff\xff\xff\xff\x0f"), "not a well-formed protobuf"),
        ("recordio", RECORDIO_MAGIC + struct.pack("<I", 2**29 - 1), "length is damaged"),
        ("recordio", RECORDIO_MAGIC + struct.pack("<I", 3 << 29), "out of order"),
        ("recordio", RECORDIO_MAGIC + struct.pack("<I", 1 << 29), "out of order"),
        ("recordio", bytes(8), "magic number"),
        (
            "recordio",
            recordio_frame(struct.pack("<I", 2**32 - 1) + bytes(20)),
            "shorter than its image header",
        ),
        ("singa", struct.pack("<Q", 2**63), "length is damaged"),
        ("singa", bytes(16), "value is empty"),
        ("singa_binfile", b"sg\7\0", "magic number"),
    ],
)
def test_a_damaged_record_is_named(path, container, frame, message):
    write_frames(path, [*FRAMES[container][:3], frame, FRAMES[container][3]])
    with pytest.raises(DataError, match=rf"no-extension, record 3, byte \d+.*{message}"):
        whole(Dataset(path))


@pytest.mark.parametrize("container", FRAMES)
def test_random_damage_gives_a_loader_error_or_a_batch_and_nothing_else(path, container):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        data = bytearray(b"".join(FRAMES[container]))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([1, 1, 1, 8])] = rng.choice([rng.randbytes(1), b"\xff", b"\0"])
        path.write_bytes(data)
        try:
            whole(Dataset(path))
        except LoaderError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Some notes.\nOf no form, it seems.\n", "no known format.*'tfrecord', .*'parquet'"),
        (bytes(100), "no known format"),
        (b"\1", "no known format"),
        (gzip.compress(b"label,text", mtime=0), "no known format once read as gzip: it begins b'label"),
        (b"PK\3\4", "zip or .npz archive. Unpack it"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"<!DOCTYPE html><title>Sign in", "failed download"),
        (b"[1, 2]", "JSON array whose items aren't objects"),
        (b"\x80\x04\x95", "pickle"),
        (b"\x89PNG\r\n\x1a\n", "naming their folder"),
    ],
)
def test_a_file_in_no_known_format_is_refused(path, content, message):
    path.write_bytes(content)
    with pytest.raises(DataError, match=message):
        len(Dataset(path))


def test_a_plain_tfrecord_may_begin_like_a_gzip_file(path):
    write_tfrecord(path, [b"\xff" * 0x8B1F])
    assert path.read_bytes().startswith(b"\x1f\x8b") and len(Dataset(path)[0]["data"]) == 0x8B1F


def test_a_wrong_or_misspelt_format_is_explained(path):
    write_frames(path, FRAMES["tfrecord"])
    assert len(Dataset(path)) == 4
    with pytest.raises(DataError, match="Check that it is a recordio file"):
        len(Dataset(path, format="recordio"))
    for name, meant in (("tfrecords", "tfrecord"), ("tfrecord/examples", "tfrecord/example")):
        with pytest.raises(ConfigError, match=f"Did you mean '{meant}'"):
            Dataset(path, format=name)


def test_containers_do_not_mix(tmp_path):
    for name in ("recordio", "tfrecord"):
        write_frames(tmp_path / name, FRAMES[name])
    with pytest.raises(DataError, match=r"is a tfrecord file, but .* is recordio"):
        len(Dataset(tmp_path))


@pytest.mark.parametrize("fields", [None, ["anything"]])
def test_an_empty_file_has_no_records(path, fields):
    path.touch()
    data = Dataset(path, fields=fields)
    assert (len(data), list(data.schema), list(Loader(data, 4, workers=0))) == (0, fields or [], [])


@pytest.mark.parametrize("opening", [b"", b"sg\1\0"], ids=["DataShard or KVFile", "BinFile"])
@pytest.mark.parametrize(
    ("wrap", "dtype", "label"),
    [
        (lambda image: image, "uint8", 7),
        (lambda image: image, "float32", 7),
        (lambda image: nested(5, image), "uint8", 7),
        (lambda image: nested(2, image), "float32", 7),
        (lambda image: image + number(2, 8), "uint8", [7, 8]),
    ],
    ids=["bare", "RecordProto", "Record", "early Record", "ImageRecord"],
)
def test_every_generation_of_singa_record_is_recognised_in_every_container(
    tmp_path, opening, wrap, dtype, label
):
    image = np.arange(6, dtype=dtype).reshape(2, 3)
    record = Dataset(write_frames(tmp_path / "data", [opening + singa_frame(wrap(singa_image(image, 7)))]))[0]
    assert (record["image"].tolist(), record["image"].dtype, record["label"].tolist()) == (
        image.tolist(),
        dtype,
        label,
    )
