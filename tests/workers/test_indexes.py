import os

import pytest

from loader import DataError, Dataset, Loader
from loader.pool import LOCAL_INDEXES
from tests.writers import example, write_tfrecord
from workers.formats import mapped_files


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "index-v1"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").mkdir()
    return write_tfrecord(tmp_path / "data" / "0", [example(id=[i]) for i in range(10_000)])


def read(path):
    """The sum of the ids, and how many scans that took."""
    before = LOCAL_INDEXES.scans
    total = sum(batch["id"][batch.mask].sum() for batch in Loader(Dataset(path), 4096, workers=0))
    return total, LOCAL_INDEXES.scans - before


TOTAL = sum(range(10_000))


def test_a_file_is_scanned_once_and_its_folder_is_not_written_to(path, cache):
    assert [read(path), read(path)] == [(TOTAL, 1), (TOTAL, 0)]
    assert (len(os.listdir(cache)), os.listdir(path.parent)) == (1, ["0"])


def test_a_rewritten_file_is_scanned_again_even_with_its_old_size_and_time(path, cache):
    read(path)
    status = path.stat()
    write_tfrecord(path, [example(id=[i]) for i in reversed(range(10_000))])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert read(path) == (TOTAL, 1)


@pytest.mark.parametrize("at", [0, 20, 75, 5000, None])
def test_a_damaged_cache_entry_is_rebuilt(path, cache, at):
    read(path)
    (entry,) = cache.iterdir()
    content = bytearray(entry.read_bytes())
    if at is None:
        del content[-8:]
    else:
        content[at] ^= 1
    entry.write_bytes(content)
    assert [read(path), read(path)] == [(TOTAL, 1), (TOTAL, 0)]


def test_a_cache_that_cannot_be_written_is_kept_in_memory(path, cache):
    cache.parent.touch()
    assert [read(path), read(path)] == [(TOTAL, 1), (TOTAL, 0)]


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda path: os.truncate(path, 100), "no longer the file"), (os.remove, "No such file")],
)
def test_a_file_that_changes_during_a_run_is_named(path, cache, change, message):
    batches = iter(Loader(Dataset(path), 1000, workers=0))
    next(batches)
    change(path)
    with pytest.raises(DataError, match=f"data/0: .*{message}"):
        next(batches)


def test_a_touched_file_reads_on(path, cache):
    batches = iter(Loader(Dataset(path), 1000, workers=0))
    next(batches)
    os.utime(path, (1, 1))
    assert len(list(batches)) == 9


def test_more_files_than_may_be_mapped_are_all_read(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(mapped_files, "_MOST_MAPPED", 20)
    paths = [write_tfrecord(tmp_path / f"{i}", [example(id=[i])]) for i in range(600)]
    loader = Loader(Dataset(paths), 7, shuffle=True, workers=0)
    for _ in range(2):
        assert sorted(i for batch in loader for i in batch["id"][batch.mask]) == list(range(600))
