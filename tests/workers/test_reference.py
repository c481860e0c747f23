"""Files written by the real tools, against what their own readers returned."""

import hashlib
import json

import numpy as np
import pytest

from loader import DataError, Dataset, Field, Loader
from tests.helpers import ROOT

REFERENCE = ROOT.parent / "shared" / "reference"


def cases(readable):
    found = []
    for path in sorted(REFERENCE.rglob("*.expected.json")):
        expected = json.loads(path.read_text())
        if expected["format"] in ("tfrecord", "recordio", "singa_kvfile", "singa_binfile"):
            is_readable = (
                not expected["extra"].get("compression") and expected["payload"] != "sequence_example"
            )
            if is_readable == readable:
                found.append(
                    pytest.param(
                        path.parent / expected["file"], expected, id=str(path.relative_to(REFERENCE))
                    )
                )
    return found or [
        pytest.param(None, None, marks=pytest.mark.skip(reason="the reference files are absent"))
    ]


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
    assert (value.dtype, value.size) == (expected["dtype"], np.prod(expected["shape"]))
    if "sha256" in expected:
        assert hashlib.sha256(value.tobytes()).hexdigest() == expected["sha256"]
    else:
        numbers = [float(number) if isinstance(number, str) else number for number in expected["values"]]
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


@pytest.mark.parametrize(("path", "expected"), cases(readable=True))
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

    data = Dataset(path)
    assert len(data) == expected["record_count"]
    for number, record in enumerate(expected["records"]):
        assert_record_matches(data[number], record)
    if expected["payload"] == "example" and len(data):
        data = Dataset(path, fields={name: Field(shape=(None,)) for name in data.schema})
    assert_actors_agree(data)


def assert_actors_agree(data):
    with Loader(data, 8, shuffle=True, workers=2) as loader:
        for batch in loader:
            for row, number in enumerate(batch.index):
                for name, value in data[number].items():
                    found = batch[name][row]
                    if name in batch.lengths:
                        found = found[: batch.lengths[name][row]]
                    np.testing.assert_equal(found, value)


@pytest.mark.parametrize(("path", "expected"), cases(readable=False))
def test_what_is_not_supported_is_refused_and_not_misread(path, expected):
    with pytest.raises(DataError, match=r"compressed|SequenceExample"):
        list(Dataset(path))
