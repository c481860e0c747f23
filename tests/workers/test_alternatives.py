"""Sources such as "jpg;png"."""

import gzip
import io

import numpy as np
import PIL.Image
import pytest

from loader import ConfigError, DataError, Dataset, Field, Image, Loader
from tests.writers import npy_bytes, tar_bytes


@pytest.fixture
def written(tmp_path):
    def write(members, **fields):
        (tmp_path / "t").write_bytes(tar_bytes(members.items()))
        return Dataset(tmp_path / "t", fields=fields)

    return write


def picture(grey, format):
    PIL.Image.new("RGB", (8, 8), (grey,) * 3).save(out := io.BytesIO(), format)
    return out.getvalue()


def test_an_image_is_the_first_member_that_a_sample_has(written):
    members = {"0.jpg": picture(40, "JPEG"), "1.png": picture(80, "PNG")}
    members |= {"2.png": picture(120, "PNG"), "2.JPG": picture(160, "JPEG")}
    (batch,) = Loader(written(members, image=Image("jpg;webp;png")), 3, workers=0)
    assert [np.unique(image).tolist() for image in batch["image"]] == [[40], [80], [160]]


def test_a_field_is_the_first_member_that_a_sample_has_even_if_that_is_empty(written):
    members = {"0.a": b"a0", "1.b": b"b1", "2.b": b"b2", "2.a": b"", "3.c": b"c3"}
    fields = {"ab": Field("a;b", default=b"-"), "ba": Field("b;a", default=b"-"), "a": Field(default=b"-")}
    (batch,) = Loader(written(members, **fields), 4, workers=0)
    assert (batch["ab"], batch["ba"]) == ([b"a0", b"b1", b"", b"-"], [b"a0", b"b1", b"b2", b"-"])
    assert batch["a"] == [b"a0", b"-", b"", b"-"] and batch.valid["ab"].tolist() == [True, True, True, False]
    with pytest.raises(DataError, match=r"record 3.*field 'x'"):
        list(Loader(written(members, x="a;b"), 4, workers=0))


def test_alternatives_are_decoded_as_their_names_say(written):
    members = {"0.cls": b"7", "0.txt.gz": gzip.compress(b"x"), "0.npy": npy_bytes(np.int16([1, 2]))}
    members |= {"1.id.gz": gzip.compress(b"8"), "1.txt": b"y"}
    members |= {"1.npy.gz": gzip.compress(npy_bytes(np.int16([3, 4])))}
    fields = {
        "label": Field("id.gz;cls", dtype="int32"),
        "text": Field("txt.gz;txt", dtype=str),
        "array": Field("npy;npy.gz", shape=(2,)),
    }
    (batch,) = Loader(written(members, **fields), 2, workers=0)
    assert (batch["label"].tolist(), batch["text"]) == ([7, 8], ["x", "y"])
    assert (batch["array"].tolist(), batch["array"].dtype) == ([[1, 2], [3, 4]], np.int16)


def test_an_alternative_that_the_sample_lacks_is_read(written):
    members = {f"{i}.{'png' if i == 1 else 'jpg'}": b"%d" % i for i in range(5000)}
    with pytest.raises(ConfigError, match="no field 'png'"):
        written(members, x="png")[1]
    assert written(members, x="jpg;png")[1]["x"] == b"1"


def test_names_with_a_semicolon_are_still_read(written):
    record = written({"0.txt;1": b"a", "0.json": b'{"a;b": 2}'}, text="txt;1", key="json.a;b")[0]
    assert record == {"text": b"a", "key": 2}


@pytest.mark.parametrize(
    ("field", "problem"),
    [
        (Field("jpeg;webp"), "no field 'jpeg;webp'"),
        (Field("cls;npy", dtype="int64"), "decoded in different ways"),
        (Field("txt;json.caption", dtype=str, default=""), "key of a JSON member"),
        (Field("json.caption;txt", dtype=str, default=""), "key of a JSON member"),
    ],
)
def test_alternatives_that_cannot_be_read_are_refused(written, field, problem):
    with pytest.raises(ConfigError, match=problem):
        written({"0.cls": b"1", "0.txt": b"a", "0.json": b'{"caption": "b"}'}, x=field)[0]


def test_a_missing_member_is_answered_with_alternatives(written):
    data = written({"0.jpg": picture(40, "JPEG"), "1.png": picture(80, "PNG")}, image=Image("jpg"))
    with pytest.raises(DataError, match="name both, as in 'jpg;png'"):
        list(Loader(data, 2, workers=0))
