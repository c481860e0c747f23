"""Values that come whole, as Python's lists and dicts."""

import datetime
import decimal
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader import ConfigError, DataError, Dataset, Field, Loader, Packed
from tests.tables import WRITE, followed, only_batch, values, written_tables  # noqa: F401
from tests.writers import npy_bytes, tar_bytes


def chat(turns):
    return [
        {"role": ("user", "bot")[turn % 2], "content": f"turn {turn}", "weight": turn}
        for turn in range(turns)
    ]


CHATS = [chat(2), [], chat(3)]
PARTS = [{"role": "user", "content": "hi"}, {"role": "bot", "content": [{"type": "text", "text": "é"}]}]


def lines(path, records, **options):
    path.write_text("\n".join(map(json.dumps, records)))
    return Dataset(path, **options)


def test_a_nested_key_comes_whole_from_json(tmp_path):
    records = [{"messages": each, "meta": {"size": {"w": n}}} for n, each in enumerate([*CHATS, PARTS])]
    data = lines(tmp_path / "t", records, fields=["messages", "meta.size", "meta.size.w"])
    batch = only_batch(data)
    assert batch["messages"] == values(data, "messages") == [*CHATS, PARTS]
    assert (batch["meta.size"][3], batch["meta.size.w"][3]) == ({"w": 3}, 3)
    assert data.schema["messages"] == Field("messages", dtype=object, shape=())


def test_a_value_of_mixed_type_is_an_object_by_default(tmp_path):
    batch = only_batch(
        lines(tmp_path / "t", [{"messages": PARTS, "x": 1}, {"messages": PARTS[:1], "x": "1"}])
    )
    assert dict(batch) == {
        "messages.role": [["user", "bot"], ["user"]],
        "messages.content": [["hi", PARTS[1]["content"]], ["hi"]],
        "x": [1, "1"],
    }
    stated = Dataset(tmp_path / "t", fields={"x": Field(dtype="int64")})
    assert next(iter(Loader(stated, 2, workers=0, on_error="skip"))).mask.tolist() == [True, False]


def test_a_key_that_the_sample_missed_is_still_not_dropped_beside_an_object(tmp_path):
    records = [{"x": (1, "1")[n % 2]} | ({"new": 1} if n == 3 else {}) for n in range(20_000)]
    with pytest.raises(DataError, match=r"record 3.*'new': was not in the sample"):
        list(lines(tmp_path / "t", records))


@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_a_list_of_text_or_objects_may_vary_whatever_the_sample_has(tmp_path, kind):
    records = [{"messages": chat(4 if n == 3 else 2), "tags": ["a"] * (1 + (n == 3))} for n in range(5000)]
    if kind == "json":
        lines(tmp_path / "t", records)
    else:
        pq.write_table(pa.Table.from_pylist(records), tmp_path / "t")
    batch = next(iter(Loader(Dataset(tmp_path / "t"), 4, workers=0)))
    assert (batch["messages.role"][3], batch["tags"][3]) == (["user", "bot"] * 2, ["a", "a"])
    assert batch["messages.weight"][2:].tolist() == [[0, 1, 0, 0], [0, 1, 2, 3]]


def test_a_nested_column_comes_whole(written):
    meta = [{"size": {"w": 1}, "ok": True}, None, {"size": None, "ok": None}]
    counts = pa.array([[("x", 1)], [], [("x", 1), ("x", 2)]], pa.map_(pa.string(), pa.int8()))
    fields = {
        "messages": Field(),
        "meta": Field(default={}),
        "meta.size": Field(default=[]),
        "counts": Field(),
    }
    batch = only_batch(written({"messages": CHATS, "meta": meta, "counts": counts}, fields=fields))
    assert dict(batch) == {
        "messages": CHATS,
        "meta": [meta[0], {}, meta[2]],
        "meta.size": [{"w": 1}, [], []],
        "counts": [{"x": 1}, {}, [["x", 1], ["x", 2]]],
    }
    assert batch.valid["meta"].tolist() == [True, False, True]


def test_any_column_can_be_an_object(written):
    day = datetime.datetime(2024, 1, 2, 3, tzinfo=datetime.UTC)
    columns = {
        "ragged": [[["a"], None, ["b", None]]],
        "price": [decimal.Decimal("0.10")],
        "when": [day],
        "fine": pa.array([1], pa.timestamp("ns")),
        "far": pa.array([2**62], pa.timestamp("ms")),
        "image": [{"bytes": b"png", "path": "1.png"}],
        "kind": pa.array(["cat"]).dictionary_encode(),
        "grid": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(4).reshape(1, 2, 2)),
    }
    record = written(columns, fields=dict.fromkeys(columns, Field(dtype=object)))[0]
    assert list(record.values()) == [
        [["a"], None, ["b", None]],
        decimal.Decimal("0.10"),
        day,
        np.datetime64(1, "ns"),
        np.datetime64(2**62, "ms"),
        {"bytes": b"png", "path": "1.png"},
        "cat",
        [[0, 1], [2, 3]],
    ]


def test_a_column_of_other_types_in_other_files_can_be_read_as_objects(written):
    tables = {"a": [1]}, {"a": ["1"]}, {"a": [{"b": 2}]}
    with pytest.raises(DataError, match="other files have int64") as error:
        list(written(*tables[:2]))
    assert values(written(*tables, fields={"a": followed(error)}), "a") == [1, "1", {"b": 2}]
    assert values(written(*tables[1:], fields=["a"]), "a") == ["1", {"b": 2}]


