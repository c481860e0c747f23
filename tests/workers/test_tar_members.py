"""Every kind of member that tar writes, and samples whose members lie apart."""

import gzip
import os
import random
import shutil
import subprocess

import pytest

from loader import DataError, Dataset, Field, Loader
from tests.writers import tar_bytes
from workers.indexing import cache
from workers.io import content
from workers.orders import layout

LONG = "n" * 120


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def tar(folder):
    """Runs GNU tar in the folder, and gives the archive."""
    if not shutil.which("tar") or b"GNU" not in subprocess.check_output(["tar", "--version"]):
        pytest.skip("needs GNU tar")

    def run(*arguments, name="t.tar"):
        subprocess.run(["tar", "-cf", folder.parent / name, *arguments], cwd=folder, check=True)
        return folder.parent / name

    return run


@pytest.fixture
def written(tmp_path):
    def write(archive):
        (tmp_path / "t").write_bytes(archive if isinstance(archive, bytes) else tar_bytes(archive))
        return tmp_path / "t"

    return write


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data) if isinstance(data, bytes) else (folder / name).symlink_to(data)


def samples(path):
    return [{name: value for name, value in record.items() if value is not None} for record in Dataset(path)]


def files_in(path):
    return {f"{s['__key__']}.{name}": s[name] for s in samples(path) for name in s if name != "__key__"}


def test_members_that_lie_apart_are_joined(written):
    assert samples(written([("0.txt", b"a"), ("1.txt", b"b"), ("0.cls", b"7"), ("1.cls", b"8")])) == [
        {"__key__": "0", "txt": b"a", "cls": b"7"},
        {"__key__": "1", "txt": b"b", "cls": b"8"},
    ]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_members_in_any_order_are_joined_across_pieces_and_shards(written, monkeypatch, compress):
    monkeypatch.setattr(content, "_PIECE_BYTES", 5000)
    monkeypatch.setattr(content, "_LARGEST_IN_MEMORY", 50_000)
    monkeypatch.setattr(layout, "SHARD_BYTES", 30_000)
    members = [(f"{i}.{name}", b"%d" % i * (i * 3 + 1)) for i in range(200) for name in "ab"]
    members += [(f"{i}.c", f"{i * 7 % 200}.a") for i in range(200)]
    random.Random(0).shuffle(members)
    data, stored = Dataset(written(compress(tar_bytes(members)))), dict(members)
    assert [record["__key__"] for record in data] == list(dict.fromkeys(n[:-2] for n, _ in members))
    batches = Loader(data, 50, shuffle=True, shuffle_window=60, workers=0)
    rows = [row for batch in batches for row in zip(*(batch[n] for n in ("__key__", *"abc")), strict=True)]
    assert sorted(rows) == sorted(
        (f"{i}", stored[f"{i}.a"], stored[f"{i}.b"], stored[stored[f"{i}.c"]]) for i in range(200)
    )


def test_each_of_several_joined_archives_has_its_own_samples(written):
    def archive(text):
        return tar_bytes([("0.txt", text), ("1.txt", b"-"), ("0.cls", "0.txt"), ("1.cls", b"-")])

    found = samples(written(archive(b"a") + archive(b"b")))
    assert [(each["txt"], each["cls"]) for each in found[::2]] == [(b"a", b"a"), (b"b", b"b")]


def test_a_key_that_recurs_with_the_same_members_is_still_read_at_random(written):
    path = written([("0.txt", b"a"), ("0.cls", b"1"), ("1.txt", b"b"), ("0.txt", b"c")])
    assert [each["txt"] for each in samples(path)] == [b"a", b"b", b"c"]
    assert not cache.load(str(path), with_body=False).summary.is_cached


@pytest.mark.parametrize(
    "archives",
    [[["0.txt", "1.txt", "0.txt", "1.cls", "0.cls"]], [["0.jpg", "1.jpg"], ["0.png"]]],
    ids=["repeated", "in two archives"],
)
def test_members_that_could_belong_to_either_sample_are_refused(written, archives):
    path = written(b"".join(tar_bytes([(name, b"x") for name in names]) for names in archives))
    with pytest.raises(DataError, match=r"byte \d+: '0.(cls|png)' lies apart.*a key of its own"):
        len(Dataset(path))


def test_a_bad_record_of_joined_members_is_placed_in_the_file(written):
    path = written([("0.txt", b"a"), ("1.txt", b"b"), ("0.cls", b"7"), ("1.cls", b"cat")])
    with pytest.raises(DataError, match="record 1, byte 1024, field 'cls'"):
        Dataset(path, fields={"cls": Field(dtype="int64")})[1]


@pytest.mark.parametrize("format", ["gnu", "oldgnu", "pax", "ustar", "v7"])
def test_links_give_what_they_lead_to(folder, tar, format):
    long = LONG if "gnu" in format or format == "pax" else "n"
    fill(folder, {"a/0.txt": b"zero", f"a/{long}.txt": b"long", "labels/cat": b"3", "a/3.txt": b""})
    fill(folder, {"a/0.cls": "../labels/cat", "a/1.cls": "0.cls", "v1.2": "labels", "a/2.cls": "../v1.2/cat"})
    fill(folder, {f"z/{long}.txt": f"../a/{long}.txt", "z/README": "/nowhere"})
    os.link(folder / "a/0.txt", folder / "a/1.txt")
    os.link(folder / f"a/{long}.txt", folder / "a/2.txt")
    os.link(folder / "a/3.txt", folder / "z/3.txt")
    os.link(folder / "a/0.cls", folder / "a/3.cls", follow_symlinks=False)
    expected = {f"./{path.relative_to(folder)}": path.read_bytes() for path in folder.glob("[az]/*.*")}
    assert files_in(tar(f"--format={format}", ".")) == expected and len(expected) == 11


