import numpy as np
import pytest
from typer.testing import CliRunner

from loader import Dataset, Field, Loader, LoaderError
from loader.cli import app
from tests.helpers import MIXED_FIELDS, digests
from tests.writers import JPEG, write_tfrecord


def pack(*arguments):
    result = CliRunner().invoke(app, ["pack", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def as_printed(output):
    return eval(output.splitlines()[-1], {"Dataset": Dataset, "Field": Field})


@pytest.fixture
def images(tmp_path):
    for name in ("dog/10.jpg", "dog/9.JPG", "cat/more/naïve one", "cat/.DS_Store"):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "images" / name).write_bytes(JPEG + name.encode())
    (tmp_path / "images/notes.txt").write_text("about")
    return tmp_path / "images"


@pytest.mark.parametrize(
    ("format", "image", "label"),
    [
        ("tfrecord", "image/encoded", "image/class/label"),
        ("recordio", "data", "label"),
        ("singa", "image", "label"),
        ("singa/record", "image", "label"),
        ("singa_binfile", "image", "label"),
    ],
)
def test_an_image_folder_is_packed_with_its_classes_as_labels(images, tmp_path, format, image, label):
    output = pack(images, tmp_path / "out", "--format", format, "--shard-records=2")
    assert (
        "3 records" in output
        and "2 shards" in output
        and "Left out 1 file" in output
        and "'cat' to 'dog'" in output
    )
    found = [
        (record[image].removeprefix(JPEG).decode(), record[label]) for record in Dataset(tmp_path / "out")
    ]
    assert found == [("cat/more/naïve one", 0), ("dog/9.JPG", 1), ("dog/10.jpg", 1)]


def test_arrays_come_back_with_their_types_and_shapes_by_the_printed_call(tmp_path):
    random = np.random.default_rng(0)
    arrays = {
        "pixels": random.integers(256, size=(9, 4, 4, 3), dtype=np.uint8),
        "exact": random.random((9, 2)).astype(">f8"),
        "half": random.random(9).astype(np.float16),
        "flags": random.random((9, 1)) < 0.5,
        "text": np.array([f"nº {i}" for i in range(9)]),
    }
    np.save(tmp_path / "pixels.npy", arrays["pixels"])
    np.savez(tmp_path / "rest.npz", **{name: arrays[name] for name in list(arrays)[1:]})
    data = as_printed(pack(tmp_path / "pixels.npy", tmp_path / "rest.npz", tmp_path / "out"))
    assert digests(Loader(data, 4, workers=0)) == digests(Loader(Dataset.from_arrays(arrays), 4, workers=0))

    data = as_printed(
        pack(
            tmp_path / "pixels.npy",
            tmp_path / "out",
            "--field=data=pixels",
            "--format=recordio",
            "--overwrite",
        )
    )
    assert np.array_equal([record["data"] for record in data], arrays["pixels"])


def test_a_dataset_is_packed_from_its_files_or_a_config(mixed, mixed_folder, tmp_path):
    pack(mixed_folder, tmp_path / "copy", "--shard-size=1MB")
    assert len(list(tmp_path.glob("copy/*"))) == 3
    copy = Dataset(tmp_path / "copy", fields=MIXED_FIELDS)
    assert digests(Loader(copy, 100, workers=0)) == digests(Loader(mixed, 100, workers=0))

    fields = "{image: {dtype: uint8, shape: [16, 16, 8]}, label: id}"
    (tmp_path / "data.yaml").write_text(f"dataset: {{files: copy, fields: {fields}}}")
    record = as_printed(pack(tmp_path / "data.yaml", tmp_path / "singa", "--format=singa"))[500]
    assert record["label"] == 500 and np.array_equal(record["image"], mixed[500]["image"])


def test_records_that_begin_like_an_image_are_records(tmp_path):
    (tmp_path / "in").mkdir()
    assert write_tfrecord(tmp_path / "in/data", [bytes(0x4D42)] * 2).read_bytes().startswith(b"BM")
    assert "2 records" in pack(tmp_path / "in", tmp_path / "out", "--format=recordio/raw")
    (tmp_path / "in/preview.jpg").write_bytes(JPEG)
    with pytest.raises(LoaderError, match=r"is an image, and .* holds records"):
        pack(tmp_path / "in", tmp_path / "again")


def test_a_source_that_does_not_fit_is_explained_and_nothing_is_written(images, mixed_folder, tmp_path):
    np.save(tmp_path / "short.npy", np.ones(2))
    np.save(tmp_path / "long.npy", np.ones(3))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    (images / "loose.jpg").write_bytes(JPEG)
    before = set(tmp_path.iterdir())
    for arguments, message in [
        ([tmp_path / "short.npy", tmp_path / "long.npy"], "'long' has 3 rows, but 'short' has 2"),
        ([tmp_path / "objects.npy"], "pickled objects are never loaded"),
        ([images], "loose.jpg: is in no class folder"),
        (["--format=recordio", mixed_folder], "has no place in this format"),
    ]:
        with pytest.raises(LoaderError, match=message):
            pack(*arguments, tmp_path / "out")
    assert set(tmp_path.iterdir()) == before


def test_classes_are_numbered_as_a_dataset_numbers_them(tmp_path):
    for name in ("b/0.jpg", "c/notes.txt", "d/1.jpg"):
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True)
        path.write_bytes(JPEG if name.endswith("jpg") else b"none")
    (tmp_path / "photos/a").mkdir()
    pack(tmp_path / "photos", tmp_path / "out")
    packed = Dataset(tmp_path / "out").column("image/class/label")
    assert packed.tolist() == Dataset(tmp_path / "photos").column("label").tolist() == [1, 3]
