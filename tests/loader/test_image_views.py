"""Several views of one image, and functions among its ops."""

import pickle
import random

import numpy as np
import pytest
from PIL import Image as Pillow
from typer.testing import CliRunner

from loader import (
    Boxes,
    CenterCrop,
    ColorJitter,
    ConfigError,
    DataError,
    Dataset,
    File,
    Image,
    Loader,
    Normalize,
    RandomErasing,
    RandomFlip,
    RandomResizedCrop,
    Resize,
)
from loader.cli import app
from tests.helpers import digests
from tests.images import batch_of, dataset_of, encoded, opened, scene
from tests.writers import example, write_tfrecord
from workers.codecs.images import pillow
from workers.codecs.images.probe import Form
from workers.native import kernels
from workers.ops import fetch

FILES = [encoded(scene(50 + n, 70, n), "PNG" if n == 2 else "JPEG") for n in range(6)]
CROP = RandomResizedCrop(16), RandomFlip()
FIELDS = {
    "large": Image(
        "data",
        RandomResizedCrop(24),
        ColorJitter(0.4),
        Normalize(0.5, 0.2),
        RandomErasing(),
        layout="CHW",
        views=2,
    ),
    "small": Image("data", *CROP, views=5),
    "whole": Image("data"),
}


def loader_of(fields, files=FILES, **options):
    return Loader(Dataset.from_arrays({"data": files}, fields=fields), len(files), **{"workers": 0} | options)


def test_each_view_is_its_own_crop_and_the_first_is_the_one_without_views():
    batch = batch_of(FILES, Image("data", *CROP, views=4))
    assert (batch["image"].shape, batch.crop["image"].shape) == ((6, 4, 16, 16, 3), (6, 4, 4))
    assert len(np.unique(batch.crop["image"].reshape(-1, 4), axis=0)) == 24
    assert np.array_equal(batch["image"][:, 0], batch_of(FILES, Image("data", *CROP))["image"])
    for row, view in np.ndindex(6, 4):
        top, left, height, width = batch.crop["image"][row, view].tolist()
        crop = opened(FILES[row]).crop((left, top, left + width, top + height))
        expected = np.asarray(crop.resize((16, 16), Pillow.Resampling.BILINEAR), int)
        expected = expected[:, ::-1] if batch.flip["image"][row, view, 1] else expected
        assert np.abs(batch["image"][row, view] - expected).max() <= 1


@pytest.fixture
def decodes(monkeypatch):
    count, render, decode = [0], kernels.render, pillow.decode

    def rendering(data, sources, *arguments):
        count[0] += np.count_nonzero(sources[:, 5] == Form.JPEG)
        return render(data, sources, *arguments)

    def decoding(*arguments):
        count[0] += 1
        return decode(*arguments)

    monkeypatch.setattr(kernels, "render", rendering)
    monkeypatch.setattr(pillow, "decode", decoding)
    return count


def test_images_of_one_source_are_decoded_once_and_are_as_they_would_be_alone(decodes):
    together = loader_of(FIELDS).batch_at(0)
    assert decodes == [len(FILES)]
    for name, image in FIELDS.items():
        assert np.array_equal(together[name], loader_of({name: image}).batch_at(0)[name])


def test_images_of_one_source_are_cached_once(decodes):
    fields = FIELDS | {"whole": Image("data", Normalize(0, 1))}
    expected = digests(loader_of(fields), 3)
    with loader_of(fields, cache=6 * 56 * 70 * 3 + 2000) as loader:
        seen, decodes[0] = digests(loader), 0
        assert seen + digests(loader, 2) == expected
    assert decodes == [0]


def test_fields_of_one_name_in_different_datasets_are_not_one_source():
    one, other = (Dataset.from_arrays({"data": files}) for files in (FILES, FILES[::-1]))
    record = Dataset.zip(a=one, b=other).decode(x=Image("a"), y=Image("b"))[0]
    assert np.array_equal(record["x"], opened(FILES[0])) and np.array_equal(record["y"], opened(FILES[-1]))


def test_a_named_file_is_read_once_for_all_its_images(tmp_path, monkeypatch, decodes):
    (tmp_path / "a.jpg").write_bytes(FILES[0])
    (tmp_path / "t.csv").write_text("path\na.jpg\n")
    data = Dataset(tmp_path / "t.csv").decode(x=Image(File("path"), *CROP), y=Image(File("path")))
    reads, read_files = [], fetch.read_files
    monkeypatch.setattr(fetch, "read_files", lambda *given: reads.append(1) or read_files(*given))
    assert np.array_equal(Loader(data, 1, workers=0).batch_at(0)["y"][0], opened(FILES[0]))
    assert (reads, decodes) == ([1], [1])


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_a_mask_has_its_images_views(dtype):
    mask = scene(40, 50)[..., 0].astype(dtype)
    arrays = {"data": [np.dstack([mask.astype(np.uint8)] * 3)] * 3, "mask": [mask] * 3}
    ops = RandomResizedCrop(9, interpolation="nearest"), RandomFlip()
    fields = {"image": Image("data", *ops, views=3), "mask": Image(like="image", dtype=dtype)}
    batch = Loader(Dataset.from_arrays(arrays, fields=fields), 3, workers=0).batch_at(0)
    assert np.array_equal(batch["mask"], batch["image"][..., 0])


def test_a_bad_record_is_named_and_skipped_with_all_its_views():
    files = [*FILES[:4], FILES[4][:900] + FILES[4][-200:], FILES[5]]
    with pytest.raises(DataError, match=r"record 4.*damaged"):
        loader_of(FIELDS, files).batch_at(0)
    batch = loader_of(FIELDS, files, on_error="skip").batch_at(0)
    assert batch.mask.tolist() == [True] * 4 + [False, True]
    assert np.array_equal(batch["small"][5], loader_of(FIELDS).batch_at(0)["small"][5])


