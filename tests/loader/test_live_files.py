"""Folders that keep a record of their files. fixtures/record_folders.py made those of the real writers."""

import json
import re
import shutil
import tarfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader import DataError, Dataset
from tests.fixtures.record import HERE
from tests.writers import example, write_tfrecord

UUID = "58ed60d1-c690-4d14-a5b7-576d4d7ce805"


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "all"
    with tarfile.open(HERE / "folders.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(root)
    return root


@pytest.fixture(params=["disk", "store"])
def values(request, root, monkeypatch):
    monkeypatch.chdir(root)
    filesystem = fsspec.filesystem("dir", path=str(root)) if request.param == "store" else None
    return lambda files: [int(record["x"]) for record in Dataset(files, filesystem=filesystem)]


def write(path, *xs):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"x": xs}), path)


def advised_split(values, files, splits):
    with pytest.raises(DataError, match=f"holds the splits {splits}, which would be merged") as caught:
        values(files)
    return re.search(r"as in '(.*)', or", str(caught.value))[1]


@pytest.mark.parametrize("files", ["saved", "saved/*.arrow", "save?", "saved/**", "dict/train", "one-split"])
def test_what_a_map_left_beside_a_hugging_face_dataset_is_not_read(values, files):
    assert values(files) == [1, 2, 3]


def test_files_that_the_record_leaves_out_can_still_be_asked_for(values, root):
    (cached,) = root.glob("dict/train/cache-*")
    assert values("dict/train/cache-*") == values(f"dict/train/{cached.name}") == [11, 12, 13]


def test_state_json_gives_the_order_and_all_that_it_lists_must_be_there(values, root):
    state = json.loads((root / "saved/state.json").read_text())
    state["_data_files"].reverse()
    (root / "saved/state.json").write_text(json.dumps(state))
    assert values("saved") == [3, 1, 2]
    (root / "saved/data-00001-of-00002.arrow").unlink()
    with pytest.raises(DataError, match=r"saved: lacks 'data-00001-of-00002.arrow', which its state.json"):
        values("saved")


def test_a_state_json_that_is_cut_off_is_named_and_another_programs_is_passed_over(values, root):
    (root / "dict/train/state.json").write_text('{"_data_files": [')
    with pytest.raises(DataError, match=r"state.json: should say .* give a list of the files"):
        values("dict/train")
    assert values(["dict/train/data-00000-of-00001.arrow"]) == [1, 2, 3]
    (root / "dict/train/state.json").write_text('{"step": 3}')
    assert values("dict/train") == [11, 12, 13, 1, 2, 3]


@pytest.mark.parametrize(
    ("files", "splits", "train"),
    [
        *((files, "'test', 'train'", [1, 2, 3]) for files in ("dict", "dict/*", "dict/**/*.arrow")),
        *((files, "'train', 'train_extra'", [1, 2, 3]) for files in ("cache", "cache/**/*.arrow")),
        ("sharded", "'train', 'train_extra'", [1, 2, 3, 7, 8]),
    ],
)
def test_splits_are_not_merged_and_the_advice_gives_one(values, files, splits, train):
    assert values(advised_split(values, files, splits)) == train


def test_splits_are_merged_when_each_is_named(values):
    assert values("dict/{train,test}") == values(["dict/train", "dict/test"]) == [1, 2, 3, 7, 8]


def test_splits_that_only_the_names_tell_are_merged_with_a_warning(values, root, recwarn):
    write(root / "repo/data/train-00000-of-00001.parquet", 1)
    write(root / "repo/data/test-00000-of-00001.parquet", 2)
    assert values(["repo/data/train-*", "repo/data/test-*"]) == [1, 2] and not recwarn
    with pytest.warns(UserWarning, match="repo merges files that are named for the splits test, train"):
        assert values("repo") == [2, 1]


def test_the_splits_of_a_tfds_folder_are_not_merged(values, root):
    folder = root / "[tfds]" / "1.0.0"
    folder.mkdir(parents=True)
    for x, name in enumerate(
        ["test.tfrecord-00000-of-00001", *(f"train.tfrecord-0000{i}-of-00002" for i in "01")]
    ):
        write_tfrecord(folder / f"mnist-{name}", [example(x=[x])])
    (folder / "dataset_info.json").write_text(json.dumps({"splits": [{"name": "train"}, {"name": "test"}]}))
    assert values(advised_split(values, "[tfds]", "'test', 'train'")) == [1, 2]


