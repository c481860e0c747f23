import gc
import itertools
import os
import resource

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loader import ConfigError, DataError, Dataset, StateError, TensorProto, Writer
from tests.helpers import python_command, start
from tests.reference import reference_cases
from tests.writers import JPEG, RECORDIO_MAGIC, recordio_frame, singa_frame, tfrecord_frame


def written(path, records, **options):
    with Writer(path, **options) as writer:
        writer.write_all(records)
    return writer


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def plain(record):
    return {
        name: np.asarray(value).tolist() if hasattr(value, "dtype") else value
        for name, value in record.items()
    }


def is_rewritable(expected):
    is_whole = not expected["reader_error"] and "lacks" not in expected["notes"]
    is_framed = expected["format"] in ("tfrecord", "recordio", "singa_kvfile", "singa_binfile")
    # No writer that we follow splits records as this one does.
    return (
        is_framed
        and is_whole
        and not expected["extra"].get("compression")
        and "split" not in expected["file"]
    )


@pytest.mark.parametrize(("path", "expected"), reference_cases(is_rewritable))
def test_rewriting_a_file_gives_the_bytes_of_its_own_writer(path, expected, tmp_path):
    container = expected["format"].removesuffix("_kvfile")
    payload = {"irheader": "image_header", "record_early": "early_record"}.get(
        expected["payload"], expected["payload"]
    )
    if container == "tfrecord":  # TensorFlow writes features in no fixed order
        payload = "raw"
    keys = {place: key for key, _, place in expected["extra"].get("index") or []}
    with Writer(tmp_path / "copy.rec", format=f"{container}/{payload}") as writer:
        for number, record in enumerate(Dataset(path, format=f"{container}/{payload}")):
            if isinstance(record.get("image"), bytes):
                record["shape"] = expected["records"][number]["shape"]["values"]
            if payload == "image_header" and (
                number >= 64 or expected["records"][number]["flag"]["values"] == [0]
            ):
                record["label"] = record["label"].item()
            writer.write(record, key=keys.get(number))
    assert (tmp_path / "copy.rec").read_bytes() == path.read_bytes()
    if keys:
        assert (tmp_path / "copy.idx").read_bytes() == path.with_suffix(".idx").read_bytes()


@given(
    st.lists(st.lists(st.sampled_from([RECORDIO_MAGIC, b"a", b"abc"]), min_size=1).map(b"".join), max_size=4)
)
def test_frames_equal_those_written_by_hand(tmp_path, payloads):
    framers = {
        "tfrecord": tfrecord_frame,
        "recordio": recordio_frame,
        "singa": lambda p: singa_frame(p, b"k"),
    }
    for container, frame in framers.items():
        with Writer(tmp_path / "data", format=container, overwrite=True) as writer:
            for payload in payloads:
                writer.write(payload, key="k" if container == "singa" else None)
        assert (tmp_path / "data").read_bytes() == b"".join(map(frame, payloads))


def test_an_example_has_the_bytes_of_tensorflows_deterministic_serialiser(tmp_path):
    record = {"b": [1, -1], "a": 0.5, "c": ["é", b"\0"], "absent": None, "e": np.zeros(0, int), "d": True}
    written(tmp_path / "data", [record])
    assert Dataset(tmp_path / "data", format="tfrecord/raw")[0]["data"].hex() == (
        "0a4a0a0d0a0161120812060a040000003f0a140a0162120f1a0d0a0b01ffffffffffffffffff010a0e0a016312"
        "090a070a02c3a90a01000a0a0a016412051a030a01010a070a016512021a00"
    )


IMAGE = np.arange(6, dtype=np.uint8).reshape(2, 3)