def test_a_file_that_tar_was_given_twice_is_read_once(folder, tar):
    fill(folder, {"d/0.txt": b"a", "d/1.txt": b"b"})
    os.link(folder / "d/0.txt", folder / "d/2.txt")
    path = tar("--sort=name", "d", "d/0.txt", "d/1.txt", "d/2.txt")
    assert [each["txt"] for each in samples(path)] == [b"a", b"b", b"a"]


@pytest.mark.parametrize("target", ["../outside", "{}/outside"])
def test_a_link_out_of_the_archive_is_refused_and_the_advice_works(folder, tar, target):
    fill(folder.parent, {"outside": b"far"})
    fill(folder, {"0.txt": b"a", "1.txt": target.format(folder.parent)})
    with pytest.raises(DataError, match=r"'1.txt' is a link to .*outside.*--dereference --hard-dereference"):
        len(Dataset(tar("0.txt", "1.txt")))
    path = tar("--dereference", "--hard-dereference", "0.txt", "1.txt", name="again.tar")
    assert files_in(path) == {"0.txt": b"a", "1.txt": b"far"}


def test_links_in_a_loop_are_refused(written):
    with pytest.raises(DataError, match="is a link to"):
        len(Dataset(written([("0.txt", "1.txt"), ("1.txt", "0.txt")])))


def write_sparse(path, regions, size):
    with path.open("wb") as file:
        for number in range(regions):
            file.seek(20_480 * number + 8192)
            file.write(b"%d" % number * 100)
        file.truncate(size)


SPARSE = ["--format=gnu", "--sparse-version=0.0", "--sparse-version=0.1", "--sparse-version=1.0"]


@pytest.mark.parametrize("option", SPARSE)
@pytest.mark.parametrize("compress", [[], ["--gzip"]])
def test_sparse_members_have_their_holes_filled(folder, tar, monkeypatch, option, compress):
    monkeypatch.setattr(content, "_PIECE_BYTES", 700)
    write_sparse(folder / "0.bin", 2, 2_000_001)
    write_sparse(folder / f"{LONG}.bin", 60, 20_480 * 59 + 8300)
    write_sparse(folder / "2.bin", 0, 100_000)
    fill(folder, {"0.cls": b"1", "3.bin": "0.bin"})
    expected = {path.name: path.read_bytes() for path in folder.iterdir()}
    path = tar("--sparse", "--format=pax", option, *compress, *sorted(expected))
    assert path.stat().st_size < 500_000 and files_in(path) == expected


def test_a_sparse_member_is_held_to_the_record_limit(folder, tar):
    write_sparse(folder / "0.bin", 1, 1 << 36)
    with pytest.raises(DataError, match=r"record 0.*SHARDLOADER_MAX_RECORD_SIZE"):
        len(Dataset(tar("--sparse", "0.bin")))


def test_a_damaged_sparse_map_is_refused(folder, tar, written):
    write_sparse(folder / "0.bin", 1, 100_000)
    archive = tar("--sparse", "--format=pax", "--sparse-version=0.1", "0.bin").read_bytes()
    with pytest.raises(DataError, match=r"map of the sparse member '0.bin' is damaged"):
        len(Dataset(written(archive.replace(b"size=100000", b"size=001000"))))


@pytest.mark.parametrize(
    "options",
    [
        ["--label=volume.one"],
        ["--format=pax", "--label=volume.one", "--pax-option=comment=hello"],
        ["--listed-incremental=../snapshot"],
        ["--xattrs", "--acls"],
    ],
    ids=["label", "global header", "incremental", "attributes"],
)
def test_members_with_no_contents_are_passed_over(folder, tar, options):
    fill(folder, {"d.x/0.txt": b"a", "d.x/0.cls": b"1", "d.x/1.txt": b"b", "d.x/2.txt": "0.pipe"})
    os.mkfifo(folder / "d.x/0.pipe")
    assert files_in(tar(*options, "d.x")) == {"d.x/0.txt": b"a", "d.x/0.cls": b"1", "d.x/1.txt": b"b"}


@pytest.mark.parametrize("format", ["gnu", "pax"])
def test_the_volumes_of_one_archive_are_refused_and_the_advice_works(folder, tar, format):
    files = {"0.txt": b"a" * 30_000, "1.txt": b"b"}
    fill(folder, files)
    second = folder.parent / "second.tar"
    first = tar("-f", second, f"--format={format}", "--multi-volume", "--tape-length=20", *files)
    with pytest.raises(DataError, match="cut off"):
        len(Dataset(first))
    with pytest.raises(DataError, match="continues a file from another volume"):
        len(Dataset(second))
    for name in files:
        (folder / name).unlink()
    subprocess.run(["tar", "--multi-volume", "-xf", first, "-f", second], cwd=folder, check=True)
    assert files_in(tar(*files, name="whole.tar")) == files
