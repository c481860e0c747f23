"""Object storage: a real S3 server and a web server, behind a front that delays, cuts and fails reads."""

import functools
import itertools
import json
import logging
import os
import pickle
import tarfile
import traceback
from urllib.parse import quote

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather, fs

from loader import ConfigError, DataError, Dataset, Loader, LoaderError
from loader.cli import main
from tests.fixtures.record import HERE
from tests.helpers import digests, python_command, run
from tests.kinds import TOTAL, WRITERS, assert_holds_its_records, open_kind, write_kind
from tests.network import counting_way_out, needs_network_namespace
from tests.stores import KEY, SECRET, Front, files_in, mock_gcs, needs_s3, relay_to, running_s3, s3_at, upload
from tests.writers import JPEG, recordio_frame, write_frames
from workers.io.files import open_file
from workers.io.stores.base import Url
from workers.io.stores.filesystems import ArrowStore
from workers.io.stores.urls import split_url, without_credentials

OPTIONS = {"shuffle": True, "shuffle_window": 100, "workers": 0}


@pytest.fixture(scope="module")
def s3():
    with running_s3() as address:
        yield address


@pytest.fixture
def bucket(s3, monkeypatch):
    with Front(relay_to(s3)) as front:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{front.address}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        yield front


@pytest.fixture
def web(tmp_path):
    with Front(files_in(tmp_path)) as front:
        yield front


@pytest.fixture(params=["web", pytest.param("bucket", marks=needs_s3)])
def served(request, tmp_path):
    """A front, the pattern of the files behind it, and the folder that has the same."""
    front, folder = request.getfixturevalue(request.param), write_kind(tmp_path / tmp_path.name, "tfrecord")
    if request.param == "web":
        return front, f"http://{front.address}/{folder.name}/part-{{0..4}}.tfrecord", folder
    upload(request.getfixturevalue("s3"), folder, folder.name)
    return front, f"s3://data/{folder.name}/part-*", folder


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_reads_the_same_from_a_web_server_as_from_a_disk(web, tmp_path, kind):
    local = Loader(open_kind(write_kind(tmp_path / "a b é", kind), kind), 16, **OPTIONS)
    remote = Loader(open_kind(f"http://{web.address}/a b é/part-{{0..4}}.{kind}", kind), 16, **OPTIONS)
    assert digests(remote, epochs=2) == digests(local, epochs=2)
    assert remote.state_dict() == local.state_dict()


@needs_s3
@pytest.mark.parametrize("kind", ["parquet", "tar", "tfrecord.gz"])
def test_workers_read_s3_with_the_trainers_credentials(s3, bucket, tmp_path, kind):
    folder = write_kind(tmp_path, kind)
    for name in ("_SUCCESS", ".part-0.crc", "README.md"):
        (folder / name).write_text("not data")
    upload(s3, folder, f"ä b/{kind}")
    with Loader(open_kind(f"s3://data/ä b/{kind}", kind), 16, **OPTIONS | {"workers": 2}) as loader:
        assert digests(loader) == digests(Loader(open_kind(folder, kind), 16, **OPTIONS))


@needs_s3
def test_s3_is_named_by_url_options_or_by_a_filesystem(s3, tmp_path):
    upload(s3, write_kind(tmp_path, "jsonl"), "named/deep")
    query = f"?endpoint_override={s3}&scheme=http"
    for files, filesystem in [
        (f"s3://{KEY}:{quote(SECRET, safe='')}@data/named/**/part-?.jsonl{query}", None),
        (f"s3://{KEY}:{SECRET}@data/named/{query}", None),
        ("data/named/*/part-{0..4}.jsonl", s3_at(s3)),
        ("s3://data/named", s3_at(s3)),
        ("deep", fs.SubTreeFileSystem("data/named", s3_at(s3))),
    ]:
        data = pickle.loads(pickle.dumps(Dataset(files, filesystem=filesystem)))
        assert [record["id"] for record in data] == list(range(TOTAL))


@needs_s3
def test_a_listing_of_several_pages_is_read_whole(s3, bucket, tmp_path):
    for number in range(1030):
        (tmp_path / "cat").mkdir(exist_ok=True)
        (tmp_path / "cat" / f"{number}.jpg").write_bytes(JPEG + b"%d" % number)
    upload(s3, tmp_path, "pages")
    data = Dataset("s3://data/pages")
    assert (len(data), data.classes, data[-1]["image"]) == (1030, ["cat"], JPEG + b"1029")
    assert any("continuation-token" in request for request in bucket.requests)


