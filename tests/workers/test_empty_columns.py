"""A column with no values says nothing about its field, whatever type its writer gave it."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loader import Dataset, Field, Loader
from loader.cli.inspect import survey
from tests.tables import only_batch, plain, values, written_tables  # noqa: F401

GUESSES = [
    pa.null(),
    pa.float64(),
    pa.int32(),
    pa.string(),
    pa.binary(),
    pa.timestamp("ns"),
    pa.list_(pa.string()),
    pa.list_(pa.list_(pa.int8())),
    pa.struct([("other", pa.int8())]),
]


@pytest.mark.parametrize("value", ["text", 2**53 + 1, True, [1, 2], ["a"], [[1.5]]], ids=str)
def test_nulls_of_any_type_go_with_values_of_any_other(written, value):
    empty = [{"a": pa.nulls(1, kind), "id": [0]} for kind in GUESSES]
    data = written(*empty, {"a": [value], "id": [0]}, *empty)
    assert data.schema.keys() == {"a", "id"}
    found = values(data, "a")
    assert found == [None] * len(empty) + [value] + [None] * len(empty)
    assert type(found[len(empty)]) is type(value)


def test_nulls_go_with_structs_and_with_times(written):
    empty = [{"a": pa.nulls(1, kind)} for kind in GUESSES[:-1]]
    assert list(written(*empty, {"a": [{"b": 1}]}))[-2:] == [{"a.b": None}, {"a.b": 1}]
    assert values(written(*empty, {"a": [{"b": 1}]}, fields=["a"]), "a")[-2:] == [None, {"b": 1}]
    assert values(written(*empty, {"a": pa.array([1], pa.timestamp("ms"))}), "a")[-2:] == [None, 1]


@pytest.mark.parametrize("value", [["a"], [1, 2], [[1, 2]]], ids=str)
def test_so_do_lists_with_no_items(written, value):
    empty = [{"a": pa.array([[]], pa.list_(kind))} for kind in GUESSES[:-1]]
    assert values(written(*empty, {"a": [value]}), "a") == [[]] * len(empty) + [value]


def test_so_do_lists_of_nulls(written):
    empty = [{"a": pa.array([[None]], pa.list_(kind))} for kind in (pa.null(), pa.float64(), pa.string())]
    for value, default in ((7, -1), ("x", "?")):
        data = written(*empty, {"a": [[value]]}, fields={"a": Field(default=default)})
        assert plain(only_batch(data)["a"]) == [[default]] * 3 + [[value]]


def test_nulls_that_the_sample_missed_are_no_new_column(written):
    noise = np.random.default_rng(0)
    tables = [{"x": [noise.bytes(20_000)], "a": [None if n == 2 else {"b": n}]} for n in range(100)]
    assert values(written(*tables), "a.b")[:4] == [0, 1, None, 3]


def test_a_stated_type_wins_over_that_of_nulls(written):
    for kind, field in (
        (pa.float64(), Field(dtype=str, default="?")),
        (pa.string(), Field(dtype="int8", default=3)),
    ):
        assert plain(only_batch(written({"a": pa.nulls(1, kind)}, fields={"a": field}))["a"]) == [
            field.default
        ]


@st.composite
def nested_lists(draw):
    items = st.none() | st.just(draw(st.sampled_from([1, "a", None, {"b": 1}])))
    for _ in range(draw(st.integers(1, 3))):
        items = st.none() | st.lists(items, max_size=2)
    return draw(st.lists(items, min_size=1, max_size=3))


@settings(max_examples=120, deadline=None, derandomize=True)
@given(nested_lists(), st.booleans())
def test_the_fields_that_inspect_suggests_read_nulls_at_any_depth(tmp_path_factory, rows, is_json):
    path = tmp_path_factory.mktemp("nulls") / "t"
    if is_json:
        path.write_text("\n".join(json.dumps({"a": row}) for row in rows))
    else:
        pq.write_table(pa.table({"a": rows}), path)
    found = survey(Dataset(path))
    assert found.errors == []
    fields = {name: each.tolerant for name, each in found.fields.items()}
    (batch,) = Loader(Dataset(path, fields=fields), len(rows), workers=0)
    assert batch.mask.all()
