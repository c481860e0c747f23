"""`Field` with a list of sources, and a dataset's one default."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from loader import ConfigError, DataError, Dataset, Field, Loader

COLUMNS = {
    "i": pa.array([1, None, 3], pa.int32()),
    "f": pa.array([0.5, 1.5, None], pa.float32()),
    "u": pa.array([1, 2, None], pa.uint8()),
    "s": ["a", None, "c"],
    "t": ["x", "y", "z"],
    "v": [[1, 2], [3, None], [5, 6]],
    "w": [[7, 8]] * 3,
    "long": [2**53 + 1] * 3,
    "list": [[], [1], [2, 3]],
}


@pytest.fixture
def path(tmp_path):
    pq.write_table(pa.table(COLUMNS), tmp_path / "table")
    return tmp_path / "table"


def whole(data, **options):
    return next(iter(Loader(data, 3, **{"workers": 0} | options)))


def test_one_default_stands_in_for_all_nulls_but_where_a_field_has_its_own(path):
    batch = whole(Dataset(path, fields={"i": "i", "f": Field(default=9), "s": "s", "v": "v"}, default=-1))
    assert (batch["i"].tolist(), batch["f"].tolist(), batch["s"]) == (
        [1, -1, 3],
        [0.5, 1.5, 9],
        ["a", "", "c"],
    )
    assert (batch["v"][1].tolist(), batch.valid["v"].tolist()) == ([3, -1], [True, False, True])
    assert whole(Dataset(path, default=0))["u"].tolist() == [1, 2, 0]
    with pytest.raises(DataError, match="field 'u': is missing"):
        whole(Dataset(path, default=-1))


@pytest.mark.parametrize("workers", [0, 1])
def test_columns_are_stacked_in_the_order_given(path, workers):
    fields = {
        "dense": Field(["f", "i"], dtype="float32"),
        "t": "t",
        "words": Field(["t", "s"]),
        "grid": Field(["w", "v"]),
    }
    data = Dataset(path, fields=fields, default=0)
    for each in (data, pickle.loads(pickle.dumps(data)), Dataset(path, fields=data.schema)):
        batch = whole(each, workers=workers)
        assert list(batch) == list(fields) and batch["dense"].dtype == np.float32
        assert batch["dense"].tolist() == [[0.5, 1], [1.5, 0], [0, 3]]
        assert batch.valid["dense"].tolist() == [True, False, False]
        assert (batch["words"][1], batch["grid"][1].tolist()) == (["y", ""], [[7, 8], [3, 0]])
    assert data.column("dense").shape == (3, 2) and data.column("t") == COLUMNS["t"]


def test_arrays_are_stacked_too_and_a_record_with_a_null_has_none(path):
    assert Dataset.from_arrays({"a": [1], "b": [2.5]}, fields={"x": Field(["a", "b"])})[0]["x"].tolist() == [
        1,
        2.5,
    ]
    data = Dataset(path, fields={"x": Field(["i", "u"])})
    assert (data[0]["x"].dtype, data[1]["x"]) == (np.int32, None)
    assert whole(data, on_error="skip").mask.tolist() == [True, False, False]


def test_stacking_never_changes_a_value(path):
    with pytest.raises(DataError, match=r"field 'x\[long\]': 9007199254740993 does not fit"):
        Dataset(path, fields={"x": Field(["f", "long"])})[0]


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (Field(["i", "t"]), "'i', which is int32 .* 't', which is str"),
        (Field(["w", "list"]), "no fixed shape"),
        (Field(["i", "u"], shape=3), "stacks 2 values"),
        (Field(["i", "j"]), "no field 'j'"),
    ],
)
def test_what_cannot_be_stacked_is_explained(path, field, message):
    with pytest.raises(ConfigError, match=message):
        Dataset(path, fields={"x": field})[0]


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_text_is_read_as_numbers_in_a_base(tmp_path, format):
    table = pa.table(
        {"a": ["68fd1e64", "", "0F"], "b": ["1", None, "12"], "c": ["f" * 16, "1" + "0" * 16, "xy"]}
    )
    (pq.write_table if format == "parquet" else pyarrow.csv.write_csv)(table, path := tmp_path / format)
    batch = whole(Dataset(path, fields={"ids": Field(["a", "b"], dtype="uint32", base=16)}, default=7))
    assert batch["ids"].tolist() == [[0x68FD1E64, 1], [7, 7], [15, 18]]
    assert batch.valid["ids"].tolist() == [True, False, True]
    data = Dataset(path, fields={"c": Field(dtype="uint64", base=16)})
    assert data[0]["c"] == 2**64 - 1
    for number in (1, 2):
        with pytest.raises(DataError, match=f"record {number}, .*no whole number in base 16"):
            data[number]
