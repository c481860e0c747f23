"""`Loader(disk_cache=...)`, the caps on the other caches, and `loader cache`."""

import errno
import os
import threading

import pytest
from typer.testing import CliRunner

from loader import ConfigError, Dataset, File, Loader
from loader.cli import app
from loader.prefetch import requests
from tests.helpers import digests, eventually
from tests.kinds import WRITERS, open_kind, write_kind
from tests.stores import Front, files_in
from workers.common.disk_caches import DISK_CACHES, INDEXES, REMOTE
from workers.io import remote_cache

FILES = 24


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(requests, "_LEAST_PINNED_BYTES", 0)
    return tmp_path / "cache"


@pytest.fixture
def web(tmp_path):
    with Front(files_in(tmp_path)) as front:
        yield front


def served(web, folder, kind="tfrecord", files=FILES, each=1000):
    """The dataset, once it is indexed, and its size."""
    write_kind(folder, kind, [each] * files)
    data = open_kind(f"http://{web.address}/{folder.name}/part-{{0..{files - 1}}}.{kind}", kind)
    assert data.schema
    return data, sum(path.stat().st_size for path in folder.iterdir())


def epoch(web, data, number=0, **options):
    """Of a new loader, with the bytes that it fetched."""
    web.sent.clear()
    others = set(threading.enumerate())
    with Loader(data, 500, shuffle=True, shuffle_window=3000, **{"workers": 0} | options) as loader:
        loader.set_epoch(number)
        batches, fetched = digests(loader), web.sent.total()
    # Loads for the next epoch may be under way, and would be counted in it.
    if not options.get("workers") or options.get("executor"):
        eventually(lambda: all(each.name != "shardloader-io" for each in set(threading.enumerate()) - others))
    return batches, fetched


def kept_bytes():
    return sum(status.st_size for _, status in REMOTE.files())


@pytest.mark.parametrize("kind", ["tfrecord", "parquet", "jsonl.zst"])
@pytest.mark.parametrize("how", [{}, {"executor": "threads", "workers": 2}, {"workers": 2}])
def test_data_that_fits_is_fetched_once(tmp_path, web, kind, how):
    data, size = served(web, tmp_path / "data", kind)
    assert epoch(web, data, disk_cache="1GiB", **how)[1] > size / 2
    batches, fetched = epoch(web, data, 1, disk_cache="1GiB", **how)
    assert fetched < size / 100 and batches == epoch(web, data, 1)[0]


def test_the_schemas_sample_is_kept_too(tmp_path, web):
    served(web, tmp_path / "data", "parquet")
    for most in (None, 100):
        web.sent.clear()
        data = Dataset(f"http://{web.address}/data/part-{{0..{FILES - 1}}}.parquet")
        Loader(data, 1, disk_cache="1GiB").describe()
        assert web.sent.total() < most if most else web.sent.total() > 10_000


def test_half_the_size_saves_nearly_half_in_every_epoch(tmp_path, web):
    data, size = served(web, tmp_path / "data", files=60, each=2000)
    epoch(web, data, disk_cache=size // 2)
    for number in (1, 2):
        assert epoch(web, data, number, disk_cache=size // 2)[1] <= 0.55 * size
        assert kept_bytes() <= size // 2


def test_files_that_records_name_are_kept_too(tmp_path, web):
    for number in range(20):
        (tmp_path / f"{number}.bin").write_bytes(os.urandom(5000))
    names = Dataset.from_arrays({"name": [f"{number}.bin" for number in range(20)]})
    data = names.decode(data=File("name", f"http://{web.address}/"))
    first, second = (epoch(web, data, disk_cache="1MiB") for _ in range(2))
    assert first[0] == second[0] and first[1] > 90_000 and second[1] < 10_000


def test_damage_and_a_killed_writer_change_no_byte(tmp_path, web, cache):
    data, size = served(web, tmp_path / "data")
    expected, _ = epoch(web, data, disk_cache="1GiB")
    entries = sorted(path for path, status in REMOTE.files() if status.st_size > 10_000)
    entries[0].write_bytes(entries[0].read_bytes()[:-1])
    entries[1].write_bytes(entries[1].read_bytes()[:-9] + b"different")
    entries[2].rename(entries[2].with_name("tmpabcdefgh.partial"))
    (cache / "remote-v1/size").write_text("12")
    batches, fetched = epoch(web, data, disk_cache="1GiB")
    assert batches == expected and 0 < fetched < size / 4
    assert epoch(web, data, disk_cache="1GiB")[1] < 100  # a byte for each look at a file's version


def test_a_full_disk_changes_no_byte(tmp_path, web, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    data, _ = served(web, tmp_path / "data")
    monkeypatch.setattr(os, "replace", fail)
    assert epoch(web, data, disk_cache="1GiB")[0] == epoch(web, data)[0]
    assert kept_bytes() < 100


def test_a_replaced_file_is_fetched_again(tmp_path, web):
    def ids():
        (batch,) = Loader(Dataset(f"http://{web.address}/a.jsonl"), 3, disk_cache="1MiB", workers=0)
        return batch["id"].tolist()

    for numbers in ([1, 1, 1], [24, 24, 24], [47, 47, 47]):
        (tmp_path / "a.jsonl").write_bytes(WRITERS["jsonl"](numbers))
        assert ids() == numbers


def test_only_an_idle_dataset_makes_way_and_foreign_files_stay(tmp_path, web, cache, monkeypatch):
    monkeypatch.setattr(remote_cache, "_RECOUNT_SECONDS", 0)
    (old, size), (new, _) = served(web, tmp_path / "old"), served(web, tmp_path / "new", "jsonl")
    epoch(web, old, disk_cache=size)
    (mine := next(cache.glob("remote-v1/*/used")).with_name("notes.txt")).write_text("mine")
    epoch(web, new, disk_cache=size)
    assert epoch(web, old, disk_cache=size)[1] < size / 4
    os.utime(mine.with_name("used"), (1, 1))
    whole = epoch(web, new, disk_cache=size)[1]
    assert epoch(web, new, disk_cache=size)[1] < whole / 2
    assert mine.read_text() == "mine" and kept_bytes() <= size


def test_the_index_cache_stays_within_its_cap(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_MAX_INDEX_CACHE", "40KiB")
    data = Dataset(write_kind(tmp_path / "data", "jsonl", [3] * 60))
    assert sum(batch.mask.sum() for batch in Loader(data, 7, shuffle=True, workers=0)) == 180
    assert 0 < len(list(INDEXES.files())) <= 10


def test_the_command_shows_and_clears_only_our_files(tmp_path, web, cache):
    def command(*words):
        return CliRunner().invoke(app, ["cache", *words], catch_exceptions=False).output.splitlines()

    def files(lines):
        return {
            line.split()[0]: int(line.split()[1]) for line in lines if line.partition(" ")[0] in DISK_CACHES
        }

    epoch(web, served(web, tmp_path / "data")[0], disk_cache="1GiB")
    (mine := cache / "index-v2/notes.txt").write_text("mine")
    assert files(command())["index"] == FILES and files(command())["remote"] >= FILES
    assert files(command("remote", "--clear")) == {"remote": 0} and files(command())["index"] == FILES
    assert set(files(command("--clear")).values()) == {0} and mine.exists()
    with pytest.raises(ConfigError, match="index"):
        command("indx")
