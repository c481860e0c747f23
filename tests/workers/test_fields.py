import re

import numpy as np
import pytest

from loader import ConfigError, DataError, Dataset, Field, Loader
from tests.writers import example, write_tfrecord

ABSENT = object()


@pytest.fixture
def dataset(tmp_path):
    """dataset(rows, ...): one feature, "x", read through a Field with these options."""

    def make(rows, **options):
        records = [example(other=[0]) if row is ABSENT else example(other=[0], x=row) for row in rows]
        return Dataset(write_tfrecord(tmp_path / "data", records), fields={"x": Field(**options)})

    return make


def whole(data):
    return next(iter(Loader(data, len(data), workers=0)))


@pytest.mark.parametrize(
    ("rows", "dtype", "shape"),
    [
        ([[1], [2]], "int64", ()),
        ([[1.0, 2.0], [3.0, 4.0]], "float32", (2,)),
        ([[1], [2, 3]], "int64", (None,)),
        ([[], []], "int64", (None,)),
        ([[b"a"], ABSENT, None], bytes, ()),
        ([[b"a", b"b"], [b"c"]], bytes, (None,)),
    ],
)
def test_the_schema_is_inferred(dataset, rows, dtype, shape):
    assert dataset(rows).schema == {"x": Field("x", dtype=dtype, shape=shape)}


def test_fields_are_equal_when_they_mean_the_same():
    assert len({Field(dtype="f8", shape=3), Field(dtype=np.float64, shape=[3])}) == 1
    assert Field(dtype="float64") != Field()


def test_a_varying_axis_is_padded_to_the_batchs_longest(dataset):
    batches = list(Loader(dataset([[1], [2, 3, 4], [], [5]], pad=-1), 2, workers=0))
    assert [batch["x"].tolist() for batch in batches] == [[[1, -1, -1], [2, 3, 4]], [[-1], [5]]]
    assert [batch.lengths["x"].tolist() for batch in batches] == [[1, 3], [0, 1]]


@pytest.mark.parametrize(
    ("shape", "padded"),
    [((None, 2), [[[1, 2], [0, 0]], [[3, 4], [5, 6]]]), ((2, None), [[[1, 0], [2, 0]], [[3, 4], [5, 6]]])],
)
def test_any_one_axis_may_vary(dataset, shape, padded):
    batch = whole(dataset([[1, 2], [3, 4, 5, 6]], shape=shape))
    assert (batch["x"].tolist(), batch.lengths["x"].tolist()) == (padded, [1, 2])


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "float32", "int64"])
def test_bytes_are_reinterpreted(dataset, dtype):
    values = np.arange(12).astype(dtype).reshape(2, 2, 3)
    batch = whole(dataset([[row.tobytes()] for row in values], dtype=dtype, shape=(2, 3)))
    assert np.array_equal(batch["x"], values) and batch["x"].dtype.isnative


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (255, "uint8"),
        (-128, "int8"),
        (2**24, "float32"),
        (-(2**63), "float64"),
        (1, "bool"),
        (3.0, "int8"),
        (0.5, "float16"),
    ],
)
def test_a_cast_that_keeps_the_value_is_made(dataset, value, dtype):
    column = whole(dataset([[value]], dtype=dtype))["x"]
    assert (column.dtype, column.tolist()) == (dtype, [value])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *[(256, "uint8"), (-1, "uint8"), (-1, "uint64"), (2, "bool"), (2**31, "int32")],
        *[(2**24 + 1, "float32"), (2**63 - 1, "float64"), (70_000, "float16")],
        *[(1.5, "int64"), (2.0**63, "int64"), (float("nan"), "int32"), (-1.0, "uint32"), (1e6, "float16")],
    ],
)
def test_a_cast_that_would_change_the_value_raises(dataset, value, dtype):
    zero = type(value)(0)
    with pytest.raises(DataError, match=f"record 1, .*field 'x': .* does not fit in {dtype}. Use dtype="):
        whole(dataset([[zero, zero], [zero, value]], dtype=dtype))


@pytest.mark.parametrize("missing", [ABSENT, None])
def test_a_missing_value_raises_in_a_batch_and_is_none_in_a_record(dataset, missing):
    data = dataset([[1], missing])
    assert data[1] == {"x": None}
    with pytest.raises(DataError, match=r"record 1, .*is missing.*Field\('x', shape=\(\), default=0\)"):
        whole(data)


