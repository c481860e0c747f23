"""Files written by the real tools, against what their own readers returned.

These differ on purpose:
- a file that is cut off is refused, where SINGA stops silently;
- an InsightFace file gives its images only, unless format="recordio" asks for every record;
- a Datum's or SINGA record's pixels and sizes are one field, `image`;
- a struct's members go by dotted names;
- ONNX's segment, which onnx refuses, is read.
"""

import hashlib
import itertools

import numpy as np
import pytest

from loader import DataError, Dataset, Field, Loader, TensorProto
from tests.reference import REFERENCE, needs_reference, reference_cases


def formats(*names):
    return reference_cases(lambda e: e["format"] in names and e["payload"] != "sequence_example")


def assert_matches(value, expected):
    if expected["dtype"] == "bytes":
        items = value if isinstance(value, list) else [value]
        assert len(items) == len(expected["values"])
        for item, described in zip(items, expected["values"], strict=True):
            assert len(item) == described["length"]
            assert (
                described.get("hex") == item.hex() or described["sha256"] == hashlib.sha256(item).hexdigest()
            )
        return
    if expected["dtype"] == "string":
        assert np.ravel(value).tolist() == expected["values"]
        return
    assert (value.dtype, value.size) == (expected["dtype"], np.prod(expected["shape"]))
    if "sha256" in expected:
        assert hashlib.sha256(value.tobytes()).hexdigest() == expected["sha256"]
    else:
        numbers = [float(number) if isinstance(number, str) else number for number in expected["values"]]
        numbers = [complex(*number) if isinstance(number, list) else number for number in numbers]
        assert value.tobytes() == np.array(numbers, value.dtype).tobytes()


def assert_record_matches(record, expected):
    expected = {name: value for name, value in expected.items() if value is not None}
    found = {name: value for name, value in record.items() if value is not None}
    if "key" in expected and "shape" in expected:  # SINGA
        image, shape = found.pop("image"), expected.pop("shape")["values"]
        if isinstance(image, np.ndarray):
            assert list(image.shape) == shape
        found |= {"data": image} if "data" in expected else {"pixel": bytes(image)}
    if "flag" in expected and "id2" in expected:  # the image header's count of labels
        assert found["label"].size == max(expected.pop("flag")["values"][0], 1)
    assert found.keys() == expected.keys()
    for name, value in found.items():
        assert_matches(value, expected[name])


@pytest.mark.parametrize(
    ("path", "expected"), formats("tfrecord", "recordio", "singa_kvfile", "singa_binfile")
)
def test_a_file_reads_as_its_own_reader_read_it(path, expected, tmp_path):
    if expected["reader_error"]:
        with pytest.raises(DataError) as caught:
            list(Dataset(path))
        assert caught.value.record == expected["record_count"]
    elif "truncated" in str(path):  # SINGA stops silently at a cut, and we don't
        with pytest.raises(DataError, match="cut off") as caught:
            len(Dataset(path))
    else:
        caught = None
    if caught:
        (tmp_path / "whole").write_bytes(path.read_bytes()[: caught.value.offset])
        path = tmp_path / "whole"

    data = Dataset(path, format="recordio" if "image_keys" in expected["extra"] else None)
    assert len(data) == expected["record_count"]
    for number, record in enumerate(expected["records"]):
        assert_record_matches(data[number], record)
    if expected["payload"] == "example" and len(data):
        data = Dataset(path, fields={name: Field(shape=(None,)) for name in data.schema})
    assert_actors_agree(data)


def same(found, value):
    if isinstance(value, np.ndarray | np.generic):
        return (found.dtype, found.shape, found.tobytes()) == (value.dtype, value.shape, value.tobytes())
    return found == value


def assert_actors_agree(data):
    with Loader(data, 8, shuffle=True, workers=2) as loader:
        for batch in itertools.islice(loader, 40):
            for row, number in enumerate(batch.index):
                for name, value in data[number].items():
                    found = batch[name][row]
                    if name in batch.lengths:
                        found = found[: batch.lengths[name][row]]
                    assert same(found, value)


@pytest.mark.parametrize(("path", "expected"), reference_cases(lambda e: "image_keys" in e["extra"]))
def test_an_insightface_file_gives_its_images_only(path, expected):
    first, stop = expected["extra"]["image_keys"]
    places = [place for key, _, place in expected["extra"]["index"] if first <= key < stop]
    for record, place in zip(Dataset(path), places, strict=True):
        assert_record_matches(record, expected["records"][place])


