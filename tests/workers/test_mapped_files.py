"""Storage that fails under a mapping, and mounts that refuse one."""

import errno
import gzip
import os
import signal
import subprocess
import tempfile
from functools import partial

import numpy as np
import pytest

from loader import DataError, Dataset, Loader, WorkerError
from loader.executors.inline import LOCAL_INDEXER
from tests.fuse import fail, mounted
from tests.helpers import python_command
from tests.internals import resolved
from tests.kinds import WRITERS, assert_holds_its_records, open_kind, write_kind
from tests.writers import example, npy_bytes, tar_bytes, tfrecord_frame, write_tfrecord
from workers.common.errors import UnreadableError
from workers.indexing import cache as index_cache
from workers.io import content
from workers.native import kernels
from workers.protocol.messages import Request
from workers.readers import checked
from workers.runtime.isolate import read_isolated

COUNT = 400
ROWS = [b"%04d" % number * 250 for number in range(COUNT)]
FILES = {
    "tfrecord/raw": b"".join(map(tfrecord_frame, ROWS)),
    "jsonl/raw": b"\n".join(ROWS),
    "webdataset": tar_bytes([(f"{number}.data", row) for number, row in enumerate(ROWS)]),
    "npy": npy_bytes(np.frombuffer(b"".join(ROWS), np.uint8).reshape(COUNT, -1)),
}
each_format = pytest.mark.parametrize("format", FILES)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    return tmp_path / "cache"


def rows_of(data, **options):
    with Loader(data, 50, on_error="skip", **{"workers": 0} | options) as loader:
        return [bytes(row) for batch in loader for row in batch["data"]]


@each_format
@pytest.mark.parametrize("options", [{}, {"executor": "threads", "workers": 2}], ids=["inline", "threads"])
def test_a_storage_error_is_not_skipped_and_the_records_come_once_it_has_passed(tmp_path, format, options):
    (tmp_path / "data/0").write_bytes(FILES[format])
    with mounted(tmp_path / "data", tmp_path / "mount") as mount:
        data = Dataset(mount / "0", format=format)
        assert len(data) == COUNT
        failure = fail(tmp_path / "data/0", 100_000, 100_001)
        with pytest.raises(UnreadableError, match=r"mount/0.*its storage failed") as caught:
            rows_of(data, timeout=2, **options)
        assert caught.value.record is None
        failure.unlink()
        assert rows_of(data, **options) == ROWS


@pytest.mark.ray
def test_a_storage_error_on_ray_blames_no_record_and_ends_no_worker(tmp_path):
    (tmp_path / "data/0").write_bytes(FILES["tfrecord/raw"])
    with mounted(tmp_path / "data", tmp_path / "mount") as mount:
        data = Dataset(mount / "0", format="tfrecord/raw")
        assert data[0]["data"] == ROWS[0]
        failure = fail(tmp_path / "data/0", 100_000, 100_001)
        with pytest.raises(UnreadableError, match="its storage failed"):
            rows_of(data, workers=1)
        failure.unlink()
        assert rows_of(data, workers=1) == ROWS