@needs_s3
def test_an_image_costs_one_request_and_one_that_has_grown_is_named(s3, bucket, tmp_path):
    (tmp_path / "cat").mkdir()
    for number in range(20):
        (tmp_path / "cat" / f"{number}.jpg").write_bytes(JPEG + b"%d" % number)
    upload(s3, tmp_path, "images")
    data = Dataset("s3://data/images")
    assert data.schema
    bucket.requests.clear()
    assert [record["image"] for record in data] == [JPEG + b"%d" % number for number in range(20)]
    assert sum(".jpg" in request for request in bucket.requests) == 20
    (tmp_path / "cat" / "3.jpg").write_bytes(JPEG + b"longer")
    upload(s3, tmp_path, "images")
    with pytest.raises(DataError, match=r"3.jpg: no longer has the"):
        list(Loader(data, 20, workers=0))


@needs_s3
def test_a_folders_own_records_count_on_s3_too(s3, bucket, tmp_path):
    with tarfile.open(HERE / "folders.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    upload(s3, tmp_path, "kept")
    for files in ("saved", "dict/train/*.arrow", "one-split"):
        assert [record["x"] for record in Dataset(f"s3://data/kept/{files}")] == [1, 2, 3]
    for files, said in {"dict": "splits", "delta/kind=c/*": "Delta Lake", "iceberg/data": "Iceberg"}.items():
        with pytest.raises(DataError, match=said):
            Dataset(f"s3://data/kept/{files}")


@needs_s3
def test_a_dataset_that_was_pickled_with_pyarrows_client_still_reads_s3(s3, tmp_path):
    upload(s3, write_kind(tmp_path, "jsonl"), "pickled")
    options = {"access_key": KEY, "secret_key": SECRET, "endpoint_override": f"http://{s3}"}
    make = pickle.loads(b"cworkers.stores.choosing\n_make_s3\n.")
    store = ArrowStore(pickle.dumps(functools.partial(make, "data", options)), (SECRET,), False)
    with open_file(Url("s3://data/pickled/part-1.jsonl", store, "data/pickled/part-1.jsonl")) as file:
        assert file.map().tobytes() == (tmp_path / "part-1.jsonl").read_bytes()


def test_gcs_is_read_through_its_paged_listing(tmp_path):
    write_kind(tmp_path / "bucket" / "train", "parquet")
    with Front(mock_gcs(tmp_path)) as front:
        # In another process, since pyarrow holds the GIL for a file's first request.
        script = "import loader, sys; print(sum(record['id'] for record in loader.Dataset(sys.argv[1])))"
        url = f"gs://bucket/train?endpoint_override={front.address}&scheme=http"
        assert int(run(python_command(script, url))) == sum(range(TOTAL))
        assert any("pageToken" in request for request in front.requests)


@pytest.mark.parametrize("is_old", [True, False])
def test_a_warm_start_on_gcs_trusts_the_listing_of_files_that_have_settled(tmp_path, is_old):
    paths = sorted(write_kind(tmp_path / "bucket" / "train", "jsonl", [3] * 12).iterdir())
    for path in paths * is_old:
        os.utime(path, (1e9, 1e9))
    with Front(mock_gcs(tmp_path)) as front:

        def opened_to_count(expected):
            front.requests.clear()
            url = f"gs://bucket/train?endpoint_override={front.address}&scheme=http"
            script = "import loader, sys; print(len(loader.Dataset(sys.argv[1])))"
            assert int(run(python_command(script, url))) == expected
            return {path for path in paths if any(path.name in each for each in front.requests)}

        assert opened_to_count(36) == set(paths)
        assert len(opened_to_count(36)) == (8 if is_old else 12)  # the first eight tell the format
        size = paths[-1].stat().st_size
        paths[-1].write_text('{"id": 1}'.ljust(size - 1) + "\n")
        assert paths[-1] in opened_to_count(34)


@pytest.mark.parametrize("workers", [0, 2])
def test_any_fsspec_filesystem_will_do(tmp_path, workers):
    folder = write_kind(tmp_path / "data", "parquet")
    expected = digests(Loader(Dataset(folder), 16, **OPTIONS))
    rooted = fsspec.filesystem("dir", path=str(tmp_path))
    for data in (
        Dataset("data/part-*", filesystem=rooted),
        Dataset("data", filesystem=fs.PyFileSystem(fs.FSSpecHandler(rooted))),
        Dataset(f"local://{folder}"),
        Dataset(f"file://{folder}"),
    ):
        with Loader(data, 16, **OPTIONS | {"workers": workers}) as loader:
            assert digests(loader) == expected


def test_a_server_without_ranges_is_read_all_the_same(tmp_path):
    write_kind(tmp_path, "parquet")
    with Front(files_in(tmp_path, knows_ranges=False)) as front:
        for batch in Loader(Dataset(f"http://{front.address}/part-{{0..4}}.parquet"), 50, **OPTIONS):
            assert_holds_its_records(batch)


def test_a_pattern_that_http_cannot_list_is_explained(web):
    with pytest.raises(ConfigError, match=r"HTTP has none. Give a list of URLs, or a brace range"):
        Dataset(f"http://{web.address}/train/*.tar")
    with pytest.raises(DataError, match=r"train.tar: no such file"):
        Dataset(f"http://{web.address}/train.tar")


def test_reads_that_are_delayed_cut_failed_or_stuck_change_nothing(served):
    front, files, folder = served
    data = Dataset(files)
    faults = itertools.chain(
        ["stall"], itertools.cycle(["cut", None, "fail", None, "throttle", "delay", None])
    )
    front.fault = lambda request: next(faults)
    with Loader(data, 16, **OPTIONS | {"workers": 2, "timeout": 40}) as loader:
        assert digests(loader) == digests(Loader(Dataset(folder), 16, **OPTIONS))
    assert len(front.requests) > 14


@pytest.mark.parametrize(("fault", "workers"), [("fail", 2), ("cut", 0), ("stall", 2), ("throttle", 2)])
def test_a_lasting_fault_names_the_file_and_is_never_skipped(served, fault, workers):
    front, files, _ = served
    data = Dataset(files)
    assert data.schema
    front.fault = lambda request: fault if "part-3" in request.path else None
    loader, seen = Loader(data, 10, workers=workers, timeout=6, on_error="skip"), []
    with loader, pytest.raises(DataError, match=r"part-3.tfrecord: can't be read .* attempts"):
        seen.extend(loader)
    assert len(seen) == 13  # all the steps before that file's first record


def test_a_remote_file_that_changes_or_goes_is_named_and_then_indexed_again(web, tmp_path):
    write_kind(tmp_path, "tfrecord")
    files = f"http://{web.address}/part-{{0..4}}.tfrecord"
    data = Dataset(files)
    assert data.schema
    (tmp_path / "part-3.tfrecord").write_bytes(WRITERS["tfrecord"](range(3)))
    with pytest.raises(DataError, match=r"part-3.tfrecord: is no longer the file"):
        list(Loader(data, 10, workers=0))
    data = Dataset(files)
    assert (len(data), bool(data.schema)) == (TOTAL - 4, True)
    (tmp_path / "part-4.tfrecord").unlink()
    with pytest.raises(DataError, match=r"part-4.tfrecord: .*no such file"):
        list(Loader(data, 10, workers=0, timeout=1))


@pytest.mark.parametrize("write", [pq.write_table, feather.write_feather])
def test_only_the_wanted_columns_are_fetched(web, tmp_path, write):
    noise = np.random.default_rng(0)
    pictures = [{"bytes": noise.bytes(4000), "path": f"{i}.png"} for i in range(1000)]
    write(pa.table({"image": pictures, "label": range(1000)}), str(tmp_path / "table"))
    data = Dataset(f"http://{web.address}/table", fields=["label"])
    len(data)
    web.sent.clear()
    assert next(iter(Loader(data, 1000, workers=0)))["label"].tolist() == list(range(1000))
    assert web.sent.total() < 100_000


def test_an_idx_file_saves_fetching_a_large_file_to_index_it(web, tmp_path):
    frames = [recordio_frame(b"%08d" % i * 500) for i in range(2000)]
    write_frames(tmp_path / "train.rec", frames)
    (tmp_path / "train.idx").write_text("".join(f"{i}\t{i * len(frames[0])}\n" for i in range(2000)))
    data = Dataset(f"http://{web.address}/train.rec", format="recordio/raw")
    assert len(data) == 2000 and web.sent["/train.rec"] < 400_000
    assert data[1999]["data"] == b"00001999" * 500


def everything_said(attempt):
    with pytest.raises(LoaderError) as caught:
        attempt()
    return "".join(traceback.format_exception(caught.value)[-1:]) + repr(pickle.dumps(caught.value))


@needs_s3
def test_wrong_keys_are_explained_without_being_shown(s3):
    said = everything_said(lambda: Dataset(f"s3://{KEY}:wrong/secret@data/a?endpoint_override=http://{s3}"))
    assert "s3://data/a" in said and "AWS_ACCESS_KEY_ID" in said
    assert "wrong/secret" not in said and KEY not in said


def test_credentials_stay_out_of_errors_logs_reports_state_and_the_cache(
    web, tmp_path, caplog, capsys, monkeypatch
):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / "cache"))
    write_kind(tmp_path, "jsonl")
    files = f"http://user:hunter2@{web.address}/part-{{0..4}}.jsonl?Signature=hunter3"
    web.fault = lambda request: (
        None if request.headers["Authorization"] and "hunter3" in request.path else "fail"
    )
    loader = Loader(Dataset(files), 10, workers=0, timeout=1)
    assert len(list(loader)) == 30
    monkeypatch.setattr("sys.argv", ["loader", "inspect", files])
    with pytest.raises(SystemExit, match="0"):
        main()
    (tmp_path / "bad.yaml").write_text(f"dataset:\n  files: {{wrong: '{files}'}}\nbatch_size: 1")
    said = [repr(loader), loader.state_dict(), loader.stats(), loader._session._registration.report()]
    said += [entry.read_bytes() for entry in (tmp_path / "cache").rglob("*") if entry.is_file()]
    said.append(everything_said(lambda: Loader.from_config(tmp_path / "bad.yaml")))
    unread = Loader(Dataset(files), 10, workers=0, timeout=1)
    assert len(unread) == 30
    # The library's own message for this has the query in it.
    web.answer = lambda request: (302, {"Location": f"http://127.0.0.1:1{request.path}"}, b"")
    said += [everything_said(lambda: list(unread)), caplog.text, capsys.readouterr()]
    assert "part-0.jsonl" in str(said) and "hunter" not in str(said)


