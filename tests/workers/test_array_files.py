import gzip
import struct

import numpy as np
import pytest

from loader import ConfigError, DataError, Dataset, Field, Loader
from tests.writers import npy_bytes

GRID = np.arange(60).reshape(5, 3, 4)


@pytest.fixture
def written(tmp_path):
    def write(*contents, **options):
        for number, content in enumerate(contents):
            (tmp_path / str(number)).write_bytes(content)
        return Dataset([tmp_path / str(number) for number in range(len(contents))], **options)

    return write


def shuffled(data):
    (batch,) = Loader(data, len(data), shuffle=True, workers=0)
    return batch


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "array",
    [
        GRID.astype(np.uint8),
        GRID.astype(">f8"),
        np.asfortranarray(GRID),
        GRID[:, 0, 0].astype(np.complex64),
        GRID > 9,
        np.zeros((3, 0)),
        np.array([["é", ""], ["abc", "d"]]),
        np.array([b"a", b"bc"]),
    ],
    ids=range(8),
)
def test_the_rows_of_an_npy_file_are_its_records(written, array, compress):
    batch = shuffled(written(compress(npy_bytes(array))))
    assert np.asarray(batch["data"]).tolist() == array[batch.index].tolist()
    assert array.dtype.kind in "SU" or batch["data"].dtype == array.dtype.newbyteorder("=")


def test_a_structured_array_has_a_field_for_each_name(written):
    table = np.zeros(4, [("id", ">i2"), ("größe", "f4", (2,)), ("day", "M8[D]"), ("猫", "u1")])
    table["id"], table["größe"], table["day"], table["猫"] = range(4), GRID[:4, 0, :2], "1970-01-03", 9
    batch = shuffled(written(npy_bytes(table, version=(3, 0))))
    for name in table.dtype.names:
        assert batch[name].tolist() == table[name][batch.index].astype(batch[name].dtype).tolist()


def test_files_may_differ_in_type_and_row_shape(written):
    data = written(
        npy_bytes(np.ones((1, 2), np.int16)), npy_bytes(np.zeros((0, 9))), npy_bytes([[2**40, 2, 3]])
    )
    (batch,) = Loader(data, 2, workers=0)
    assert (batch["data"].tolist(), batch.lengths["data"].tolist()) == ([[1, 1, 0], [2**40, 2, 3]], [2, 3])


@pytest.mark.parametrize(
    ("code", "dtype"), {8: "u1", 9: "i1", 11: "i2", 12: "i4", 13: "f4", 14: "f8"}.items()
)
def test_an_idx_file_is_big_endian(written, code, dtype):
    content = struct.pack(">4B3I", 0, 0, code, 3, *GRID.shape) + GRID.astype(f">{dtype}").tobytes()
    batch = shuffled(written(content))
    assert batch["data"].dtype == dtype and np.array_equal(batch["data"], GRID[batch.index])
    assert written(content, fields={"x": Field("data", dtype="float32", shape=(12,))})[1]["x"][0] == 12


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (npy_bytes(GRID)[:-1], r"its shape \(5, 3, 4\) takes 608, so it is cut off"),
        (npy_bytes(GRID) * 2, "something was added after the array"),
        (npy_bytes(GRID)[:40], "header is cut off"),
        (npy_bytes(3), "holds one value"),
        (npy_bytes(np.array([{}]), allow_pickle=True), "pickled objects"),
        (struct.pack(">4BI", 0, 0, 8, 1, 2**32 - 1), "cut off"),
    ],
    ids=range(6),
)
def test_what_is_no_whole_array_is_refused(written, content, problem):
    with pytest.raises(DataError, match=f"/0: .*{problem}"):
        len(written(content))


def test_an_array_takes_no_payload(written):
    with pytest.raises(ConfigError, match="say what they hold"):
        written(npy_bytes(GRID), format="npy/raw")


def test_text_beyond_unicode_is_damage(written):
    with pytest.raises(DataError, match="isn't Unicode"):
        written(npy_bytes(["a"])[:-1] + b"\x7f")[0]
