import os
from pathlib import Path

import pytest

from loader import ConfigError, DataError, Dataset, Loader
from loader.datasets.listing import expand
from tests.helpers import digests
from tests.kinds import WRITERS, open_kind, write_kind


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(*names):
        for name in names:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).touch()

    return make


def names(patterns):
    return [os.path.relpath(path) for path in expand(patterns)]


def test_matches_are_in_natural_order_and_lists_keep_theirs(files):
    files("a-10", "a-2", "a-1", "b")
    assert names(["b", "a-*", Path("b")]) == ["b", "a-1", "a-2", "a-10", "b"]


def test_a_folder_means_all_its_data_files(files):
    files("d/10/x", "d/9/y", "d/z.rec", "d/z.idx", "d/_SUCCESS", "d/.DS_Store", "d/.git/x", "d/._z.rec")
    os.symlink("..", "d/9/loop")
    assert names("d") == names("d/") == ["d/9/y", "d/10/x", "d/z.rec"]
    assert names("d/z*") == ["d/z.rec"]
    assert names("d/z.idx") == ["d/z.idx"]


def test_a_singa_folder_means_its_shard(files):
    files("train/shard.dat", "train/notes.txt")
    assert names("train") == ["train/shard.dat"]


def test_a_brace_range_needs_every_member(files):
    files("p-08", "p-09", "p-10")
    assert names("p-{08..10}") == ["p-08", "p-09", "p-10"]
    with pytest.raises(DataError, match="p-11: no such file"):
        expand("p-{08..11}")


def test_a_name_that_exists_is_no_pattern(files):
    files("odd [1] {a,b} 猫", "half{1")
    assert names(["odd [1] {a,b} 猫", "half{*"]) == ["odd [1] {a,b} 猫", "half{1"]


def test_what_is_not_there_is_named(files):
    files("train.tfrecord", "empty/.keep")
    os.mkfifo("pipe")
    for pattern, message in {
        "trian.tfrecord": "Did you mean 'train.tfrecord'",
        "*.rec": r"\*.rec: no data file matches",
        "empty": "no data files",
        "pipe": "not a regular file",
    }.items():
        with pytest.raises(DataError, match=message):
            expand(pattern)


@pytest.mark.parametrize(
    "patterns", [[], "", None, [3], {"a", "b"}, b"a", b"s3://key:secret@bucket/a", "nfs://key:secret@a"]
)
def test_what_is_no_path_is_refused(patterns):
    with pytest.raises(ConfigError, match=r"^files ") as caught:
        expand(patterns)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("kind", WRITERS)
def test_an_untidy_folder_reads_like_a_clean_one(tmp_path, kind):
    clean, untidy = write_kind(tmp_path / "clean", kind), tmp_path / "Mein Ordner (2) 猫"
    (untidy / "_temporary").mkdir(parents=True)
    for number, name in enumerate(["P 0", "P 1.TXT", "P 2.parquet", "P 3.JSON.GZ", "P 10.tfrecord"]):
        (untidy / name).write_bytes((clean / f"part-{number}.{kind}").read_bytes())
    (untidy / "P 4.empty").touch()
    litter = "_SUCCESS _metadata _committed_12 .DS_Store ._P .P.crc x.crc x.idx x.INDEX README.md Thumbs.db"
    for name in [*litter.split(), "dataset_info.json", "state.json", "_temporary/0", "P 0:Zone.Identifier"]:
        (untidy / name).write_text("litter")
    expected = digests(Loader(open_kind(clean, kind), 64, shuffle=True, workers=0))
    assert digests(Loader(open_kind(untidy, kind), 64, shuffle=True, workers=0)) == expected


def test_compressed_and_plain_files_can_share_a_dataset_but_formats_cannot(tmp_path):
    paths = [
        write_kind(tmp_path, kind, counts=[2]) / f"part-0.{kind}"
        for kind in ("jsonl", "jsonl.zst", "parquet")
    ]
    assert [record["id"] for record in Dataset(paths[:2])] == [0, 1, 0, 1]
    with pytest.raises(DataError, match=r"is a parquet file, but .* is jsonl"):
        len(Dataset(paths))
