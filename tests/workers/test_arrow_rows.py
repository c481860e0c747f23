"""Local Arrow files that are read at random, for a window of all the records."""

import numpy as np
import pyarrow as pa
import pytest

from loader import DataError, Dataset, Loader
from tests.helpers import digests
from workers.orders import shuffle
from workers.readers.file_shards import FileShards


def write(path, ids, new=pa.ipc.new_stream, id_type="int64", **options):
    table = pa.table(
        {
            "id": pa.array(ids, id_type),
            "tokens": [[n] * (n % 5) for n in ids],
            "text": [f"text {n}" if n % 7 else None for n in ids],
            "kind": pa.array([f"{ids[0]} {n % 3}" for n in ids]).dictionary_encode(),
            "image": [{"bytes": bytes(n % 9), "path": None} for n in ids],
        }
    )
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=16)


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "0", range(100))
    write(tmp_path / "1", range(100, 150), pa.ipc.new_file)
    write(tmp_path / "2", range(150, 300), id_type="int32")
    return tmp_path


@pytest.fixture
def loads(monkeypatch):
    """The shards that are loaded, once the data is larger than the default window."""
    found, real = [], FileShards._load
    monkeypatch.setattr(shuffle, "_MOST_WINDOW_BYTES", 5_000)
    monkeypatch.setattr(FileShards, "_load", lambda self, *given: found.append(given) or real(self, *given))
    return found


@pytest.mark.parametrize("fields", [None, ["tokens", "kind"]])
def test_it_gives_the_same_batches_and_loads_no_shard(folder, fields, request):
    def batches(**options):
        data = Dataset(folder, fields=fields, default=0).select([*range(290), 3, 3])
        return digests(Loader(data, 32, shuffle=True, **options), 2)

    expected, loads = batches(workers=0), request.getfixturevalue("loads")
    for options in ({"workers": 0}, {"executor": "threads"}, {"workers": 1}):
        assert batches(shuffle_window=292, **options) == expected
    assert loads == []
    assert batches(workers=0) != expected and loads


def test_compressed_batches_are_still_loaded(tmp_path, loads):
    with pa.ipc.new_file(
        tmp_path / "a",
        (table := pa.table({"x": np.zeros(9_000)})).schema,
        options=pa.ipc.IpcWriteOptions(compression="zstd"),
    ) as writer:
        writer.write_table(table)
    assert (
        len(list(Loader(Dataset(tmp_path), 900, shuffle=True, shuffle_window=9_000, workers=0))) == 10
        and loads
    )


def test_a_damaged_offset_is_a_bad_record(tmp_path, loads):
    table = pa.table({"text": [f"{n:07}" for n in range(2_000)]})
    with pa.ipc.new_stream(tmp_path / "a", table.schema) as writer:
        writer.write_table(table, max_chunksize=500)
    data = (tmp_path / "a").read_bytes()
    before, offset, after = data.rpartition(np.array([693, 700], "<i4").tobytes())
    (tmp_path / "a").write_bytes(before + offset[:4] + np.int32(2**30).tobytes() + after)
    (tmp_path / "0").write_bytes(data)
    options = {"shuffle": True, "shuffle_window": 4_000, "workers": 0}
    with pytest.raises(DataError, match=r"a, record (1599|1600): .*damaged"):
        list(Loader(Dataset(tmp_path), 50, **options))
    batches = list(Loader(Dataset(tmp_path), 50, on_error="skip", **options))
    assert sorted(np.concatenate([batch.index[~batch.mask] for batch in batches])) == [3_599, 3_600]