def test_a_map_that_keeps_the_views_keeps_their_crops():
    data = dataset_of(FILES, Image("data", *CROP, views=2))
    kept, moved = (data.map(lambda r, step=step: {"image": r["image"][:, ::step] // 2}) for step in (1, -1))
    assert Loader(kept, 6, workers=0).batch_at(0).crop["image"].shape == (6, 2, 4)
    assert "crop" not in Loader(moved, 6, workers=0).batch_at(0).extras


def test_a_config_has_views_and_recipes_and_preview_shows_them(tmp_path):
    write_tfrecord(tmp_path / "a.tfrecord", [example(data=[each]) for each in FILES])
    (config := tmp_path / "train.yaml").write_text(
        """
        dataset:
          files: a.tfrecord
          fields:
            image:
              source: data
              views: 2
              reduce: true
              ops: [{RandomResizedCrop: 16}, {ColorJitter: {hue: 0.1, contrast: [0.5, 1]}}, RandAugment,
                    {GaussianBlur: 3}, {Normalize: {mean: 0.5, std: 0.2}}, {RandomErasing: {value: random}}]
        batch_size: 6
        """
    )
    assert Loader.from_config(config, workers=0).batch_at(0)["image"].shape == (6, 2, 16, 16, 3)
    assert CliRunner().invoke(app, ["preview", str(config), "-o", str(tmp_path / "sheet.png")]).exit_code == 0


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"a": Image("data", Resize(9), views=2)}, "must all be of one size"),
        ({"a": Image("data", *CROP, views=2), "b": Image("data", like="a", views=3)}, "Leave out views="),
        ({"a": Image("data", *CROP, views=2), "b": Boxes("data", like="a")}, "for each view"),
    ],
)
def test_mistakes_with_views_are_explained(fields, message):
    with pytest.raises(ConfigError, match=message):
        loader_of(fields).batch_at(0)


def test_a_function_gets_the_pixels_so_far_and_the_ops_go_on_from_its_result():
    def top_inverted(pixels):
        pixels[:4] = 255 - pixels[:4]
        return pixels[:, :12]

    before = batch_of(FILES, Image("data", *CROP, views=2))["image"]
    image = Image("data", *CROP, top_inverted, RandomFlip(1), CenterCrop((16, 10)), Normalize(0, 1), views=2)
    expected = np.array([[top_inverted(view)[:, ::-1][:, 1:11] for view in row] for row in before])
    assert np.allclose(batch_of(FILES, image)["image"], expected / 255)


def test_a_function_may_use_pillow_and_give_any_size_where_sizes_vary():
    batch = batch_of(
        FILES, Image("data", lambda x: Pillow.fromarray(x).rotate(90, expand=True).convert("RGB"))
    )
    assert batch.lengths["image"].tolist() == [[70, 50 + n] for n in range(6)]
    assert np.array_equal(batch["image"][5], np.rot90(opened(FILES[5])))


@pytest.mark.parametrize(
    "noise", [lambda x, rng: x ^ rng.integers(0, 255, x.shape, np.uint8), lambda x: x ^ random.randrange(256)]
)
def test_a_functions_draws_are_the_same_everywhere_and_differ_by_view_and_epoch(noise):
    data = dataset_of(FILES, Image("data", Resize((8, 8)), noise, views=2))
    expected = digests(Loader(data, 4, workers=0), 2)
    assert expected[0] != expected[2] and not np.array_equal(*data[0]["image"])
    assert digests(Loader(pickle.loads(pickle.dumps(data)), 4, workers=0, cache="1MiB"), 2) == expected
    with Loader(data, 4, workers=2) as loader:
        assert digests(loader, 2) == expected


def test_a_stream_runs_recipes_and_functions(tmp_path):
    write_tfrecord(tmp_path / "a.tfrecord", [example(data=[each]) for each in FILES])
    data = Dataset(tmp_path / "a.tfrecord").stream().decode(data=Image(None, *CROP, lambda x: x | 1, views=2))
    images = next(iter(Loader(data, 4, workers=0)))["data"]
    assert images.shape == (4, 2, 16, 16, 3) and (images % 2).all()


def fails_on_the_fourth(pixels):
    return pixels[:8, :8] if 1 // (len(pixels) - 53) + 2 else None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"a": Image("data", fails_on_the_fourth, CenterCrop(8), views=3)},
            r"(?s)record 3.*ZeroDivisionError",
        ),
        ({"a": Image("data", lambda x: x / 255)}, r"got float64 of shape \(50, 70, 3\).*Return uint8"),
        ({"a": Image("data", lambda x: None)}, "got None from <lambda>"),
        (
            {"a": Image("data", *CROP, lambda x: x[:3])},
            r"became \(3, 16\).*Put an op with a fixed size after it",
        ),
        ({"a": Image("data", lambda x: x[:3]), "b": Image("data", like="a", mode="L")}, "Keep the size"),
    ],
)
def test_a_functions_mistakes_name_the_record(fields, message):
    with pytest.raises(DataError, match=message):
        loader_of(fields).batch_at(0)


def test_a_record_that_a_function_fails_on_can_be_skipped():
    fields = {"a": Image("data", fails_on_the_fourth, CenterCrop(8), views=3)}
    assert loader_of(fields, on_error="skip").batch_at(0).mask.tolist() == [True] * 3 + [False, True, True]