@pytest.mark.parametrize(
    ("files", "said"),
    [
        *(
            (files, r"delta: is a Delta Lake table, .*DeltaTable\('\S*delta'\).file_uris\(\)")
            for files in ("delta", "delta/**/*.parquet", "delta/kind=c", "delta/kind=c/part-*", "delt?/*/*")
        ),
        *(
            (files, r"iceberg: is an Iceberg table, .*plan_files\(\)")
            for files in ("iceberg", "iceberg/data", "iceberg/data/*.parquet")
        ),
        ("lance", "lance: is a Lance dataset"),
    ],
)
def test_a_table_with_a_log_is_refused_however_it_is_entered(values, files, said):
    with pytest.raises(DataError, match=said):
        values(files)


def test_a_link_into_a_table_is_refused_too(root):
    (root / "link").symlink_to(root / "delta/kind=c")
    with pytest.raises(DataError, match="delta: is a Delta Lake table"):
        Dataset(root / "link")


@pytest.mark.parametrize("table", ["delta", "iceberg"])
def test_the_files_that_the_advised_call_gives_hold_the_live_rows(root, table):
    live = json.loads((root / "live.json").read_text().replace("{folder}", str(root)))
    assert sorted(record["x"] for record in Dataset(live[table])) == list(range(10, 100))


def test_a_file_url_may_hold_a_path_as_it_is(tmp_path):
    write(tmp_path / "kind=a%2Fb" / "0.parquet", 5)
    for name in ("kind=a%2Fb", "kind=a%252Fb"):
        assert Dataset(f"file://{tmp_path}/{name}/0.parquet")[0]["x"] == 5


@pytest.mark.parametrize(
    ("log", "data", "said"),
    [
        (".hoodie/hoodie.properties", f"2024/01/31/{UUID}-0_0-1-2_2024.parquet", "a Hudi table"),
        ("snapshot/snapshot-1", f"day=1/bucket-0/data-{UUID}-0.parquet", "a Paimon table"),
        ("_spark_metadata/0", f"day=1/part-00000-{UUID}.c000.json", "the output of a Spark stream"),
        ("metadata/v2.metadata.json", "data/day=1/0.parquet", "an Iceberg table"),
        ("../lake.ducklake", f"ducklake-{UUID}.parquet", "part of a DuckLake table"),
    ],
)
def test_other_tables_are_known_by_their_layout(values, root, log, data, said):
    write(root / "t" / data, 1)
    write(root / "t" / log, 0)
    for files in ("t", f"t/{data[:-3]}*"):
        with pytest.raises(DataError, match=f"t: is {said}"):
            values(files)
    assert values(f"t/{data}") == [1]


def test_what_only_resembles_a_table_or_lies_beside_one_is_read(values, root):
    write(root / "t/data/0.parquet", 1)
    write(root / "t/metadata/0.parquet", 2)
    write(root / "t/snapshot/0.parquet", 3)
    assert values("t") == [1, 2, 3]
    (root / "delta/notes.jsonl").write_text('{"x": 4}')
    assert values("delta/*.jsonl") == [4]
    shutil.copytree(root / "iceberg/data", root / "copied")
    assert len(values("copied")) == 290


def test_what_databricks_removed_or_never_committed_is_left_out(values, root):
    names = {write_id: f"part-00000-tid-{write_id}-{UUID}-1-1-c000.parquet" for write_id in (1, 2, 3)}
    for write_id, name in names.items():
        write(root / "t" / name, write_id)
        (root / f"t/_started_{write_id}").touch()
    (root / "t/_committed_1").write_text(json.dumps({"added": [names[1]], "removed": []}))
    (root / "t/_committed_2").write_text(json.dumps({"added": [names[2]], "removed": [names[1]]}))
    assert values("t") == values("t/*.parquet") == [2]
    with pytest.raises(DataError, match="only files that were removed or never committed"):
        values("t/*-tid-3-*")