def test_two_columns_with_one_name_are_refused_and_can_be_told_apart(written):
    table = {"a.b": [1], "a": [{"b": 2}]}
    for fields in (None, ["a.b"]):
        with pytest.raises(
            DataError, match=r"field 'a\.b': is the name of several.*'\[a\.b\]' and '\[a\]\[b\]'"
        ):
            written(table, fields=fields)[0]
    assert written(table, fields={"x": "[a.b]", "y": "[a][b]"})[0] == {"x": 1, "y": 2}


def test_a_name_that_is_stored_twice_is_refused(tmp_path):
    twice = pa.StructArray.from_arrays([pa.array([1]), pa.array([2])], ["b", "b"])
    columns = [pa.array([{"x": 1}]), pa.array([{"y": 2}]), twice, pa.array([7])]
    WRITE["stream"](pa.table(columns, ["a", "a", "c", "id"]), tmp_path / "t")
    for name in ("a.x", "a", "c", "c.b"):
        with pytest.raises(DataError, match="has the name of another column"):
            Dataset(tmp_path / "t", fields=[name])[0]
    assert Dataset(tmp_path / "t", fields=["id"])[0] == {"id": 7}


@pytest.mark.parametrize("workers", [0, 2])
def test_nested_values_in_memory_come_whole(workers):
    table = pa.table({"messages": CHATS, "tags": [["a"], [], ["b", "é"]], "meta": [{"w": 1}, None, {"w": 2}]})
    for given in (table, table.to_pydict()):
        fields = {"messages": Field(), "tags": Field(), "meta": Field(default={})}
        data = pickle.loads(pickle.dumps(Dataset.from_arrays(given, fields=fields)))
        with Loader(data, 3, workers=workers, executor="threads" if workers else "inline") as loader:
            assert dict(next(iter(loader))) == table.to_pydict() | {"meta": [{"w": 1}, {}, {"w": 2}]}
        assert list(Dataset.from_arrays(given)) == table.to_pylist()


def test_integers_in_memory_are_not_made_floats_by_a_null_in_their_list():
    with pytest.raises(ConfigError, match="has nulls"):
        Dataset.from_arrays(pa.table({"ids": [[2**53 + 1, None]]}))


def test_objects_go_through_every_op_and_way_of_batching(tmp_path):
    records = [{"messages": chat(n), "tokens": [n] * (n + 1)} for n in range(4)]
    data = lines(tmp_path / "t", records, fields=["messages", "tokens"])
    long = data.filter(lambda record: len(record["messages"]) > 1)
    turns = data.map(lambda record: {"turns": len(record["messages"])})
    assert only_batch(Dataset.concat([long, data.select([0])]))["messages"] == [chat(2), chat(3), []]
    assert only_batch(Dataset.zip(data, turns))["turns"].tolist() == [0, 1, 2, 3]
    (packed,) = Loader(data, 1, batching=Packed("tokens", 10), workers=0)
    assert sorted(packed["messages"][0], key=len) == [chat(n) for n in range(4)]
    (batch,) = Loader(data, 4, output="arrow", workers=0)
    expected = [record["messages"] for record in records]
    assert batch["messages"].to_pylist() == only_batch(data).to_arrow()["messages"].to_pylist() == expected


def test_a_skipped_object_is_none_and_each_row_is_a_copy(tmp_path):
    (tmp_path / "t").write_text('{"a": {"b": 1}}\n{"a": oops}')
    data = Dataset(tmp_path / "t", fields=["a"]).select([0, 1, 0])
    (batch,) = Loader(data, 3, workers=0, on_error="skip")
    assert batch["a"] == [{"b": 1}, None, {"b": 1}] and batch["a"][0] is not batch["a"][2]


def test_objects_that_arrow_cannot_hold_are_explained(tmp_path):
    with pytest.raises(DataError, match=r"field 'x'.*no one Arrow type.*output='numpy'"):
        only_batch(lines(tmp_path / "t", [{"x": 1}, {"x": "1"}])).to_arrow()


def test_a_missing_object_raises_with_advice_that_works(tmp_path):
    data = lines(tmp_path / "t", [{"a": {"b": 1}}, {}], fields=["a"])
    assert values(data, "a") == [{"b": 1}, None]
    with pytest.raises(DataError, match=r"record 1.*is missing") as error:
        only_batch(data)
    assert only_batch(Dataset(tmp_path / "t", fields={"a": followed(error)}))["a"] == [{"b": 1}, ""]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"a": Field(dtype="float64")}, "holds Python objects"),
        ({"a": Field(dtype=bytes)}, "holds Python objects"),
        ({"a": Field(dtype=object, shape=(None,))}, "holds Python objects"),
        ({"x": Field("a.b"), "y": Field("a.b", dtype=object)}, "both as an object and not"),
    ],
)
def test_an_object_takes_no_other_type(tmp_path, written, fields, message):
    for data in (
        lines(tmp_path / "t", [{"a": {"b": 1}}], fields=fields),
        written({"a": [{"b": 1}]}, fields=fields),
    ):
        with pytest.raises(ConfigError, match=message):
            data[0]


def test_stored_bytes_are_never_unpickled(tmp_path, written):
    pickled, whole = pickle.dumps([1]), Field(dtype=object)
    assert written({"data": [pickled]}, fields={"data": whole})[0] == {"data": pickled}
    (tmp_path / "tar").write_bytes(tar_bytes([("0.data", pickled)]))
    (tmp_path / "npy").write_bytes(npy_bytes(np.array([pickled])))
    mapped = Dataset.from_arrays([1]).map(lambda _: {"data": pickled}, fields={"data": whole})
    assert mapped[0] == {"data": pickled}
    for data in (Dataset(tmp_path / name, fields={"data": whole}) for name in ("tar", "npy")):
        with pytest.raises(ConfigError, match="never unpickled"):
            data[0]
