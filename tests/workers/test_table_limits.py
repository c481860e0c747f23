"""The limits hold for Parquet and Arrow, where a few bytes can stand for any number of large values."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader import DataError, Dataset, Loader
from tests.helpers import python_command, run
from tests.tables import values, written_tables  # noqa: F401

LARGE = "x" * (1 << 20)
ROW = 20_000


@pytest.mark.parametrize(
    "column",
    [
        ["a"] * 4 + ["x" * ROW],
        [[1]] * 4 + [[1] * (ROW // 8)],
        [{"b": [b""]}] * 4 + [{"b": [b"x" * (ROW // 10)] * 10}],
        pa.array(["a"] * 4 + ["x" * ROW]).dictionary_encode(),
        pa.array(["a"] * 4 + ["x" * ROW], pa.large_string()),
    ],
    ids=range(5),
)
def test_the_record_limit_applies_to_each_row(written, monkeypatch, column):
    assert len(list(written({"a": column}))) == 5
    monkeypatch.setenv("SHARDLOADER_MAX_RECORD_SIZE", str(ROW - 1))
    with pytest.raises(DataError, match=r"/0: record 4 has 20,000 bytes.*raise SHARDLOADER_MAX_RECORD_SIZE"):
        list(Loader(written({"a": column}), 5, workers=0, on_error="skip"))
    assert values(written({"a": column, "id": range(5)}, fields=["id"]), "id") == list(range(5))
    monkeypatch.setenv("SHARDLOADER_MAX_RECORD_SIZE", str(ROW))
    assert len(list(written({"a": column}))) == 5


def test_small_files_that_expand_are_refused_before_they_do(tmp_path):
    repeated = pa.DictionaryArray.from_arrays(np.zeros(400, np.int32), [LARGE])
    in_one_row = pa.ListArray.from_arrays([0, 400], repeated)
    options = {"compression": "zstd", "store_schema": False, "write_statistics": False}
    for name, column in {"flat": repeated, "list": in_one_row}.items():
        pq.write_table(pa.table({"a": column}), tmp_path / name, dictionary_pagesize_limit=1 << 30, **options)
    chunked = pa.table({"a": pa.chunked_array([pa.array([LARGE] * 10)] * 40)})
    pq.write_table(
        chunked, tmp_path / "delta", use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY", **options
    )
    fixed = pa.table({"a": pa.chunked_array([pa.array([LARGE[:500_000]] * 10, pa.binary(500_000))] * 80)})
    pq.write_table(fixed, tmp_path / "fixed", **options)
    views = pa.ListViewArray.from_arrays([0] * 400, [1] * 400, pa.array([LARGE]))
    texts = pa.array([LARGE], pa.string_view())
    slots = pa.py_buffer(texts.buffers()[1].to_pybytes()[:16] * 400)
    texts = pa.Array.from_buffers(texts.type, 400, [None, slots, texts.buffers()[2]])
    runs = pa.RunEndEncodedArray.from_arrays([400], [LARGE])
    for name, column in {"dictionary": repeated, "views": views, "texts": texts, "runs": runs}.items():
        with pa.ipc.new_stream(str(tmp_path / name), pa.schema([("a", column.type)])) as writer:
            writer.write(pa.table({"a": column}))
    assert (tmp_path / "flat").stat().st_size < 400
    script = """
        import sys
        import pyarrow
        from loader import Dataset, LoaderError

        for path in sys.argv[1:]:
            try:
                Dataset(path)[0]
            except LoaderError as error:
                print(error)
        print(pyarrow.default_memory_pool().max_memory())
    """
    paths = sorted(tmp_path.iterdir())
    *said, peak = run(python_command(script, *paths), SHARDLOADER_MAX_DECOMPRESSED_SIZE="64MiB").splitlines()
    for line, path in zip(said, paths, strict=True):
        assert str(path) in line and "raise SHARDLOADER_MAX_DECOMPRESSED_SIZE" in line
    assert int(peak) < 160 << 20


def test_ordinary_strings_are_read_alike_under_a_tight_limit(tmp_path, monkeypatch):
    """Their columns are then measured first, and one is read as a dictionary."""
    table = pa.table(
        {
            "short": [f"text {n}" for n in range(3000)],
            "rarely_long": ["x" * 5000 if n == 7 else None if n % 5 else "a" for n in range(3000)],
            "lists": [[{"word": "y" * 5000 if n == 9 else str(n % 7)}] * (n % 3) for n in range(3000)],
        }
    )
    pq.write_table(table, tmp_path / "t", row_group_size=1000)
    monkeypatch.setenv("SHARDLOADER_MAX_DECOMPRESSED_SIZE", "1MB")
    assert list(Dataset(tmp_path / "t", fields=table.column_names)) == table.to_pylist()
