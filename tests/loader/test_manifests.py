import os
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from loader import ConfigError, DataError, Dataset, Loader, Writer
from loader.cli import app
from tests.helpers import ROOT, digests
from tests.images import encoded
from tests.kinds import WRITERS, open_kind, write_kind
from tests.stores import KEY, SECRET, Front, files_in, needs_s3, relay_to, running_s3, upload
from workers.readers import file_shards
from workers.schema import infer


@pytest.fixture(autouse=True)
def forget(tmp_path, monkeypatch):
    """Makes this a node that has never seen the files."""
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: shutil.rmtree(tmp_path / "cache", ignore_errors=True)


def index(*arguments, workers=0):
    words = ["index", *map(str, arguments), "--workers", str(workers)]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def epoch(data, **options):
    loader = Loader(data, 16, shuffle=True, **{"workers": 0} | options)
    return digests(loader), loader.state_dict()


@pytest.mark.parametrize("kind", WRITERS)
def test_a_manifest_gives_the_files_batches_and_state(tmp_path, forget, kind):
    folder = write_kind(tmp_path / "data", kind)
    index(folder, "-o", tmp_path / "a.manifest", *["--format", "recordio/example"] * (kind == "rec"))
    forget()
    assert epoch(open_kind(tmp_path / "a.manifest", kind)) == epoch(open_kind(folder, kind))


@pytest.mark.parametrize("kind", ["tfrecord", "parquet"])
def test_workers_write_and_read_one(tmp_path, kind):
    folder = write_kind(tmp_path / "data", kind)
    index(folder, "-o", tmp_path / "a.manifest", workers=2)
    assert epoch(Dataset(tmp_path / "a.manifest"), workers=2) == epoch(Dataset(folder))


def test_one_of_class_folders_has_their_classes(tmp_path, forget):
    for number, name in enumerate(("cat/1.png", "cat/2.png", "dog/1.png")):
        (path := tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(np.full((2, 2, 3), number, np.uint8), "PNG"))
    index(tmp_path / "pets", "-o", tmp_path / "a.manifest")
    forget()
    listed = Dataset(tmp_path / "a.manifest")
    assert epoch(listed) == epoch(Dataset(tmp_path / "pets")) and list(listed.classes) == ["cat", "dog"]