@pytest.mark.parametrize(
    ("format", "record", "added"),
    [
        ("tfrecord", {"x": [1, 2**63 - 1], "y": 0.25, "z": [b"", b"b"]}, {}),
        ("recordio", {"data": JPEG, "label": [1.0, 2.0]}, {"id": 4, "id2": 0}),
        ("singa", {"image": IMAGE / 2, "label": -3}, {"key": b"00000004"}),
        ("singa/record", {"image": IMAGE, "label": 3, "key": b"mine"}, {}),
        ("singa/early_record", {"image": IMAGE}, {"label": 0, "key": b"00000004"}),
        ("singa_binfile", {"image": JPEG, "label": [1, 2], "key": b""}, {}),
        ("recordio/tensor", {"tensor": IMAGE.astype(ml_dtypes.bfloat16), "name": "naïve"}, {}),
    ],
)
def test_shards_are_recognised_and_read_back(tmp_path, format, record, added):
    writer = written(tmp_path / "out", [record] * 5, format=format, shard_records=2)
    data = Dataset(tmp_path / "out")
    assert (len(data), writer.count, plain(data[4])) == (5, 5, plain(record) | added)
    assert [len(Dataset(path)) for path in writer.paths] == [2, 2, 1]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_shards_keep_under_their_size_and_each_has_its_index(tmp_path):
    written(
        tmp_path / "out", [bytes(size) for size in (42, 40, 500, 8)], format="recordio", shard_size="100B"
    )
    assert listing(tmp_path / "out") == [
        f"part-0000{n}-of-00003.{kind}" for n in range(3) for kind in ("idx", "rec")
    ]
    indexes = [path.read_text() for path in sorted(tmp_path.glob("out/*.idx"))]
    assert indexes == ["0\t0\n1\t52\n", "2\t0\n", "3\t0\n"]


def test_messages_are_stored_as_they_are_and_the_suffix_suggests_the_format(tmp_path):
    tensor = TensorProto.from_numpy(IMAGE, "x")
    assert written(tmp_path / "x.REC", [tensor, tensor._message]).format == "recordio/image_header"
    assert [record["tensor"].tolist() for record in Dataset(tmp_path / "x.REC")] == [IMAGE.tolist()] * 2
    assert written(tmp_path / "shard/shard.dat", []).format == "singa/record"


@pytest.mark.parametrize(
    ("format", "record", "message"),
    [
        ("tfrecord", {"x": np.uint64(2**63)}, "field 'x': 9223372036854775808 does not fit in int64"),
        ("tfrecord", {"x": [-1, 2**63 + 1]}, "No one type holds 9223372036854775809"),
        ("tfrecord", {"x": 1e300}, "does not fit in float32"),
        ("tfrecord", {"x": [[1], [1, 2]]}, "Give an array of numbers"),
        ("tfrecord", {"x": ["a", 1]}, "has a int where bytes belong"),
        ("tfrecord", {"x": [1, "a"]}, "Give an array of numbers"),
        ("tfrecord", "text", "Give a dict"),
        ("recordio", {"data": b"", "label": 2**24 + 1}, "does not fit in float32"),
        ("recordio", {"data": b"", "labels": 1}, "has no place in this format. Did you mean 'label'"),
        ("recordio", {"label": 1}, "field 'data': is missing"),
        ("singa", {"image": [256]}, "256 does not fit in uint8"),
        ("singa", {"image": IMAGE, "label": [1, 2]}, "has 2 values"),
        ("singa", b"", "take for the end of the file"),
    ],
)
def test_a_record_that_would_change_is_refused_and_the_writer_goes_on(tmp_path, format, record, message):
    with Writer(tmp_path / "out", format=format) as writer:
        writer.write(b"first")
        with pytest.raises(DataError, match=f"out, record 1.*{message}"):
            writer.write(record)
        writer.write(b"second")
    assert [r["data"] for r in Dataset(tmp_path / "out", format=f"{format}/raw")] == [b"first", b"second"]


def test_a_feature_keeps_one_type_so_that_the_file_can_be_read(tmp_path):
    with pytest.raises(DataError, match=r"record 2, field 'x': would be a int64_list, but .* float_list"):
        written(tmp_path / "out", [{"x": 0.5}, {"x": []}, {"x": 1}])


