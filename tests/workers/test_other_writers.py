"""Sound files from other writers and other times. Only what is damaged is called so."""

import gzip
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader import DataError, Dataset
from tests.helpers import ROOT
from tests.tables import values, write_arrow

FILES = ROOT / "tests/fixtures/other-writers"


@pytest.mark.parametrize("name", ["polars.arrow", "polars.arrows"])
def test_polars_categoricals_are_text(name):
    assert list(Dataset(FILES / name)) == [
        {"kind": "cat", "size": "S", "tags": ["a"]},
        {"kind": "a name too long to be inline", "size": "L", "tags": []},
        {"kind": None, "size": "S", "tags": ["b", "a"]},
    ]


def test_duckdbs_types_keep_their_values():
    assert Dataset(FILES / "duckdb.parquet")[0] == {
        "span": struct.pack("<3I", 1, 2, 3000),
        "forever": 2**63 - 1,
        "narrow": 12.5,
        "id": 2**53 + 1,
    }


@pytest.mark.parametrize("kind", [pa.string(), pa.string_view()])
def test_dictionaries_that_cannot_be_merged_are_read(tmp_path, kind):
    """Together they outgrow their indices, and each has a null."""
    words = [[f"{batch}-{word}" for word in range(100)] + [None] for batch in range(3)]
    indices = pa.array(range(101), pa.int8())
    arrays = [pa.DictionaryArray.from_arrays(indices, pa.array(each, kind)) for each in words]
    batches = [
        pa.record_batch({"a": each, "b": pa.StructArray.from_arrays([each], ["c"])}) for each in arrays
    ]
    with pa.ipc.new_stream(str(tmp_path / "t"), batches[0].schema) as writer:
        writer.write_table(pa.Table.from_batches(batches))
    expected = [word for each in words for word in each]
    assert values(Dataset(tmp_path / "t"), "a") == values(Dataset(tmp_path / "t"), "b.c") == expected


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_from_before_0_15_is_read(tmp_path, new):
    table = pa.table({"id": range(10), "kind": pa.array(["a", "b"] * 5).dictionary_encode()})
    write_arrow(new, use_legacy_format=True, metadata_version=pa.ipc.MetadataVersion.V4)(
        table, tmp_path / "t"
    )
    assert b"\xff" * 4 not in (tmp_path / "t").read_bytes()[:12]
    (tmp_path / "gz").write_bytes(gzip.compress((tmp_path / "t").read_bytes()))
    for data in (Dataset(tmp_path / "t"), Dataset(tmp_path / "t", format="arrow"), Dataset(tmp_path / "gz")):
        assert list(data) == table.to_pylist()


def test_what_is_not_read_is_not_called_damaged(tmp_path):
    table = pa.table({"id": [1]})
    write_arrow(pa.ipc.new_stream)(table, tmp_path / "streams")
    (tmp_path / "streams").write_bytes((tmp_path / "streams").read_bytes() * 2)
    pq.write_table(table, tmp_path / "encrypted")
    (tmp_path / "encrypted").write_bytes((tmp_path / "encrypted").read_bytes().replace(b"PAR1", b"PARE"))
    (tmp_path / "feather").write_bytes(b"FEA1" + bytes(range(1, 60)) + b"FEA1")
    for path, problem in {
        FILES
        / "polars-int128.arrow": "uses something that pyarrow .* lacks: Integers with more than 64 bits",
        tmp_path / "streams": "Keep each stream in a file of its own",
        tmp_path / "encrypted": "is encrypted",
        tmp_path / "feather": "Feather 1",
    }.items():
        with pytest.raises(DataError, match=problem) as error:
            Dataset(path)[0]
        assert "damaged" not in error.value.args[0]
