"""Hugging Face's `imagefolder` and `audiofolder`."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from loader import Audio, DataError, Dataset, Image, Resize
from tests.images import encoded, opened, scene
from tests.media import sound_file, tone

ROWS = [
    {"file_name": f"pictures/{n}.png", "text": f"number {n}", "mask_file_name": "0.png"} for n in (2, 0, 1)
]
WRITERS = {
    "csv": lambda path: pyarrow.csv.write_csv(pa.Table.from_pylist(ROWS), path),
    "jsonl": lambda path: path.write_text("\n".join(map(json.dumps, ROWS))),
    "parquet": lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train/pictures").mkdir(parents=True)
    for n in range(3):
        (tmp_path / f"train/pictures/{n}.png").write_bytes(encoded(scene(8, 9, n), "PNG"))
    return tmp_path / "train"


def with_metadata(folder, kind="csv"):
    (folder / "0.png").write_bytes(encoded(scene(8, 9, 7), "PNG"))
    WRITERS[kind](folder / f"metadata.{kind}")
    return folder


@pytest.mark.parametrize("kind", WRITERS)
def test_the_metadata_lists_the_records(folder, kind):
    data = Dataset(with_metadata(folder, kind), format="imagefolder")
    assert data[0] == {
        "image": (folder / "pictures/2.png").read_bytes(),
        "text": "number 2",
        "mask": (folder / "0.png").read_bytes(),
    }
    fields = {"x": Image("image", Resize((4, 4))), "caption": "text", "name": "file_name"}
    record = Dataset(folder, format="imagefolder", fields=fields)[1]
    assert (record["x"].shape, record["caption"], record["name"]) == ((4, 4, 3), "number 0", "pictures/0.png")


def test_it_gives_what_hugging_face_does(folder, tmp_path):
    datasets = pytest.importorskip("datasets")
    from datasets.packaged_modules.imagefolder.imagefolder import ImageFolder

    files = [str(path) for path in with_metadata(folder).rglob("*.*")]
    builder = ImageFolder(data_files={"train": files}, cache_dir=str(tmp_path / "cache"))
    builder.download_and_prepare()
    for ours, theirs in zip(
        Dataset(folder, format="imagefolder"), builder.as_dataset(datasets.Split.TRAIN), strict=True
    ):
        assert ours.keys() == theirs.keys() and ours["text"] == theirs["text"]
        assert all(np.array_equal(opened(ours[name]), theirs[name]) for name in ("image", "mask"))


def test_an_audiofolder_gives_audio_and_nothing_outside_it(tmp_path):
    (tmp_path / "a.flac").write_bytes(sound_file(tone(0.1)))
    (tmp_path / "metadata.csv").write_text("file_name,text\na.flac,007\n../b.flac,008\n")
    data = Dataset(tmp_path, format="audiofolder", fields={"audio": Audio(), "text": "text"})
    assert (len(data[0]["audio"]), data[0]["text"]) == (1_600, "007")
    with pytest.raises(DataError, match=r"line 3, .*is outside"):
        data[1]


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_with_no_format_it_is_still_class_folders_with_a_warning(folder, kind):
    WRITERS[kind](folder / f"metadata.{kind}")
    with pytest.warns(UserWarning, match=f"metadata.{kind} isn't read.*format='imagefolder'"):
        assert list(Dataset(folder).schema) == ["image", "label", "path"]


def test_no_metadata_and_several_splits_are_refused(folder):
    with pytest.raises(DataError, match=r"has no metadata.csv"):
        Dataset(folder, format="imagefolder")
    (folder.parent / "test").mkdir()
    with_metadata(folder), with_metadata(folder.parent / "test")
    with pytest.raises(DataError, match="splits 'test', 'train'"):
        Dataset(folder.parent, format="imagefolder")