@pytest.mark.parametrize(("path", "expected"), formats("webdataset", "idx", "lmdb"))
def test_members_rows_and_datums_read_as_their_own_readers_read_them(path, expected):
    data = Dataset(path)
    assert len(data) == expected["record_count"]
    for record, described in zip(data, expected["records"], strict=False):
        if expected["payload"] == "datum":  # whose pixels and sizes are one field here
            image = record.pop("image")
            if described.pop("encoded", None) is None:
                record |= dict(zip(("channels", "height", "width"), np.int32(image.shape), strict=True))
            record["data"] = bytes(image)
        assert_record_matches(record, described)
    if expected["format"] == "idx":
        assert_matches(np.stack([record["data"] for record in data]), expected["extra"]["whole"])
    if len({tuple(record) for record in expected["records"]}) == 1:  # else a batch needs defaults
        assert_actors_agree(data)


def assert_value_matches(value, expected):
    if expected is None:
        assert value is None
    elif expected["dtype"] == "list":
        for item, described in zip(value, expected["values"], strict=True):
            assert_value_matches(item, described)
    elif isinstance(value, int):  # in a list with nulls
        assert [value] == expected["values"]
    else:
        assert list(np.shape(value)) == expected["shape"]
        assert_matches(value, expected)


@pytest.mark.parametrize(("path", "expected"), formats("parquet", "arrow_file", "arrow_stream"))
def test_columns_read_as_pyarrow_read_them(path, expected):
    data, types = Dataset(path), expected["extra"]["types"]
    assert (len(data), list(data.schema)) == (expected["record_count"], list(types))
    for number, described in enumerate(expected["records"]):
        for name, value in described.items():
            if types[name].startswith("struct"):  # an image's own name gives its bytes
                members = Dataset(path, fields={key: f"{name}.{key}" for key in value["fields"]})[number]
                for key, member in value["fields"].items():
                    assert_value_matches(members[key], member)
                value = value["fields"]["bytes"]
            assert_value_matches(data[number][name], value)
    if "nulls" not in path.name and "list_columns" not in path.name:  # which need defaults in a batch
        assert_actors_agree(data)


@needs_reference
def test_every_kind_of_reference_file_has_a_test_here():
    assert {case.values[1]["format"] for case in reference_cases(bool)} == {
        *("tfrecord", "recordio", "singa_kvfile", "singa_binfile", "onnx", "webdataset", "idx", "lmdb"),
        *("parquet", "arrow_file", "arrow_stream"),
    }


@pytest.mark.parametrize(
    ("path", "expected"), reference_cases(lambda e: e["format"] == "onnx" and e["records"])
)
def test_a_tensor_reads_as_onnx_read_it(path, expected):
    data = Dataset(path, fields=["name", "data_type", "tensor"])
    assert len(data) == expected["record_count"] and list(Dataset(path).schema) == ["tensor", "name"]
    for number, record in enumerate(expected["records"]):
        assert_record_matches(data[number], record)
        assert list(np.shape(data[number]["tensor"])) == record["tensor"]["shape"]
    if expected["payload"] == "tensor":
        assert_matches(TensorProto.read(path).to_numpy(), expected["records"][0]["tensor"])
    assert_actors_agree(data)


@pytest.mark.parametrize(("path", "expected"), reference_cases(lambda e: e["payload"] == "sequence_example"))
def test_a_sequence_example_reads_as_tensorflow_read_it(path, expected):
    data = Dataset(path)
    assert len(data) == expected["record_count"]
    for record, parts in zip(data, expected["records"], strict=False):
        assert_record_matches({name: record[name] for name in ("id", "labels")}, parts["context"]["fields"])
        steps = {"frames": record["frames"], "tags": record["tags"]}
        steps["words"] = np.split(record["words"], np.cumsum(record["words/step_lengths"]))[:-1]
        for name, listed in parts["feature_lists"]["fields"].items():
            for found, step in zip(steps[name], listed["values"], strict=True):
                assert_matches(found, step)
    assert_actors_agree(data)


@needs_reference
def test_the_segment_that_onnx_refuses_reads_as_a_flat_piece():
    record = Dataset(REFERENCE / "onnx/segment.pb")[0]
    assert (record["tensor"].tolist(), record["segment"].tolist()) == ([4, 5, 6, 7, 8, 9], [4, 10])