@pytest.mark.parametrize("options", [{}, {"shard_records": 10}])
def test_an_interrupted_write_leaves_what_was_there_and_nothing_that_reads(tmp_path, options):
    written(tmp_path / "out", [b"old"], format="recordio", **options)
    before = listing(tmp_path)
    script = f"""
        import sys
        from loader import Writer
        writer = Writer(sys.argv[1], format="recordio", overwrite=True, **{options})
        writer.write_all([bytes(65536)] * 25)
        print(flush=True)
        sys.stdin.read()
    """
    process = start(python_command(script, tmp_path / "out"))
    try:
        assert process.stdout.readline() == "\n"
        with pytest.raises(ConfigError, match="being written by another writer"):
            Writer(tmp_path / "out")
    finally:
        process.kill()
        process.communicate()
    assert list(Dataset(tmp_path, format="recordio/raw")) == [{"data": b"old"}]
    remains = [path for path in tmp_path.glob(".out.partial/new/*") if path.suffix != ".idx"]
    assert len(remains) == (3 if options else 1)
    for path in remains:
        with pytest.raises(DataError):
            len(Dataset(path))

    with pytest.raises(KeyboardInterrupt), Writer(tmp_path / "out", overwrite=True, **options) as writer:
        writer.write(b"new")
        raise KeyboardInterrupt
    assert listing(tmp_path) == before
    written(tmp_path / "out", [b"new"], format="recordio", overwrite=True, **options)
    assert (
        list(Dataset(tmp_path, format="recordio/raw")) == [{"data": b"new"}] and listing(tmp_path) == before
    )


@pytest.mark.parametrize("options", [{}, {"shard_records": 1}])
def test_a_replacement_cut_off_at_any_rename_gives_the_old_or_the_new(tmp_path, monkeypatch, options):
    def contents():
        return {name: (tmp_path / name).read_bytes() for name in listing(tmp_path)}

    def failing(rename):
        def rename_or_fail(*arguments):
            if next(calls) == 0:
                raise KeyboardInterrupt
            return rename(*arguments)

        return rename_or_fail

    written(tmp_path / "out.rec", [b"old"], **options)
    old = contents()
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    for attempt in itertools.count():
        calls = itertools.count(-attempt)
        try:
            written(tmp_path / "out.rec", [b"new"] * 2, overwrite=True, **options)
            break
        except KeyboardInterrupt:
            assert contents() == old
    monkeypatch.undo()
    assert attempt >= 4 and len(Dataset(tmp_path, format="recordio/raw")) == 2


def test_a_full_disk_is_explained_and_leaves_nothing(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    writer = Writer(tmp_path / "out")
    resource.setrlimit(resource.RLIMIT_FSIZE, (100 << 20, limits[1]))
    try:
        with pytest.raises(DataError, match=r"out: can't be written: .* free space"):
            writer.write_all([bytes(1 << 20)] * 101)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(StateError, match="has failed, and wrote nothing"):
        writer.close()
    assert not list(tmp_path.iterdir())


def test_a_writer_that_is_never_closed_says_so(tmp_path):
    with pytest.warns(UserWarning, match="never closed"):
        Writer(tmp_path / "out").write(b"lost")
        gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("shards/part-00000-of-00001.tfrecord", {}, "already exists"),
        ("shards", {"shard_records": 1}, "not empty"),
        ("shards", {"overwrite": True}, "is a folder"),
        ("mine", {"shard_records": 1, "overwrite": True}, "holds 'notes.txt', which is not a shard"),
        ("mine/notes.txt", {"shard_records": 1, "overwrite": True}, "is a file"),
        ("new", {"format": "onnx"}, "TensorProto.write"),
        ("new", {"shard_size": "big"}, "shard_size is 'big'"),
        ("new.idx", {"format": "recordio"}, "its own index"),
    ],
)
def test_nothing_is_replaced_unasked(tmp_path, name, options, message):
    written(tmp_path / "shards", [b"old"], shard_records=1)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    before = listing(tmp_path)
    with pytest.raises(ConfigError, match=message):
        Writer(tmp_path / name, **options)
    assert listing(tmp_path) == before