@pytest.mark.parametrize(
    ("rows", "options", "values"),
    [
        ([[1], ABSENT, None, []], {"shape": (), "default": -1}, [1, -1, -1, -1]),
        ([[1, 2], ABSENT], {"default": 7}, [[1, 2], [7, 7]]),
        ([[1, 2], ABSENT], {"default": np.array([8, 9])}, [[1, 2], [8, 9]]),
        ([[1], ABSENT], {"default": [8, 9], "shape": (None,)}, [[1, 0], [8, 9]]),
        ([[1], ABSENT], {"default": [], "shape": (None,)}, [[1], [0]]),
        ([[b"\1\2"], ABSENT], {"default": 3, "dtype": "uint8"}, [[1, 2], [3, 3]]),
        ([[b"a"], ABSENT], {"default": b"none\0"}, [b"a", b"none\0"]),
        ([[b"a"], ABSENT], {"default": "猫", "dtype": str}, ["a", "猫"]),
    ],
)
def test_a_default_stands_in_and_is_marked(dataset, rows, options, values):
    batch = whole(dataset(rows, **options))
    assert (batch["x"] if isinstance(batch["x"], list) else batch["x"].tolist()) == values
    assert batch.valid["x"].tolist() == [True] + [False] * (len(rows) - 1)


def test_a_declared_list_is_empty_when_absent(dataset):
    data = dataset([[4], ABSENT], shape=(None,))
    assert [data[i]["x"].tolist() for i in range(2)] == [[4], []]
    assert whole(data).lengths["x"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("usual", "odd"), [([1], [1, 2]), ([1, 2], [1]), ([1], []), ([1], ABSENT), ([b"a"], [b"a", b""])]
)
def test_a_record_outside_the_sample_names_the_field_that_would_fit(dataset, tmp_path, usual, odd):
    data = dataset([odd if i == 12_345 else usual for i in range(20_000)])
    with pytest.raises(DataError, match="record 12345") as caught:
        whole(data)
    advice = re.search(r"Field\(.*\)", str(caught.value))[0]
    assert len(whole(Dataset(tmp_path / "data", fields={"x": eval(advice)}))["x"]) == 20_000


def test_a_feature_outside_the_sample_is_not_dropped_silently(tmp_path):
    records = [example(id=[i], late=[7]) if i == 12_345 else example(id=[i]) for i in range(20_000)]
    path = write_tfrecord(tmp_path / "data", records)
    with pytest.raises(DataError, match=r"record 12345, .*field 'late'") as caught:
        whole(Dataset(path))
    advice = eval(re.search(r"Field\(.*\)", str(caught.value))[0])
    assert whole(Dataset(path, fields={"late": advice}))["late"].sum() == 7
    assert len(whole(Dataset(path, fields=["id"]))["id"]) == 20_000


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[1], [1.5], [2]], {}, "holds float32, but the schema has int64"),
        ([[b"abcd"], [b"abc"]], {"dtype": "int16"}, "3 bytes, which is not a whole number of int16"),
        ([[b"abcd"], [b"ab"]], {"dtype": "uint8", "shape": (2, 2)}, r"2 values, but shape \(2, 2\) needs 4"),
        ([[1, 2], [1, 2, 3]], {"shape": (None, 2)}, "needs a multiple of 2"),
        ([[b"\1"], [b"\2"]], {"dtype": bool}, "not bool"),
        ([["é".encode()], [b"\xc3"], [b"\xa9"]], {"dtype": str}, "not UTF-8"),
    ],
)
def test_a_record_of_the_wrong_type_or_shape_is_named(dataset, rows, options, message):
    data = dataset(rows, **options)
    assert data[0]["x"] is not None
    for read in (lambda: whole(data), lambda: data[1]):
        with pytest.raises(DataError, match=rf"data, record 1, byte \d+, field 'x': .*{message}"):
            read()


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[1]], {"source": "X"}, "no field 'X'. Did you mean 'x'"),
        ([[1]], {"source": "others", "dtype": "int64", "default": 0}, "Did you mean 'other'"),
        ([[1]], {"dtype": str}, "holds int64 numbers"),
        ([[1]], {"dtype": "datetime64"}, "dtype is 'datetime64'"),
        ([[1]], {"shape": (-1,)}, "None for an axis that varies"),
        ([[1]], {"shape": (2**30, 2**20), "default": 0}, "at most 2..32 values"),
        ([[1]], {"shape": (None, None)}, "all the axes but one"),
        ([[1]], {"dtype": "uint8", "pad": -1}, "pad is -1, which uint8 can't hold"),
        ([[1]], {"default": 0.5}, "default is 0.5"),
        ([[1]], {"default": [1, 2]}, r"default has shape \(2,\)"),
        ([[b"a"]], {"default": 0}, "holds bytes"),
        ([[b"a"]], {"shape": (8, 8)}, "needs a dtype"),
        ([[b"a"]], {"pad": 0}, "unpadded"),
    ],
)
def test_a_field_that_cannot_work_is_refused_before_any_batch(dataset, rows, options, message):
    with pytest.raises(ConfigError, match=message):
        _ = dataset(rows, **options).schema
