import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader import ConfigError, Dataset, Field, Loader

TABLE = pa.table({"x": [0, 1, 2], "year": [2023, 2024, 2024], "a/b": ["p", "p", "q"]})
YEAR = Field(dtype="int64", default=-1)


@pytest.mark.parametrize("field", [YEAR, Field(dtype="int64", shape=(None,)), Field()])
def test_a_partition_column_is_refused_and_never_given_its_default(tmp_path, field):
    pq.write_to_dataset(TABLE, tmp_path, ["year"])
    with pytest.raises(ConfigError, match=r"'year' is a partition column, .* as in \S+/year=202[34]/"):
        Dataset(tmp_path, fields={"x": "x", "year": field})[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_it_is_refused_in_any_format_and_where_only_other_files_store_it(tmp_path, workers):
    (tmp_path / "a%2Fb=p").mkdir()
    (tmp_path / "a%2Fb=p" / "0.jsonl").write_text('{"x": 0}')
    (tmp_path / "1.jsonl").write_text('{"x": 1, "a/b": "q"}')
    data = Dataset(tmp_path, fields={"kind": Field("a/b", dtype=str, default="")})
    with pytest.raises(ConfigError, match="Field 'kind': 'a/b' is a partition column"):
        list(Loader(data, 2, workers=workers))


def test_the_advice_gives_the_values(tmp_path):
    pq.write_to_dataset(TABLE, tmp_path, ["year"])
    parts = [
        Dataset(tmp_path / f"year={year}", fields=["x"]).map(
            lambda record, year=year: record | {"year": year}
        )
        for year in (2023, 2024)
    ]
    assert [record["year"] for record in Dataset.concat(parts)] == [2023, 2024, 2024]


def test_one_that_the_files_store_too_is_read_and_other_defaults_stand(tmp_path):
    (tmp_path / "year=2024").mkdir()
    pq.write_table(TABLE.slice(1), tmp_path / "year=2024" / "month=1.parquet")
    data = Dataset(tmp_path, fields={"year": YEAR, "month": Field(dtype="int64", default=-1)})
    assert list(data) == [{"year": 2024, "month": -1}] * 2


def test_it_is_refused_if_only_some_partitions_store_it(tmp_path):
    pq.write_to_dataset(TABLE, tmp_path, ["year"])
    (stored,) = tmp_path.glob("year=2023/*")
    pq.write_table(TABLE.slice(0, 1), stored)
    with pytest.raises(ConfigError, match=r"'year' is a partition column, .*/year=2024/"):
        Dataset(tmp_path, fields={"year": YEAR})[0]


def test_a_maps_key_is_never_given_its_default_either(tmp_path):
    meta = pa.array([[("rank", 7)]], pa.map_(pa.string(), pa.int64()))
    pq.write_table(pa.table({"meta": meta}), path := tmp_path / "data")
    with pytest.raises(ConfigError, match=r"'meta' is a map.*Ask for 'meta' whole"):
        Dataset(path, fields={"meta.rank": YEAR})[0]
    assert Dataset(path, fields=["meta"]).map(lambda record: {"rank": record["meta"]["rank"]})[0] == {
        "rank": 7
    }
