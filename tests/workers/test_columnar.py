"""Parquet and Arrow IPC, against pyarrow's own view of what was written."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loader import ConfigError, DataError, Dataset, Field, Loader
from tests.internals import paths_of
from tests.tables import WRITE, only_batch, plain, values, written_tables  # noqa: F401

LEAVES = [
    (pa.int16(), st.integers(-(2**15), 2**15 - 1)),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.float32(), st.floats(allow_nan=False, width=32)),
    (pa.bool_(), st.booleans()),
    (pa.string(), st.text(max_size=4)),
    (pa.large_binary(), st.binary(max_size=4)),
]


@st.composite
def columns(draw):
    """Nulls among the rows and among the innermost items, and lists that are rectangular in each row."""
    kind, items = draw(st.sampled_from(LEAVES))
    sizes = draw(st.lists(st.sampled_from([None, None, 2]), max_size=3))
    for size in reversed(sizes):
        kind = pa.list_(kind, size) if size else draw(st.sampled_from([pa.list_, pa.large_list]))(kind)

    def nested(shape):
        return [nested(shape[1:]) for _ in range(shape[0])] if shape else draw(st.none() | items | items)

    shapes = st.tuples(*(st.just(size) if size else st.integers(0, 3) for size in sizes))
    # Parquet can't store a null in place of a list of fixed size.
    rows = shapes if any(sizes) else st.none() | shapes | shapes
    return pa.array(
        [None if shape is None else nested(shape) for shape in draw(st.lists(rows, max_size=8))], kind
    )


@settings(max_examples=120)
@given(columns(), st.sampled_from(list(WRITE)), st.booleans())
def test_any_column_reads_as_pyarrow_reads_it(tmp_path_factory, column, kind, is_in_struct):
    path = tmp_path_factory.mktemp("column") / "table"
    WRITE[kind](
        pa.table({"a": pa.StructArray.from_arrays([column], ["b"]) if is_in_struct else column}), path
    )
    assert values(Dataset(path), "a.b" if is_in_struct else "a") == column.to_pylist()


def test_lists_and_tensors_are_batched_with_their_shapes(written):
    pixels = np.arange(4 * 2 * 3 * 5, dtype=np.uint8).reshape(4, 2, 3, 5)
    batch = only_batch(
        written(
            {
                "tokens": [[1, 2, 3], [], [4], [5, 6]],
                "embedding": [[0.5, 1.0]] * 4,
                "boxes": [[[1, 2]], [], [[3, 4], [5, 6]], []],
                "grid": [[[1]], [[2, 3], [4, 5]], [], [[]]],
                "image": pa.FixedShapeTensorArray.from_numpy_ndarray(pixels),
                "words": [["a", "é"], [], ["b"], [""]],
            }
        )
    )
    assert batch["tokens"].tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0], [5, 6, 0]]
    assert (batch["embedding"].shape, batch["boxes"].shape, batch["grid"].shape) == (
        (4, 2),
        (4, 2, 2),
        (4, 2, 2),
    )
    assert batch.lengths["boxes"].tolist() == [1, 0, 2, 0]
    assert batch.lengths["grid"].tolist() == [[1, 1], [2, 2], [0, 0], [1, 0]]
    assert np.array_equal(batch["image"], pixels) and batch["words"] == [["a", "é"], [], ["b"], [""]]


def test_a_permuted_tensor_comes_in_its_logical_order(written):
    stored = np.arange(2 * 24, dtype=np.int32).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int32(), [2, 3, 4], permutation=[2, 0, 1])
    column = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(stored.reshape(-1), 24))
    assert np.array_equal(only_batch(written({"t": column}))["t"], stored.transpose(0, 3, 1, 2))


def test_lists_of_differing_lengths_within_a_row_are_joined_and_can_be_parted(written):
    table = {"id": [1, 2], "sentences": [[[1, 2], [3]], [[4]]]}
    data = written(table)
    assert list(data.schema) == ["id", "sentences", "sentences/step_lengths"]
    assert values(data, "sentences") == [[1, 2, 3], [4]]
    assert values(data, "sentences/step_lengths") == [[2, 1], [1]]
    with pytest.raises(DataError, match=r"record 0, field 'sentences'.*differing lengths.*shape=\(None,\)"):
        written(table, fields={"sentences": Field(shape=(None, 1))})[0]


def test_structs_and_maps_go_by_dotted_names(written):
    data = written(
        {
            "meta": [{"size": {"w": 3}, "tag": "a"}, None],
            "objects": [[{"id": 1, "box": [1.0, 2.0]}, {"id": 2, "box": [3.0, 4.0]}], []],
            "counts": pa.array([[("x", 1), ("y", 2)], []], pa.map_(pa.string(), pa.int8())),
            "image": [{"bytes": b"png", "path": None}, {"bytes": None, "path": "1.png"}],
        }
    )
    assert {name: values(data, name) for name in data.schema} == {
        "meta.size.w": [3, None],
        "meta.tag": ["a", None],
        "objects.id": [[1, 2], []],
        "objects.box": [[[1, 2], [3, 4]], []],
        "counts.key": [["x", "y"], []],
        "counts.value": [[1, 2], []],
        "image": [b"png", None],
    }
    picked = Dataset(paths_of(data), fields=["image.path", "counts.value", "objects.id"])
    assert [list(map(plain, record.values())) for record in picked] == [
        [None, [1, 2], [1, 2]],
        ["1.png", [], []],
    ]


def test_other_types_come_as_numbers_or_text(written):
    columns = {
        "when": pa.array([datetime.datetime(1970, 1, 1, 0, 0, 2), None], pa.timestamp("ms", "UTC")),
        "day": [datetime.date(1970, 1, 3), None],
        "kind": pa.array(["cat", None]).dictionary_encode(),
        "price": [decimal.Decimal("0.10"), None],
        "half": pa.array(np.array([1.5, 0], np.float16), mask=np.array([False, True])),
        "hash": pa.array([b"ab", None], pa.binary(2)),
        "view": pa.array(["long enough not to be inline", None], pa.string_view()),
        "nothing": pa.nulls(2),
    }
    first, second = written(columns)
    assert list(map(plain, first.values())) == [
        2000,
        2,
        "cat",
        0.1,
        1.5,
        b"ab",
        "long enough not to be inline",
        None,
    ]
    assert set(second.values()) == {None}


def test_nulls_raise_in_a_batch_until_they_have_defaults(written):
    table = {"n": [1, None, 3], "ids": [[1, None], None, [2]], "words": [["a", None], [], None]}
    for name, problem in {
        "n": "1, field 'n': is missing",
        "ids": "0, field 'ids': has a null within",
    }.items():
        with pytest.raises(DataError, match=f"record {problem}.*default=0"):
            only_batch(written(table, fields=[name]))
    fields = {"n": Field(default=-1), "ids": Field(dtype="int8", default=-1), "words": Field(default="?")}
    batch = only_batch(written(table, fields=fields))
    assert (batch["n"].tolist(), batch["ids"].tolist()) == ([1, -1, 3], [[1, -1], [-1, 0], [2, 0]])
    assert batch["words"] == [["a", "?"], [], ["?"]]
    assert [batch.valid[name].tolist() for name in table] == [[1, 0, 1], [0, 0, 1], [0, 1, 0]]


def test_files_may_differ_in_order_width_and_presence_of_columns(written):
    tables = (
        {"a": pa.array([1], pa.int32()), "b": ["x"], "c": [None]},
        {"c": [0.5], "b": pa.array(["y"], pa.large_string()), "a": [2**40]},
        {"a": pa.array([], pa.int64())},
        {"a": [3]},
    )
    data = written(*tables)
    assert [values(data, name) for name in "abc"] == [[1, 2**40, 3], ["x", "y", None], [None, 0.5, None]]
    with pytest.raises(
        DataError, match="1, record 0, field 'a': holds text or bytes, but other files have int64"
    ):
        list(written({"a": [1]}, {"a": ["1"]}))


def test_a_column_that_the_sample_missed_is_not_dropped_silently(written):
    noise = np.random.default_rng(0)
    tables = [{"a": [noise.bytes(20_000)]} | ({"extra": [1]} if n == 2 else {}) for n in range(100)]
    with pytest.raises(DataError, match="/2, record 0, field 'extra': is a column that the files sampled"):
        list(Loader(written(*tables), 10, workers=0))
    data = written(*tables, fields={"extra": Field(dtype="int64", default=0)})
    assert only_batch(data)["extra"].tolist() == [0, 0, 1] + [0] * 97


def test_mistakes_in_fields_are_explained(written):
    with pytest.raises(ConfigError, match=r"no field 'lable'. Did you mean 'label'"):
        written({"label": [1]}, fields=["lable"])[0]
    with pytest.raises(ConfigError, match="holds text, not int64"):
        written({"zip": ["01234567"]}, fields={"zip": Field(dtype="int64")})[0]


def test_a_union_is_an_object(tmp_path):
    union = pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])])
    WRITE["stream"](pa.table({"u": union, "id": [7, 8]}), tmp_path / "t")
    assert only_batch(Dataset(tmp_path / "t"))["u"] == [1, "b"]
    assert Dataset(tmp_path / "t", fields=["id"])[0] == {"id": 7}


def test_a_stream_whose_dictionary_changes_reads_each_batch_with_its_own(tmp_path):
    batches = [pa.record_batch({"kind": pa.array([name] * 2).dictionary_encode()}) for name in "abc"]
    with pa.ipc.new_stream(str(tmp_path / "t"), batches[0].schema) as writer:
        for batch in batches:
            writer.write(batch)
    assert values(Dataset(tmp_path / "t"), "kind") == list("aabbcc")


def test_a_file_that_is_cut_off_is_refused(written, tmp_path):
    written({"a": range(100)})
    (tmp_path / "0").write_bytes((tmp_path / "0").read_bytes()[:-30])
    with pytest.raises(DataError, match=r"/0: .*cut off"):
        len(Dataset(tmp_path / "0"))


def test_a_damaged_page_is_named_and_is_not_skipped(tmp_path):
    pq.write_table(pa.table({"a": ["needle"]}), tmp_path / "t", compression="none", write_page_checksum=True)
    (tmp_path / "t").write_bytes((tmp_path / "t").read_bytes().replace(b"needle", b"noodle", 1))
    with pytest.raises(DataError, match=r"/t: can't be read as Parquet in records 0 to 0.*CRC"):
        list(Loader(Dataset(tmp_path / "t"), 1, workers=0, on_error="skip"))


def test_no_damage_to_a_footer_ends_the_process(tmp_path):
    """One more entry in a column's histogram of levels is enough to make pyarrow abort."""
    pq.write_table(pa.table({"a": [[[1]]]}), tmp_path / "t", store_schema=False)
    sound = (tmp_path / "t").read_bytes()
    required = sound.replace(b"\x25\x02\x18\x07element", b"\x25\x00\x18\x07element")
    assert required != sound
    (tmp_path / "t").write_bytes(required)
    with pytest.raises(DataError, match="histogram size mismatch"):
        len(Dataset(tmp_path / "t"))
