import pickle
import random

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from loader import ConfigError, DataError, Dataset, Field, File, Loader

TABLE = pa.table({"x": [0, 1, 2], "year": [2023, 2024, 2024], "a/b": ["p", "p", "q"]})
YEAR = Field(dtype="int64", default=-1)


@pytest.fixture
def root(tmp_path):
    pq.write_to_dataset(TABLE, root := tmp_path / "run=7/events", ["year", "a/b"])
    return root


@pytest.mark.parametrize("format", ["parquet", "arrow", "csv"])
@pytest.mark.parametrize("pattern", ["", "*/*/*", "year=*", "year={2023,2024}"])
def test_the_values_below_what_was_named_are_columns_as_in_pyarrow(tmp_path, format, pattern):
    table, root = TABLE.append_column("y", pa.array("uvw")), tmp_path / "run=7"
    pyarrow.dataset.write_dataset(
        table, root, format=format, partitioning=["year", "a/b"], partitioning_flavor="hive"
    )
    data = pickle.loads(pickle.dumps(Dataset(root / pattern)))
    assert list(data) == table.to_pylist()


@pytest.mark.parametrize("workers", [0, 1])
def test_any_in_the_path_can_be_asked_for_renamed_cast_and_stacked(root, workers):
    fields = {"both": Field(["year", "x"], dtype="float32"), "run": Field(dtype=str), "year": YEAR}
    (batch,) = Loader(Dataset(root, fields=fields), 3, workers=workers)
    assert (batch["both"][2].tolist(), batch["run"], batch["year"].tolist()) == (
        [2024, 2],
        ["7"] * 3,
        [2023, 2024, 2024],
    )
    assert Dataset(root, fields={"kind": "a/b"}).column("kind") == ["p", "p", "q"]


def test_ids_stay_text_and_a_null_is_missing(tmp_path):
    pq.write_to_dataset(pa.table({"x": [1, 2], "id": ["007", "8"], "n": [None, 5]}), tmp_path, ["id", "n"])
    (batch,) = Loader(Dataset(tmp_path), 2, workers=0)
    assert (batch["id"], batch["n"].tolist(), batch.valid["n"].tolist()) == (
        ["007", "8"],
        [0, 5],
        [False, True],
    )
    with pytest.raises(DataError, match=r"record 0, field 'n': is missing"):
        list(Loader(Dataset(tmp_path, fields=["n"]), 2, workers=0))


def test_flags_are_booleans_a_dtype_parses_text_and_a_null_takes_the_datasets_default(tmp_path):
    table = pa.table({"x": [1, 2], "train": [True, False], "month": ["01", "10"], "rate": [0.5, None]})
    pq.write_to_dataset(table, tmp_path, ["month", "train", "rate"])
    assert Dataset(tmp_path).filter(lambda record: record["train"], fields="train").column("x").tolist() == [
        1
    ]
    fields = {"month": Field(dtype="int8"), "rate": Field(dtype="float32")}
    assert list(Dataset(tmp_path, fields=fields, default=-1)) == [
        {"month": 1, "rate": 0.5},
        {"month": 10, "rate": -1},
    ]
    assert Dataset(tmp_path, default="none").column("rate") == ["0.5", "none"]
    with pytest.raises(ConfigError, match="'rate' isn't int64"):
        Dataset(tmp_path, fields={"rate": Field(dtype="int64")})[0]


def test_a_filter_on_them_alone_opens_no_other_files(root):
    next(root.glob("year=2023/*/*")).write_bytes(b"damaged")
    data = Dataset(root).decode(start=File("x", root))
    kept = data.filter(lambda record: record["year"] == 2024, fields="year")
    assert kept.column("x").tolist() == [1, 2]
    assert kept.filter(lambda record: record["a/b"] == "q", fields=["a/b", "year"]).column("x").tolist() == [
        2
    ]
    assert len(kept.filter(lambda record: record["year"] < 0, fields="year")) == 0
    with pytest.raises(DataError, match="year=2023"):
        len(data.filter(lambda record: record["year"] == 2024, fields=["year", "x"]))


def test_a_filter_that_draws_or_reads_a_stored_column_still_tests_each_record(tmp_path):
    pq.write_to_dataset(pa.table({"x": range(200), "year": [1] * 200}), tmp_path / "a", ["year"])
    assert 50 < len(Dataset(tmp_path / "a").filter(lambda record: random.random() < 0.5, fields="year")) < 150
    pq.write_table(TABLE, next(tmp_path.glob("a/*/*")))
    assert len(Dataset(tmp_path / "a").filter(lambda record: record["year"] == 2024, fields="year")) == 2


def test_it_is_refused_where_only_the_files_outside_partitions_store_it(tmp_path):
    (tmp_path / "a%2Fb=p").mkdir()
    (tmp_path / "a%2Fb=p" / "0.jsonl").write_text('{"x": 0}')
    (tmp_path / "1.jsonl").write_text('{"x": 1, "a/b": "q"}')
    with pytest.raises(ConfigError, match=r"'a/b' is in the name of the folder of .* stored in \S+1\.jsonl"):
        Dataset(tmp_path, fields={"kind": Field("a/b", dtype=str, default="")})[0]


def test_one_that_the_files_store_too_is_read_and_other_defaults_stand(tmp_path):
    (tmp_path / "year=2024").mkdir()
    pq.write_table(TABLE.slice(1), tmp_path / "year=2024" / "month=1.parquet")
    data = Dataset(tmp_path, fields={"year": YEAR, "month": Field(dtype="int64", default=-1)})
    assert list(data) == [{"year": 2024, "month": -1}] * 2


def test_it_comes_from_the_folders_if_only_some_partitions_store_it(tmp_path):
    pq.write_to_dataset(TABLE, tmp_path, ["year"])
    (stored,) = tmp_path.glob("year=2023/*")
    pq.write_table(TABLE.slice(0, 1), stored)
    for fields in ({"year": YEAR}, None):
        assert list(Dataset(tmp_path, fields=fields).column("year")) == [2023, 2024, 2024]


def test_a_maps_key_is_never_given_its_default_either(tmp_path):
    meta = pa.array([[("rank", 7)]], pa.map_(pa.string(), pa.int64()))
    pq.write_table(pa.table({"meta": meta}), path := tmp_path / "data")
    with pytest.raises(ConfigError, match=r"'meta' is a map.*Ask for 'meta' whole"):
        Dataset(path, fields={"meta.rank": YEAR})[0]
    assert Dataset(path, fields=["meta"]).map(lambda record: {"rank": record["meta"]["rank"]})[0] == {
        "rank": 7
    }