@pytest.mark.parametrize("kind", ["tfrecord", "tar", "mdb"])
def test_an_index_made_during_a_storage_error_is_not_kept(tmp_path, kind):
    (path := tmp_path / "data/0").write_bytes(WRITERS[kind](range(3000)))
    size = path.stat().st_size
    with mounted(tmp_path / "data", tmp_path / "mount") as mount:
        failure = fail(path, size // 4, size // 4 + 8192)
        with pytest.raises(UnreadableError, match="its storage failed"):
            len(Dataset(mount / "0"))
        failure.unlink()
        assert len(Dataset(mount / "0")) == 3000


@each_format
@pytest.mark.parametrize("kept", [0, 200_000, -2000], ids=["nothing", "half", "nearly all"])
def test_a_file_that_shrinks_while_it_is_mapped_is_named_and_gives_no_zeros(tmp_path, format, kept):
    (path := tmp_path / "data/0").write_bytes(FILES[format])
    data = Dataset(path, format=format)
    assert bytes(data[0]["data"]) == ROWS[0]
    os.truncate(path, kept % FILES[format].rindex(ROWS[-1][:8]))
    for record in (COUNT - 2, COUNT - 1):
        with pytest.raises(DataError, match="data/0: is no longer the file"):
            data[record]


def test_a_change_among_many_files_is_not_taken_for_a_bad_record(tmp_path, monkeypatch):
    monkeypatch.setattr(checked, "_ALWAYS_CHECKED", 0)
    monkeypatch.setattr(checked, "_CHECK_SECONDS", 1000)
    path = write_tfrecord(tmp_path / "data/0", ROWS[:2])
    loader = Loader(Dataset(path, format="tfrecord/raw"), 2, workers=0, on_error="skip")
    assert len(list(loader)) == 1
    os.truncate(path, 1500)  # within a page, so there is no signal
    with pytest.raises(DataError, match="is no longer the file"):
        list(loader)


def test_a_mapped_index_that_fails_is_made_again(tmp_path, cache):
    data = Dataset(write_tfrecord(tmp_path / "data/0", [example(id=[i]) for i in range(9000)]))
    assert data[0]["id"] == 0
    os.truncate(*cache.glob("index-*/*"), 0)
    scans = LOCAL_INDEXER.scans
    assert (data[8999]["id"], LOCAL_INDEXER.scans) == (8999, scans + 1)


def test_an_index_that_fails_is_not_sent_to_another_node(tmp_path, cache):
    path = str(write_tfrecord(tmp_path / "data/0", [example(id=[i]) for i in range(9000)]))
    assert len(Dataset(path)) == 9000
    index = index_cache.load(path, with_body=True).index
    assert index_cache.copied(index, path).numbers[-1] == os.path.getsize(path)
    os.truncate(*cache.glob("index-*/*"), 0)
    with pytest.raises(UnreadableError, match=r"its index .*SHARDLOADER_CACHE_DIR"):
        index_cache.copied(index, path)


@pytest.mark.parametrize("format", ["tfrecord/raw", "npy"])
def test_an_unpacked_copy_that_fails_is_made_again(tmp_path, monkeypatch, cache, format):
    monkeypatch.setattr(content, "_LARGEST_IN_MEMORY", 100_000)
    monkeypatch.setattr(tempfile, "TemporaryFile", partial(tempfile.NamedTemporaryFile, delete=False))
    (tmp_path / "data/0").write_bytes(gzip.compress(FILES[format]))
    data = Dataset(tmp_path / "data/0", format=format)
    assert bytes(data[0]["data"]) == ROWS[0]
    copies = list(cache.glob("tmp*"))
    for copy in copies:
        os.truncate(copy, 0)
    assert copies and bytes(data[COUNT - 1]["data"]) == ROWS[-1]


@pytest.mark.parametrize("options", [{}, {"executor": "threads", "workers": 2}], ids=["inline", "threads"])
def test_a_failure_of_a_users_mapped_array_is_raised_until_it_has_passed(tmp_path, options):
    (path := tmp_path / "data/0").write_bytes(FILES["npy"])
    data = Dataset.from_arrays({"data": np.load(path, mmap_mode="r")})
    assert rows_of(data, **options) == ROWS
    os.truncate(path, 100_000)
    with pytest.raises(UnreadableError, match="memory-mapped array can't be read"):
        rows_of(data, timeout=2, **options)
    path.write_bytes(FILES["npy"])
    assert rows_of(data, **options) == ROWS


SCRIPT = """
import faulthandler, mmap, os, resource, sys
from loader import DataError, Dataset
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
ours, theirs, steps = sys.argv[1:]
data = Dataset(ours, format="tfrecord/raw")
for step in steps.split():
    data[0] if step == "read" else getattr(faulthandler, step)()
os.truncate(ours, 0)
try:
    data[300]
except DataError:
    print("raised", flush=True)
with open(theirs, "r+b") as file:
    mapped = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
print(mapped[0])
"""


@pytest.mark.parametrize("steps", ["read", "enable read", "read enable", "read enable read disable"])
def test_another_handler_of_the_signal_changes_nothing_and_other_mappings_still_end_the_process(
    tmp_path, steps
):
    for name in ("ours", "theirs"):
        (tmp_path / name).write_bytes(FILES["tfrecord/raw"])
    command = python_command(SCRIPT, tmp_path / "ours", tmp_path / "theirs", steps)
    ended = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (ended.stdout, ended.returncode) == ("raised\n", -signal.SIGBUS)
    assert ended.stderr.count("Bus error") == (steps.count("enable") - steps.count("disable"))


def test_a_failure_of_a_mapping_in_users_code_is_blamed_on_no_record(tmp_path):
    def read_own_mapping(record):
        if os.getpid() != trainer and record["data"].startswith(b"0003"):
            mapped = np.memmap(own, np.uint8, "w+", shape=4096)
            os.truncate(own, 0)
            mapped.sum()
        return record

    own, path = tmp_path / "own", write_tfrecord(tmp_path / "data/0", ROWS[:4])
    trainer = os.getpid()
    tree = resolved(Dataset(path, format="tfrecord/raw").map(read_own_mapping)).for_workers(None)
    with pytest.raises(WorkerError, match=r"SIGBUS.*np.memmap"):
        read_isolated(tree, Request(np.arange(4), skips_bad=True))


@pytest.mark.parametrize("kind", ["tfrecord", "tar", "jsonl", "npy", "mdb", "parquet", "tfrecord.gz"])
def test_a_mount_with_direct_io_gives_the_same_batches_as_a_disk(tmp_path, kind):
    def ids(folder):
        paths = [folder / name for name in sorted(os.listdir(tmp_path / "data/in"))]
        batches = list(Loader(open_kind(paths, kind), 100, shuffle=True, workers=0))
        for batch in batches:
            assert_holds_its_records(batch)
        return [batch.index.tolist() for batch in batches]

    folder = write_kind(tmp_path / "data/in", kind)
    with mounted(folder, tmp_path / "mount", direct_io=True) as mount:
        assert ids(mount) == ids(folder)


def test_a_cache_on_a_mount_with_direct_io_is_used(tmp_path, cache, monkeypatch):
    path = write_tfrecord(tmp_path / "data/0", [example(id=[i]) for i in range(9000)])
    assert len(Dataset(path)) == 9000
    with mounted(cache, tmp_path / "mount", direct_io=True) as mount:
        monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(mount))
        scans = LOCAL_INDEXER.scans
        assert (Dataset(path)[8999]["id"], LOCAL_INDEXER.scans) == (8999, scans)


@pytest.mark.parametrize("kind", ["tfrecord", "tar", "jsonl", "npy", "mdb", "tfrecord.gz"])
def test_data_and_caches_are_read_where_nothing_can_be_mapped(tmp_path, monkeypatch, kind):
    def refuse(descriptor, size):
        raise OSError(errno.ENODEV, "No such device")

    monkeypatch.setattr(kernels, "map_readable", refuse)
    monkeypatch.setattr(index_cache, "_LARGEST_COPIED", 0)
    monkeypatch.setattr(content, "_LARGEST_IN_MEMORY", 1000)
    data = open_kind(write_kind(tmp_path / "data/in", kind), kind)
    count, scans = len(data), LOCAL_INDEXER.scans
    batches = list(Loader(data, 100, shuffle=True, workers=0))
    for batch in batches:
        assert_holds_its_records(batch)
    assert sorted(i for batch in batches for i in batch.index) == list(range(count))
    assert LOCAL_INDEXER.scans == scans