def test_a_signed_url_in_an_fsspec_filesystem_is_not_shown_either(web, tmp_path):
    pytest.importorskip("aiohttp")
    write_kind(tmp_path, "jsonl")
    data = Dataset(
        f"http://{web.address}/part-1.jsonl?Signature=hunter2", filesystem=fsspec.filesystem("http")
    )
    assert len(list(data)) == 130 and "part-1.jsonl" in repr(data) and "hunter" not in repr(data)


@pytest.mark.parametrize(
    ("url", "parts", "shown"),
    [
        (
            "s3://k:a/b+c@bucket/x@y?region=eu",
            ("s3", "k:a/b+c", "bucket/x@y", "region=eu"),
            "s3://***@bucket/x@y?***",
        ),
        ("S3://bucket/part-?.tar", ("s3", "", "bucket/part-?.tar", ""), "S3://bucket/part-?.tar"),
        ("http://host:80/a@b", ("http", "", "host:80/a@b", ""), "http://host:80/a@b"),
        ("https://me:p@ss@host/a", ("https", "me:p@ss", "host/a", ""), "https://***@host/a"),
    ],
)
def test_urls_are_taken_apart(url, parts, shown):
    assert (split_url(url), without_credentials(url)) == (parts, shown)


@needs_s3
@needs_network_namespace
@pytest.mark.ray
def test_no_store_asks_a_metadata_service(tmp_path):
    """With keys and without, and with Arrow's own switch left unset."""
    script = """
        import json, os, sys
        from pathlib import Path
        from tests.helpers import run
        from tests.kinds import write_kind
        from tests.network import packets_out, the_way_out_counts
        from tests.stores import KEY, SECRET, Front, mock_gcs, running_s3, upload

        folder = write_kind(Path(sys.argv[1], "bucket", "a"), "jsonl")
        with running_s3() as address, Front(mock_gcs(folder.parents[1])) as gcs:
            upload(address, folder, "a")
            del os.environ["AWS_EC2_METADATA_DISABLED"]
            reader = '''
        import sys
        from loader import Dataset, Loader, LoaderError
        for url in sys.argv[1:]:
            try:
                print(len(list(Loader(Dataset(url), 100, workers=1))))
            except LoaderError as error:
                print("INSTANCE_CREDENTIALS" in str(error))
        '''
            place = f"data/a?endpoint_override=http://{address}"
            urls = [f"s3://{KEY}:{SECRET}@{place}", f"s3://{place}"]
            urls.append(f"gs://bucket/a?endpoint_override={gcs.address}&scheme=http")
            before = packets_out()
            said = run([sys.executable, "-c", reader, *urls])
            print(json.dumps([said.split(), packets_out() - before, the_way_out_counts()]))
    """
    command = [*counting_way_out(), *python_command(script, tmp_path)]
    assert json.loads(run(command, SHARDLOADER_CACHE_DIR=tmp_path / "cache")) == [["3", "True", "3"], 0, True]
