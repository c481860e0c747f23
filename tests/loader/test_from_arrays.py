import gc
import pickle

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest

from loader import ConfigError, DataError, Dataset, Field, Loader, StateError
from tests.helpers import digests
from tests.internals import dispatcher_of

COUNT = 203


def arrays():
    numbers = np.arange(COUNT)
    return {
        "id": numbers,
        "strided": np.arange(COUNT * 6, dtype=">f4").reshape(3, 2, COUNT).T,
        "narrow": (numbers % 7).astype(ml_dtypes.bfloat16),
        "wave": numbers * 1j,
        "nothing": np.zeros((COUNT, 0)),
        "tokens": [list(range(i % 5)) for i in range(COUNT)],
        "boxes": [np.full((i % 3, 4), i, np.int16) for i in range(COUNT)],
        "text": [f"nº {i}" for i in range(COUNT)],
        "pairs": np.array([[[str(i), ""]] for i in range(COUNT)]),
        "blob": [bytes(i % 3) for i in range(COUNT)],
    }


@pytest.mark.parametrize(
    "way", [{"workers": 0}, {"workers": 2}, {"workers": 3, "transport": "object_store", "prefetch": 1}]
)
def test_every_kind_of_array_arrives_as_it_was_given(way):
    given, data = arrays(), pickle.loads(pickle.dumps(Dataset.from_arrays(arrays())))
    batches = list(Loader(data, 16, shuffle=True, **way))
    assert sorted(i for batch in batches for i in batch["id"][batch.mask]) == list(range(COUNT))
    for batch in batches:
        assert [batch[name].dtype for name in ("strided", "narrow", "wave", "boxes")] == [
            "f4",
            "bfloat16",
            "c16",
            "i2",
        ]
        for row, number in enumerate(batch.index):
            record = data[number]
            for name, values in given.items():
                found = (
                    batch[name][row][: batch.lengths[name][row]]
                    if name in batch.lengths
                    else batch[name][row]
                )
                assert np.array_equal(found, values[number]) and np.array_equal(record[name], found), name
            assert batch["blob"][row] == given["blob"][number]


def test_types_that_arrow_lacks_are_shared_with_their_names_beside_them():
    data = Dataset.from_arrays(arrays(), fields=["narrow", "wave", "pairs"])
    for output in ("numpy", "arrow"):
        table = next(iter(Loader(data, 3, output=output, workers=0))).to_arrow()
        assert [field.metadata for field in table.schema] == [
            {b"dtype": b"bfloat16"},
            {b"dtype": b"complex128"},
            None,
        ]
        assert table.slice(1, 1).to_pylist() == [{"narrow": 0x3F80, "wave": [0, 1], "pairs": [["1", ""]]}]


def test_the_arrays_are_put_in_shared_memory_once_and_freed_with_the_dataset():
    data = Dataset.from_arrays(np.arange(100_000))
    with Loader(Dataset.from_arrays([1]), 1, workers=2) as other:
        shared = dispatcher_of(other).channel.cluster._shared
    del other
    gc.collect()
    others = len(shared)
    for loader in [*Loader(data, 1000, workers=2).split(2), Loader(data.select(slice(50)), 1, workers=2)]:
        with loader:
            assert len(list(loader)) == 50 and loader.stats()["pieces"]["inline"] == 0
            assert len(shared) == others + 1
    del data, loader
    gc.collect()
    assert len(shared) == others


def test_fields_cast_and_pad_and_a_bad_row_is_named_or_skipped():
    given = {"data": [[1], [2, 300], [3]]}
    padded = Dataset.from_arrays(given, fields={"x": Field("data", dtype="int16", pad=-1)})
    assert next(iter(Loader(padded, 2, workers=0)))["x"].tolist() == [[1, -1], [2, 300]]
    narrow = Dataset.from_arrays(given, fields={"x": Field("data", dtype="uint8")})
    with pytest.raises(DataError, match="record 1, field 'x': 300 does not fit in uint8"):
        list(Loader(narrow, 3, workers=0))
    assert next(iter(Loader(narrow, 3, on_error="skip", workers=0))).mask.tolist() == [True, False, True]


def test_a_state_fits_the_same_arrays_and_no_others():
    first = Loader(Dataset.from_arrays(np.arange(10)), 2, shuffle=True, workers=0)
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    fingerprint = state["data"].split()[0]
    assert fingerprint == "a66340c4ac325cb15ae8ccad3cd42090"  # which saved states hold, so it never changes
    second = Loader(Dataset.from_arrays(np.arange(10)), 2, shuffle=True, workers=0)
    second.load_state_dict(state)
    assert digests(second) == digests(batches)
    with pytest.raises(StateError, match="other data"):
        Loader(Dataset.from_arrays(np.arange(10) + 1), 2, shuffle=True).load_state_dict(state)


def test_a_tables_columns_keep_their_own_types():
    table = pa.table({"id": [2**60 + 1], "score": [0.5], "name": ["a"], "tokens": [[1, 2]]})
    for given in (table, pytest.importorskip("pandas").DataFrame(table.to_pydict())):
        record = Dataset.from_arrays(given)[0]
        assert {name: np.asarray(value).tolist() for name, value in record.items()} == table.to_pylist()[0]


def test_no_rows_give_no_batches():
    assert list(Loader(Dataset.from_arrays({"x": np.zeros((0, 3, 2)), "y": []}), 4, workers=0)) == []


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"a": [1, 2], "b": [1]}, "'b' has 1 rows, but 'a' has 2"),
        ({}, "one or more arrays"),
        (7, "is a int, not an array with rows"),
        (["a", 1], "has 'a' in row 0. Its rows must be all text"),
        ([[1], [[1, 2], [3]]], "in row 1"),
        ([["a", 1]], "must be all text"),
        ([[2**60 + 1], [0.5, 1]], "rows of int64 that float64 can't hold"),
        ([2**60 + 1, 0.5], "No one type holds 1152921504606846977"),
        (np.ma.array([1, 2], mask=[0, 1]), "has masked values"),
        (["\ud800"], "UTF-8 can't hold"),
        (pa.table({"x": [1, None]}), "'x' can't be used. The Arrow array has nulls"),
        ([1, None], "has None in row 1"),
        (np.zeros(2, "datetime64[s]"), "has dtype datetime64"),
    ],
)
def test_bad_input_is_explained(given, message):
    with pytest.raises(ConfigError, match=message):
        Dataset.from_arrays(given)


@pytest.mark.parametrize("null", [None, float("nan")])
def test_a_null_among_text_is_named(null):
    with pytest.raises(ConfigError, match="'cabin' has a null in row 0, among text"):
        Dataset.from_arrays({"cabin": np.array([null, "C85"], object)})
