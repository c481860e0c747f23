import shutil

import pytest

from loader import DataError, Dataset, Loader
from tests.helpers import digests
from tests.writers import JPEG, example, write_tfrecord

IMAGES = ["10/a.JPEG", "2/1.png", "2/9.jpg", "2/10.jpg", "2/more/no extension", "猫 cat/x.jpg"]


def fill(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(JPEG + name.encode())
    return root


@pytest.fixture
def root(tmp_path):
    root = fill(tmp_path / "train", [*IMAGES, "2/._9.jpg", "2/Thumbs.db", ".cache/a.jpg", "__MACOSX/2/a.jpg"])
    (root / "empty").mkdir()
    for name in ("notes.txt", "2/9.txt"):
        (root / name).write_text("not an image")
    return root


@pytest.mark.parametrize("pattern", ["", "/", "/*/"])
def test_each_image_is_a_record_and_its_folder_is_its_class(root, pattern):
    data = Dataset(f"{root}{pattern}")
    assert data.classes == ["10", "2", "empty", "猫 cat"]  # as torchvision numbers them
    paths = [*IMAGES[1:5], IMAGES[0], IMAGES[5]]
    labels = [data.classes.index(path.partition("/")[0]) for path in paths]
    assert list(data) == [
        {"image": JPEG + path.encode(), "label": label, "path": path}
        for path, label in zip(paths, labels, strict=True)
    ]


def test_workers_give_the_same_and_a_state_survives_a_move(root, tmp_path):
    first = Loader(Dataset(root, fields=["image", "class"]), 2, shuffle=True, workers=0)
    next(iter(first))
    state, rest = first.state_dict(), digests(first)[1:]
    moved = shutil.copytree(root, tmp_path / "elsewhere")
    with Loader(Dataset(moved, fields=["image", "class"]), 2, shuffle=True, workers=2) as second:
        second.load_state_dict(state)
        assert digests(second) == rest


def test_a_new_dataset_sees_changes_and_a_running_one_names_them(root):
    data = Dataset(root)
    assert data.schema
    (root / "2/9.jpg").write_bytes(JPEG)
    with pytest.raises(DataError, match=r"2/9.jpg: no longer has the"):
        list(Loader(data, 2, workers=0, on_error="skip"))
    (root / "2/1.png").rename(root / "2/0.png")
    fill(root, ["2/more/new.jpg"])
    assert [record["path"] for record in Dataset(root)][:4] == [
        "2/0.png",
        "2/9.jpg",
        "2/10.jpg",
        "2/more/new.jpg",
    ]


def test_a_folder_with_no_subfolders_is_one_class(tmp_path):
    data = Dataset(fill(tmp_path / "photos", ["a.jpg", "b.jpg"]))
    assert (len(data), data.classes, data[1]["label"]) == (2, ["photos"], 0)


def test_files_of_any_kind_are_read_when_that_is_asked_for(root):
    assert b"not an image" in [record["data"] for record in Dataset(root, format="file_folder")]


def test_what_is_ambiguous_is_explained(root, tmp_path):
    fill(root, ["cover.jpg"])
    with pytest.raises(DataError, match=r"cover.jpg: is in no class folder"):
        Dataset(root)
    with pytest.raises(DataError, match=r"holds splits, not classes. Name one of them, such as 'train'"):
        Dataset(fill(tmp_path / "both", ["train/a/1.jpg", "val/a/1.jpg"]))
    write_tfrecord(fill(tmp_path / "records", ["preview.jpg"]) / "train", [example(id=[1])])
    with pytest.raises(DataError, match=r"preview.jpg: is in no known format"):
        len(Dataset(tmp_path / "records"))