def test_it_moves_with_its_files_and_is_no_data_among_them(tmp_path, forget):
    expected = epoch(Dataset(folder := write_kind(tmp_path / "data", "jsonl")))
    for _ in range(2):
        index(folder, "-o", folder / "train.manifest")
    shutil.copytree(folder, copy := tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(folder)
    forget()
    assert epoch(Dataset(copy / "train.manifest")) == epoch(Dataset(copy)) == expected


def test_one_of_version_1_still_opens_with_its_partition_columns():
    tables = ROOT / "tests/fixtures/tables"
    assert "id" in (listed := Dataset(tables / "events.manifest")).schema
    assert epoch(listed) == epoch(Dataset(tables / "events"))


def test_indexing_again_reads_only_the_new_files(tmp_path, forget):
    folder, path = write_kind(tmp_path / "data", "jsonl", [5] * 4), tmp_path / "a.manifest"
    index(folder, "-o", path)
    forget()
    (folder / "part-9.jsonl").write_bytes(WRITERS["jsonl"](range(20, 23)))
    assert "23 records in 5 files, of which 4 were in it already" in index(folder, "-o", path)
    assert len(list(tmp_path.glob("cache/index-v2/*"))) == 1
    assert epoch(Dataset(path)) == epoch(Dataset(folder))


def test_indexing_again_on_a_new_machine_fetches_no_file_that_is_unchanged(tmp_path, forget):
    folder, path = write_kind(tmp_path / "data", "jsonl", [50] * 12), tmp_path / "a.manifest"
    with Front(files_in(folder)) as front:
        index(urls := f"http://{front.address}/part-{{0..11}}.jsonl", "-o", path)
        forget()
        (folder / "part-3.jsonl").write_bytes(WRITERS["jsonl"](range(7)))
        assert "557 records in 12 files, of which 11 were in it already" in index(urls, "-o", path)
    assert len(list(tmp_path.glob("cache/index-v2/*"))) == 1


@pytest.mark.parametrize("kind", ["tfrecord", "jsonl.zst", "parquet"])
def test_a_file_is_checked_when_it_is_reached(tmp_path, forget, monkeypatch, kind):
    monkeypatch.setattr(infer, "SAMPLE_RECORDS", 8)  # or the schema's sample would reach every file
    folder, path = write_kind(tmp_path / "data", kind, [300] * 40), tmp_path / "a.manifest"
    index(folder, "-o", path)
    forget()
    os.utime(folder / f"part-3.{kind}", (1, 1))  # which is no change
    (folder / f"part-37.{kind}").write_bytes(WRITERS[kind](range(300)))
    delivered = 0
    with pytest.raises(DataError, match=r"part-37.* has changed since .*a.manifest .*`loader index`"):
        for batch in Loader(Dataset(path, fields=["id"]), 100, workers=0):
            delivered += len(batch.index)
    assert 0 < delivered <= 37 * 300


@pytest.mark.parametrize("kind", ["parquet", "tfrecord.gz"])
def test_the_requests_before_the_first_batch_do_not_grow_with_the_files(tmp_path, forget, monkeypatch, kind):
    def requests_for(count):
        folder = write_kind(tmp_path / str(count), kind, [40] * count)
        with Front(files_in(folder)) as web:
            index(f"http://{web.address}/part-{{0..{count - 1}}}.{kind}", "-o", folder / "a.manifest")
            forget()
            web.requests.clear()
            data = Dataset(f"http://{web.address}/a.manifest")
            loader = Loader(data, 8, shuffle=True, shuffle_window=80, workers=0)
            assert len(loader) == 5 * count
            assert len(web.requests) < 10
            loader.describe()
            return len(web.requests)

    monkeypatch.setattr(file_shards, "_LEAST_SAMPLE_BYTES", 0)  # below which all of the data is sampled
    assert requests_for(400) <= 1.2 * requests_for(100) < 200


@needs_s3
def test_without_one_a_warm_start_asks_for_the_listing_and_not_for_each_file(tmp_path, monkeypatch):
    with running_s3() as address, Front(relay_to(address)) as front:
        upload(address, write_kind(tmp_path / "data", "tfrecord", [3] * 60), "train")
        variables = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "REGION": "us-east-1"}
        for name, value in (variables | {"ENDPOINT_URL": f"http://{front.address}"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        assert len(Dataset("s3://data/train/")) == 180
        front.requests.clear()
        assert len(Dataset("s3://data/train/")) == 180
        assert len({each for each in front.requests if "part-" in each}) <= 2  # which tell the format


@pytest.mark.parametrize("keep", [10, 30, -1])
def test_a_cut_off_manifest_says_how_to_mend_it(tmp_path, keep):
    index(folder := write_kind(tmp_path / "data", "jsonl"), "-o", path := tmp_path / "a.manifest")
    path.write_bytes(path.read_bytes()[: keep if keep > 0 else -40])
    with pytest.raises(DataError, match=r"a.manifest: .*Write it again with `loader index`"):
        len(Dataset(path))
    index(folder, "-o", path)
    assert len(Dataset(path)) == 300


def test_another_programs_manifest_is_read_as_data_and_never_replaced(tmp_path):
    (path := tmp_path / "train.manifest").write_bytes(content := WRITERS["jsonl"](range(5)))
    assert len(Dataset(path, format="jsonl")) == 5
    with pytest.raises(DataError, match="Choose another name"):
        Writer(tmp_path / "out", manifest=path)
    with pytest.raises(ConfigError, match=r"ends in \.manifest"):
        Writer(tmp_path / "out", manifest=tmp_path / "index.json")
    assert path.read_bytes() == content


def test_a_writer_writes_one_and_replaces_it_with_its_shards(tmp_path):
    folder = tmp_path / "out"
    for count in (25, 12):
        with Writer(folder, shard_records=10, manifest=folder / "train.manifest", overwrite=True) as writer:
            for number in range(count):
                writer.write({"id": number})
        assert epoch(Dataset(folder / "train.manifest")) == epoch(Dataset(writer.paths))
        assert len(Dataset(folder)) == count
