"""`File`: reading the files that records name, and only those that the user has allowed."""

import ast
import json
import os
import pickle
import threading

import numpy as np
import pytest
from typer.testing import CliRunner

from loader import (
    Buckets,
    ConfigError,
    DataError,
    Dataset,
    File,
    Image,
    Loader,
    RandomFlip,
    RandomResizedCrop,
)
from loader.cli import app
from tests.helpers import digests
from tests.images import encoded, scene
from tests.stores import KEY, SECRET, Front, files_in, needs_s3, running_s3, upload

NAMES = ["a.bin", "sub/b c.bin", "é#1?x=2.bin", "100%41.bin", "sub/../a.bin", "./empty"]
CONTENTS = [b"first", b"second", b"third", b"fourth", b"first", b""]


def manifest(path, values, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [
        dict(zip(["path", *columns], row, strict=True)) for row in zip(values, *columns.values(), strict=True)
    ]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return Dataset(path)


def contents(data, *arguments, **options):
    return data.decode(data=File("path", *arguments, **options)).column("data")


@pytest.fixture
def folder(tmp_path):
    """With a secret beside it, and a folder whose name begins as its own does."""
    for name, content in zip([*NAMES, "../secret", "../set2/x"], [*CONTENTS, b"secret", b"x"], strict=True):
        (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    manifest(tmp_path / "set/list.jsonl", NAMES)
    return tmp_path / "set"


@pytest.fixture
def server(folder):
    with Front(files_in(folder.parent)) as front:
        front.url = f"http://{front.address}"
        yield front


@pytest.fixture
def photos(tmp_path):
    for n in range(12):
        (path := tmp_path / f"classes/{n // 6}/{n}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(scene(20 + n, 30, n)))
    return manifest(tmp_path / "list.jsonl", [f"classes/{n // 6}/{n}.jpg" for n in range(12)])


def test_paths_start_at_the_manifests_folder(folder):
    assert contents(Dataset(folder / "list.jsonl")) == CONTENTS


def test_each_record_starts_at_its_own_manifest_through_other_ops(folder):
    manifest(folder / "sub/list.jsonl", ["b c.bin"])
    both = Dataset([folder / "list.jsonl", folder / "sub/list.jsonl"])
    other = manifest(folder.parent / "set2/list.jsonl", ["x"])
    data = Dataset.concat(other, both).select([7, 0, 1]).map(lambda record: record)
    assert contents(data) == [b"second", b"x", b"first"]
    zipped = Dataset.zip(a=other, path=both.select([0]))
    assert zipped.decode(a=File("a"), path=File("path"))[0] == {"a": b"x", "path": b"first"}
    with pytest.raises(DataError, match="Say where it starts, with File's root="):
        zipped.map(lambda record: {"b": record["a"]}).decode(data=File("b"))[0]


def test_a_root_starts_at_the_working_folder_of_the_moment(folder, monkeypatch):
    monkeypatch.chdir(folder)
    data = Dataset.from_arrays({"path": ["b c"]}).decode(data=File("path", "sub", suffix=".bin"))
    monkeypatch.chdir("/")
    assert pickle.loads(pickle.dumps(data))[0] == {"path": "b c", "data": b"second"}
    with pytest.raises(ConfigError, match=f"no such folder. Did you mean '{folder}/sub'"):
        contents(Dataset(folder / "list.jsonl"), "sub")


def test_ids_bytes_and_absolute_paths_name_files(folder):
    (folder / "7.bin").write_bytes(b"seven")
    (folder / os.fsdecode(b"\xe9")).write_bytes(b"latin")
    assert contents(Dataset.from_arrays({"path": [7]}), folder, suffix=".bin") == [b"seven"]
    assert contents(Dataset.from_arrays({"path": [b"\xe9"]}), folder) == [b"latin"]
    absolute = Dataset.from_arrays({"path": [f"{folder}/a.bin", (folder / "sub/b c.bin").as_uri()]})
    assert contents(absolute, folder) == contents(absolute, allow="/") == CONTENTS[:2]


@pytest.mark.parametrize("is_remote", [False, True])
def test_offset_and_length_choose_a_part(folder, server, is_remote):
    root = f"{server.url}/set" if is_remote else folder
    data = manifest(folder / "parts.jsonl", ["a.bin"] * 3, at=[0, 2, 5], size=[2, 3, 0])
    assert contents(data, root, offset="at", length="size") == [b"fi", b"rst", b""]
    assert contents(data, root, offset="at") == [b"first", b"rst", b""]
    assert contents(data, root, offset=1, length=2) == [b"ir"] * 3
    with pytest.raises(DataError, match=r"record 1, .* has 5 bytes, so offset 2 and length 4 can't be read"):
        contents(data, root, offset="at", length=4)


@pytest.mark.parametrize(
    "value", ["../secret", "sub/../../secret", "../set2/x", "link", "linked/x", "ABSOLUTE"]
)
def test_a_path_that_leads_outside_is_refused_until_the_advice_is_followed(folder, value):
    (folder / "link").symlink_to("../secret")
    (folder / "linked").symlink_to("../set2")
    data = manifest(folder / "bad.jsonl", ["a.bin", value.replace("ABSOLUTE", f"{folder.parent}/secret")])
    with pytest.raises(
        DataError, match=r"bad\.jsonl, record 1, line 2, .*field 'path'.* is outside"
    ) as caught:
        contents(data)
    allowed = ast.literal_eval(str(caught.value).rpartition("allow=")[2].rstrip("."))
    assert contents(data, allow=allowed)[1] in (b"secret", b"x")


def test_a_root_may_be_a_link_and_have_links_within_it(folder):
    (folder.parent / "alias").symlink_to(folder)
    (folder / "link").symlink_to("a.bin")
    assert contents(Dataset.from_arrays({"path": ["link"]}), folder.parent / "alias") == [b"first"]


OUTSIDE = [
    "../secret",
    "../set2/x",
    "..\\secret",
    "{local}/secret",
    "file://{local}/secret",
    "{url}/secret",
    "{url}/set2/x",
    "{url}/set/../secret",
    "{url}/set/%2e%2e/secret",
    "{url}/set/..%2fsecret",
    "http://name:password@{address}/set/a.bin",
    "https://{address}/set/a.bin",
    "simplecache::{url}/set/a.bin",
    "s3://data/a?endpoint_override={address}",
    "../../{address}/secret",
]


@pytest.mark.parametrize("value", OUTSIDE)
def test_a_value_outside_a_remote_root_makes_no_request(folder, server, value):
    value = value.format(local=folder.parent, url=server.url, address=server.address)
    with pytest.raises(DataError, match="record 0") as caught:
        contents(Dataset.from_arrays({"path": [value]}), f"{server.url}/set")
    assert server.requests == []
    assert "password" not in str(caught.value)


def test_urls_are_read_once_they_are_allowed(folder, server):
    data = manifest(
        folder / "urls.jsonl", [f"{server.url}/set/sub/b%20c.bin", f"{server.url}/set/a.bin?sig=1"]
    )
    with pytest.raises(DataError, match=f"allow='{server.url}/set/sub'"):
        contents(data)
    for allow in (server.url, [f"{server.url}/set/"], "http://"):
        assert contents(data, allow=allow) == [b"second", b"first"]
    assert "GET /set/a.bin?sig=1" in server.requests


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_small_remote_file_takes_one_request(folder, server, knows_ranges):
    server.answer = files_in(folder.parent, knows_ranges)
    assert contents(Dataset(f"{server.url}/set/list.jsonl?token=abcd")) == CONTENTS
    assert server.requests.count("GET /set/sub/b%20c.bin?token=abcd") == 1


def test_a_large_remote_file_comes_whole(folder, server):
    (folder / "large").write_bytes(large := np.random.default_rng(0).bytes(3 << 20))
    assert contents(Dataset.from_arrays({"path": ["large"]}), f"{server.url}/set") == [large]


def test_remote_files_are_fetched_many_at_a_time(folder, server):
    for n in range(16):
        (folder / str(n)).write_bytes(bytes([n]))
    together, answer = threading.Barrier(16, timeout=60), server.answer
    server.answer = lambda request: (together.wait(), answer(request))[1]
    data = Dataset.from_arrays({"path": np.arange(16)}).decode(data=File("path", f"{server.url}/set"))
    (batch,) = Loader(data, 16, workers=0)
    assert batch["data"] == [bytes([n]) for n in range(16)]


@needs_s3
def test_files_on_s3_are_read_with_the_manifests_credentials(folder, monkeypatch):
    with running_s3() as address:
        manifest(folder / "more.jsonl", ["s3://data/set/a.bin", "gone"])
        upload(address, folder, "set")
        options = f"?access_key={KEY}&secret_key={SECRET}&endpoint_override=http://{address}&region=us-east-1"
        assert contents(Dataset(f"s3://data/set/list.jsonl{options}")) == CONTENTS
        more = Dataset(f"s3://data/set/more.jsonl{options}").decode(data=File("path"))
        assert more[0]["data"] == b"first"
        with pytest.raises(DataError, match=r"record 1.*'s3://data/set/gone', and there is no such file"):
            more[1]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("gone", "names '.*/set/gone', and there is no such file"),
        ("a.bin/x", "no such file"),
        pytest.param("x" * 5000, "no such file", id="long"),
        ("sub\\b c.bin", "Separate folders with /"),
        ("sub", "is not a regular file"),
        ("pipe", "is not a regular file"),
        ("", "is empty"),
        ("a\0", "is no path"),
    ],
)
def test_a_value_that_names_no_file_is_a_bad_record(folder, value, message):
    os.mkfifo(folder / "pipe")
    data = manifest(folder / "bad.jsonl", ["a.bin", value, "a.bin"]).decode(data=File("path"))
    with pytest.raises(DataError, match=f"bad.jsonl, record 1, .*{message}"):
        list(Loader(data, 3, workers=0))
    (batch,) = skipping = Loader(data, 3, workers=0, on_error="skip")
    assert [each["record"] for each in skipping.stats()["skipped"]] == [1]
    assert (batch.mask.tolist(), batch["data"]) == ([True, False, True], [b"first", b"", b"first"])


def test_a_missing_remote_file_is_skipped_but_a_refusal_is_not(server):
    data = Dataset.from_arrays({"path": ["gone", "a.bin"]}).decode(data=File("path", f"{server.url}/set"))
    (batch,) = Loader(data, 2, workers=0, on_error="skip")
    assert batch["data"] == [b"", b"first"]
    server.answer = lambda request: (403, {}, b"")
    with pytest.raises(DataError, match="status 403"):
        list(Loader(data, 2, workers=0, on_error="skip"))


def test_a_file_past_the_limit_is_a_bad_record(folder, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_MAX_RECORD_SIZE", "5")
    with pytest.raises(DataError, match=r"record 1.*gives 6 bytes, over the limit of 5"):
        contents(Dataset.from_arrays({"path": NAMES}), folder)


def test_a_record_with_no_path_has_no_bytes(folder):
    data = manifest(folder / "gaps.jsonl", ["a.bin", None]).decode(data=File("path"))
    assert data[1] == {"path": None, "data": None}


def test_what_needs_only_other_fields_opens_no_file(folder, server):
    data = manifest(folder / "sizes.jsonl", ["a.bin"] * 3, size=[3, 1, 2])
    data = data.decode(image=Image(File("path", f"{server.url}/set")))
    kept = data.filter(lambda record: record["size"] > 1)
    assert kept.column("size").tolist() == [3, 2]
    assert len(Loader(kept, 1, batching=Buckets("image", length="size"), workers=0)) == 2
    assert server.requests == []


@pytest.mark.parametrize(
    "how", [{"workers": 0}, {"executor": "threads", "cache": "1MiB"}, pytest.param({}, marks=pytest.mark.ray)]
)
def test_images_by_path_equal_those_of_class_folders(photos, tmp_path, how):
    ops = (RandomResizedCrop(8), RandomFlip())
    classes = Dataset(tmp_path / "classes", fields={"image": Image(None, *ops)})
    with Loader(photos.decode(image=Image(File("path"), *ops)), 5, shuffle=True, **how) as ours:
        theirs = Loader(classes, 5, shuffle=True, workers=0)
        for _ in range(2):
            for one, other in zip(ours, theirs, strict=True):
                assert np.array_equal(one["image"], other["image"])


def test_an_image_of_a_path_is_told_to_use_file(photos):
    with pytest.raises(ConfigError, match=r"use data.decode\(image=Image\(File\('path'\)\)\)"):
        photos.decode(image=Image("path"))[0]


def test_a_damaged_image_names_its_record(photos, tmp_path):
    (tmp_path / "classes/0/3.jpg").write_bytes(b"<html>")
    with pytest.raises(DataError, match=r"list\.jsonl, record 3, line 4, .*field 'image'"):
        photos.decode(image=Image(File("path")))[3]


def test_batching_by_a_files_size_notices_that_it_has_changed(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / "cache"))

    def make():
        data = Dataset(tmp_path / "list.jsonl").decode(image=Image(File("path")))
        return Loader(data, 4, batching=Buckets("image"), workers=0)

    assert len(list(make())) == 3
    (tmp_path / "classes/0/3.jpg").write_bytes(encoded(scene(90, 30)))
    with pytest.raises(DataError, match=r"record 3, .* has 90 items, but had 23") as caught:
        list(make())
    remedy = str(caught.value).split("`")[1].split()
    assert remedy[0] == "loader" and CliRunner().invoke(app, remedy[1:]).exit_code == 0
    assert max(batch["image"].shape[1] for batch in make()) == 90


def test_a_config_decodes_and_verify_lists_the_missing_files(photos, tmp_path):
    (config := tmp_path / "train.yaml").write_text("""
dataset:
  files: list.jsonl
  decode:
    image: {source: {column: path, root: .}, ops: [{RandomResizedCrop: 8}]}
    start: {column: path, length: 2}
batch_size: 5
workers: 0
""")
    data = photos.decode(image=Image(File("path"), RandomResizedCrop(8)), start=File("path", length=2))
    assert digests(Loader.from_config(config)) == digests(Loader(data, 5, workers=0))
    for command in (["inspect"], ["preview", "-o", str(tmp_path / "sheet.png")]):
        assert CliRunner().invoke(app, [*command, str(config)]).exit_code == 0
    (tmp_path / "classes/1/7.jpg").unlink()
    verified = CliRunner().invoke(app, ["verify", str(config), "--workers", "0"])
    assert (verified.exit_code, verified.output.count("7.jpg', and there is no such file")) == (1, 1)


@pytest.mark.parametrize(
    "options",
    [{"column": 1}, {"root": 1}, {"suffix": None}, {"offset": -1}, {"length": 1.5}, {"allow": True}],
)
def test_a_wrong_argument_is_named(options):
    with pytest.raises(ConfigError, match=f"^{next(iter(options))} "):
        File(**{"column": "path"} | options)
