import hashlib
import itertools
import os
import struct
import zlib
from pathlib import Path

import google_crc32c
import numpy as np
import pytest

from loader import DataError, Dataset, Loader
from loader.executors.inline import LOCAL_INDEXER
from tests.helpers import digests, eventually, python_command, start
from tests.kinds import WRITERS, assert_holds_its_records, open_kind, write_kind
from tests.writers import example, tfrecord_frame, write_tfrecord
from workers.readers import files, mapped_files, read_ahead


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "index-v2"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").mkdir()
    return write_tfrecord(tmp_path / "data" / "0", [example(id=[i]) for i in range(10_000)])


def read(path):
    """The sum of the ids, and how many scans that took."""
    before = LOCAL_INDEXER.scans
    total = sum(batch["id"][batch.mask].sum() for batch in Loader(Dataset(path), 4096, workers=0))
    return total, LOCAL_INDEXER.scans - before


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


def test_a_file_that_is_read_without_mapping_may_be_touched_but_not_changed(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(mapped_files, "MOST_MAPPED", 2)
    paths = [write_tfrecord(tmp_path / f"{i}", [example(id=[i])] * 50) for i in range(10)]
    loader = Loader(Dataset(paths), 100, shuffle=True, workers=0)
    first = sorted(i for batch in loader for i in batch["id"])
    os.utime(paths[9], (1, 1))
    assert sorted(i for batch in loader for i in batch["id"]) == first
    write_tfrecord(paths[9], [example(id=[99])] * 50)
    with pytest.raises(DataError, match=r"9: .*is no longer the file"):
        list(loader)


@pytest.mark.parametrize("shuffle", [False, True])
def test_files_past_the_limit_are_neither_kept_mapped_nor_opened_again(tmp_path, cache, monkeypatch, shuffle):
    monkeypatch.setattr(mapped_files, "MOST_MAPPED", 5)
    paths = [write_tfrecord(tmp_path / f"{i}", [example(id=[i])] * 600) for i in range(40)]
    opened, original = [], files.CatalogFiles.opened
    loader = Loader(Dataset(paths), 10, shuffle=shuffle, workers=0)
    ids = [next(batches := iter(loader))["id"]]
    monkeypatch.setattr(files.CatalogFiles, "opened", lambda *each: opened.append(each[1]) or original(*each))
    assert sorted(np.concatenate([*ids, *(batch["id"] for batch in batches)])) == sorted([*range(40)] * 600)
    assert len(opened) == len(set(opened))
    assert Path("/proc/self/maps").read_text().count(str(tmp_path) + "/") <= 5 + 1


def test_more_files_than_may_be_mapped_are_all_read(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(mapped_files, "MOST_MAPPED", 20)
    paths = [write_tfrecord(tmp_path / f"{i}", [example(id=[i])]) for i in range(600)]
    loader = Loader(Dataset(paths), 7, shuffle=True, workers=0)
    for _ in range(2):
        assert sorted(i for batch in loader for i in batch["id"][batch.mask]) == list(range(600))


@pytest.mark.parametrize("is_structured", [False, True])
def test_arrays_in_more_files_than_may_be_mapped_give_the_same_bytes(
    tmp_path, cache, monkeypatch, is_structured
):
    random = np.random.default_rng(0)
    for number in range(60):
        rows = random.integers(100, size=(random.integers(9), 2 + number % 3)).astype("<>"[number % 2] + "i4")
        named = np.rec.fromarrays([rows[:, 0], rows[:, 1] / 2], names="a,b")
        np.save(tmp_path / f"{number}.npy", named if is_structured else rows)

    def read():
        return digests(Loader(Dataset(tmp_path / "*.npy"), 32, shuffle=True, workers=0))

    expected, opened, original = read(), [], files.CatalogFiles.opened
    monkeypatch.setattr(mapped_files, "MOST_MAPPED", 5)
    assert read() == expected
    next(batches := iter(Loader(Dataset(tmp_path / "*.npy"), 2, shuffle=True, workers=0)))
    monkeypatch.setattr(files.CatalogFiles, "opened", lambda *each: opened.append(each[1]) or original(*each))
    assert len(list(batches)) > 60 and len(opened) == len(set(opened))


@pytest.mark.parametrize("kind", ["tfrecord", "npy"])
def test_files_are_read_ahead_once_a_read_has_waited_for_storage(tmp_path, cache, monkeypatch, kind):
    folder, ranges = write_kind(tmp_path / "data", kind), set()
    original = read_ahead.ReadAhead._bytes_of
    monkeypatch.setattr(
        read_ahead.ReadAhead, "_bytes_of", lambda *a: ranges.add(original(*a)) or original(*a)
    )
    for waits in (itertools.repeat(0), itertools.count()):
        assert not ranges
        monkeypatch.setattr(read_ahead, "storage_reads", waits.__next__)
        with Loader(Dataset(folder), 4, shuffle=True, workers=1, executor="threads") as loader:
            digests(loader)
    whole = {(str(path), 0, path.stat().st_size) for path in folder.iterdir()}
    eventually(lambda: len(ranges) > 1)
    assert ranges <= whole


def test_an_index_from_version_1_of_the_cache_is_used_without_a_scan(path, cache):
    content, status = path.read_bytes(), path.stat()
    last = len(content) - 4096
    digest = hashlib.blake2b(b"".join(content[at : at + 4096] for at in (0, last // 2, last)), digest_size=16)
    sizes = (len(tfrecord_frame(example(id=[i]))) for i in range(10_000))
    body = struct.pack("<10001q", 0, *itertools.accumulate(sizes))
    fields = (
        status.st_size,
        status.st_mtime_ns,
        digest.digest(),
        b"tfrecord",
        10_000,
        google_crc32c.value(body),
    )
    header = struct.pack("<8sQq16s32sQI", b"SLINDEX1", *fields)
    entry = cache.with_name("index-v1") / hashlib.blake2b(bytes(path), digest_size=16).hexdigest()
    entry.parent.mkdir(parents=True)
    entry.write_bytes(header + struct.pack("<I", zlib.crc32(header)) + body)
    assert [read(path), read(path)] == [(TOTAL, 0), (TOTAL, 0)]
    assert len(os.listdir(cache)) == 1


def test_ranks_that_start_at_once_leave_one_sound_entry_for_each_file(tmp_path, cache):
    folder = write_kind(tmp_path / "data", "tar.xz", counts=[20] * 30)
    script = "import loader, sys; print(flush=True); input(); print(len(loader.Dataset(sys.argv[1])))"
    ranks = [start(python_command(script, folder)) for _ in range(4)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    assert [rank.communicate() for rank in ranks] == [("600\n", "")] * 4
    before = LOCAL_INDEXER.scans
    assert len(list(Dataset(folder))) == 600
    assert (len(os.listdir(cache)), LOCAL_INDEXER.scans) == (30, before)


@pytest.mark.parametrize("kind", ["parquet", "jsonl.zst", "npy", "mdb"])
def test_other_formats_need_no_writable_cache_and_name_a_file_that_changes(tmp_path, cache, kind):
    cache.parent.touch()
    batches = Loader(open_kind(write_kind(tmp_path / "data", kind), kind), 100, workers=0).forever()
    for batch in itertools.islice(batches, 3):
        assert_holds_its_records(batch)
    (tmp_path / f"data/part-3.{kind}").write_bytes(WRITERS[kind](range(99)))
    with pytest.raises(DataError, match=f"part-3.{kind}: is no longer the file"):
        list(itertools.islice(batches, 12))
