import gzip
import json
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader import ConfigError, DataError, Dataset, Field, Loader
from tests.helpers import python_command, run
from tests.kinds import WRITERS, open_kind, write_kind
from tests.writers import npy_bytes, tar_bytes, tfrecord_frame
from workers.io import content

ZEROS = gzip.compress(bytes(64 << 20), 1)


def lying_arrow():
    """Its one compressed buffer claims a terabyte."""
    table = pa.table({"a": pa.array([0] * 12345, pa.int8())})
    with pa.ipc.new_stream(
        out := pa.BufferOutputStream(), table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
    ) as writer:
        writer.write(table)
    return (
        out.getvalue()
        .to_pybytes()
        .replace(struct.pack("<q", 12345) + b"\x28\xb5", struct.pack("<q", 2**40) + b"\x28\xb5")
    )


def test_bombs_are_refused_at_the_default_limits_within_a_memory_cap(tmp_path):
    giant = struct.pack(">4B3I", 0, 0, 8, 3, 2**20, 2**10, 2**10)
    bombs = {
        "record": (gzip.compress(tfrecord_frame(b"", claimed_length=2**40)[:12]) + ZEROS * 40, "RECORD_SIZE"),
        "line": (gzip.compress(b'{"a": "') + ZEROS * 40, "RECORD_SIZE"),
        "rows": (gzip.compress(giant) + ZEROS * 40, "DECOMPRESSED_SIZE"),
        "arrow": (lying_arrow(), "DECOMPRESSED_SIZE"),
        "nested": (b'{"a": ' + b"[" * 10**6 + b"]" * 10**6 + b"}", "NESTING"),
        "config.yaml": (b"#" * (17 << 20), "CONFIG_SIZE"),
    }
    for name, (bomb, _) in bombs.items():
        (tmp_path / name).write_bytes(bomb)
    script = """
        import resource, sys
        import psutil, pyarrow.compute, pyarrow.json
        from loader import Dataset, Loader, LoaderError

        cap = psutil.Process().memory_info().data + (400 << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        for path in sys.argv[1:]:
            try:
                Loader.from_config(path) if path.endswith(".yaml") else Dataset(path, fields=["a"])[0]
            except LoaderError as error:
                print(error)
    """
    said = run(python_command(script, *(tmp_path / name for name in bombs))).splitlines()
    for line, (name, (_, limit)) in zip(said, bombs.items(), strict=True):
        assert name in line and f"raise SHARDLOADER_MAX_{limit}" in line


@pytest.mark.parametrize(
    "kind", [kind for kind in WRITERS if "parquet" not in kind and kind not in ("feather", "arrows")]
)
def test_the_record_limit_can_be_moved_whatever_the_cache_has(tmp_path, monkeypatch, kind):
    assert len(open_kind(write_kind(tmp_path, kind), kind)) == 300
    monkeypatch.setenv("SHARDLOADER_MAX_RECORD_SIZE", "10")
    with pytest.raises(DataError, match=r"record 0.*over the limit of 10.*SHARDLOADER_MAX_RECORD_SIZE"):
        len(open_kind(tmp_path, kind))


@pytest.mark.parametrize("kind", ["jsonl.bz2", "tar.xz", "parquet", "feather"])
def test_a_datasets_limits_go_with_it_to_its_workers(tmp_path, monkeypatch, kind):
    with monkeypatch.context() as patch:
        patch.setenv("SHARDLOADER_MAX_DECOMPRESSED_SIZE", "2KiB")
        data = open_kind(write_kind(tmp_path, kind), kind)
    with Loader(data, 9, workers=2) as loader, pytest.raises(DataError, match="over the limit of 2,048"):
        list(loader)


def test_nesting_is_limited_in_columns_and_arrays_too(tmp_path, monkeypatch):
    pq.write_table(pa.table({"a": [[[{"b": [1]}]]]}), tmp_path / "table")
    (tmp_path / "array").write_bytes(npy_bytes([[[[[1]]]]]))
    (tmp_path / "lines").write_text(json.dumps({"a": [[{"b": [1]}]]}))
    for name in ("table", "array", "lines"):
        monkeypatch.setenv("SHARDLOADER_MAX_NESTING", "3")
        with pytest.raises(DataError, match="SHARDLOADER_MAX_NESTING"):
            Dataset(tmp_path / name)[0]
        monkeypatch.setenv("SHARDLOADER_MAX_NESTING", "4")
        assert len(Dataset(tmp_path / name)[0]) == 1


def test_a_compressed_member_is_a_record_too(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_MAX_RECORD_SIZE", "1MB")
    (tmp_path / "t").write_bytes(tar_bytes([("a.txt.gz", ZEROS)]))

    with pytest.raises(DataError, match=r"field 'txt.gz': decompresses to .*RECORD_SIZE"):
        Dataset(tmp_path / "t", fields={"text": Field("txt.gz", dtype=str)})[0]


def test_a_limit_that_is_no_size_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_MAX_RECORD_SIZE", "lots")
    with pytest.raises(ConfigError, match="SHARDLOADER_MAX_RECORD_SIZE is 'lots'"):
        Dataset(write_kind(tmp_path, "npy"))


def test_a_large_compressed_file_is_held_on_disk_under_no_name(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "_LARGEST_IN_MEMORY", 1000)
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / "cache"))
    data = Dataset(write_kind(tmp_path / "data", "tfrecord.gz"))
    assert [record["id"] for record in data] == list(range(300))
    with open("/proc/self/maps") as maps:
        assert any(str(tmp_path / "cache") in line and "(deleted)" in line for line in maps)
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["index-v2"]
