import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from loader import ConfigError, Dataset, Field, Loader, LoaderError
from tests.helpers import digests
from tests.writers import mixed_record


def test_a_record_is_a_dict_of_plain_values(mixed):
    record, expected = mixed[10], mixed_record(10)
    assert list(record) == ["id", "image", "tokens", "name", "tags", "weight"]
    assert (record["id"], type(record["id"])) == (10, np.int64)
    assert record["image"].shape == (16, 16, 8) and record["image"].tobytes() == expected["image"][0]
    assert record["tokens"].tolist() == expected["tokens"]
    assert (record["name"], record["tags"], record["weight"]) == ("nº 10", [b""], 1.5)


def test_records_are_numbered_through_the_files(mixed):
    assert len(mixed) == 1108
    assert [mixed[i]["id"] for i in (0, 1, 7, 8, 107, 108, -1)] == [0, 1, 7, 8, 107, 108, 1107]


def test_a_number_out_of_range_raises_and_ends_iteration(numbered):
    assert [record["id"] for record in numbered(5)] == [0, 1, 2, 3, 4]
    with pytest.raises(LoaderError, match="no record -6"):
        numbered(5)[-6]
    with pytest.raises(ConfigError, match="by record number"):
        numbered(5)["id"]


def test_the_schema_can_be_given_back_as_fields(mixed, mixed_folder):
    assert mixed.schema["tokens"] == Field("tokens", dtype="int32", shape=(None,), pad=-1)
    assert mixed.schema["weight"] == Field("weight", dtype="float32", shape=(), default=1.5)
    again = Dataset(mixed_folder, fields=mixed.schema)
    assert digests(Loader(again, 200, workers=0)) == digests(Loader(mixed, 200, workers=0))


def test_fields_are_kept_renamed_or_read_twice(mixed_folder):
    assert list(Dataset(mixed_folder, fields=["name", "id"])[0]) == ["name", "id"]
    twice = Dataset(mixed_folder, fields={"a": "id", "b": Field("id", dtype="float32")})
    assert twice[3] == {"a": 3, "b": 3.0}


def test_a_dataset_is_picklable_before_and_after_use(mixed):
    assert pickle.loads(pickle.dumps(mixed))[5]["name"] == mixed[5]["name"]
    assert pickle.loads(pickle.dumps(mixed))[6]["name"] == "nº 6"


def test_threads_may_read_records_at_once(mixed):
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda i: mixed[i]["id"], range(300))) == list(range(300))


@pytest.mark.parametrize("fields", [[], {"x": 3}, [Field("x")], 7])
def test_malformed_fields_are_refused(mixed_folder, fields):
    with pytest.raises(ConfigError, match=r"^fields "):
        Dataset(mixed_folder, fields=fields)


@pytest.mark.parametrize("fields", [["id", "tokens", "image"], None], ids=["all there", "some missing"])
def test_iterating_gives_each_record_as_indexing_does(mixed_folder, fields):
    data = Dataset(mixed_folder, fields=fields)
    assert list(map(repr, data)) == [repr(data[i]) for i in range(1108)]
