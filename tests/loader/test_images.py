"""Images through a loader: their draws, the cache, configs and `loader preview`."""

import os
import pickle
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image as Pillow
from typer.testing import CliRunner

from loader import CenterCrop, Dataset, Image, Loader, Normalize, RandomFlip, RandomResizedCrop, Resize
from loader.cli import app
from tests.helpers import ROOT, digest, digests, eventually
from tests.images import encoded, scene
from tests.internals import await_workers, worker_pids
from tests.writers import example, write_tfrecord
from workers.codecs.images.probe import Form
from workers.native import kernels

COUNT, SIZE = 50, (60, 80)
RANDOM = Image("jpeg", RandomResizedCrop(24), RandomFlip())

needs_turbo = pytest.mark.skipif(not kernels.has_jpeg_decoder(), reason="built without libjpeg-turbo")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    records = [example(jpeg=[encoded(scene(*SIZE, seed=i))], label=[i]) for i in range(COUNT)]
    return write_tfrecord(tmp_path_factory.mktemp("pictures") / "train", records)


@pytest.fixture
def data(path):
    return Dataset(path, fields={"image": RANDOM, "label": "label"})


def crops(loader, epochs):
    """Each record's, in the order of its arrivals."""
    found = [[] for _ in range(COUNT)]
    for batch in (batch for _ in range(epochs) for batch in loader):
        for record, crop in zip(batch.index[batch.mask], batch.crop["image"].tolist(), strict=False):
            found[record].append(crop)
    return found


def test_draws_follow_the_seed_the_record_and_the_epoch_of_its_order_alone(data):
    expected = crops(Loader(data, 10, workers=0), 3)
    assert len({tuple(crop) for each in expected for crop in each}) > 0.95 * 3 * COUNT
    with Loader(data, 15, shuffle=True, last_batch="roll_over", workers=2) as loader:
        assert crops(loader, 3) == expected
    assert crops(Loader(data, 10, seed=1, workers=0), 3) != expected


def test_geometry_goes_with_the_batch_and_through_zip_and_map(data):
    plain = next(iter(Loader(data, 4, workers=0)))
    zipped = Dataset.zip(left=data).map(lambda record: record | {"more": 1})
    with Loader(zipped, 4, workers=2, output="arrow") as loader:
        batch = pickle.loads(pickle.dumps(next(iter(loader))))
    assert list(batch) == ["left.image", "left.label", "more"]
    assert batch.crop["left.image"].to_pylist() == plain.crop["image"].tolist()


@pytest.fixture
def decodes(monkeypatch):
    """How many JPEGs this process has decoded, in a list."""
    count, render = [0], kernels.render

    def counting(data, sources, *arguments):
        count[0] += np.count_nonzero(sources[:, 5] == Form.JPEG)
        return render(data, sources, *arguments)

    monkeypatch.setattr(kernels, "render", counting)
    return count


@needs_turbo
@pytest.mark.parametrize(
    ("image", "budget", "decoded_again"),
    [
        (RANDOM, 2**20, 0),
        (RANDOM, 20 * 60 * 80 * 3 + 1000, 30),
        (Image("jpeg", Resize(16), CenterCrop(16), RandomFlip()), 50_000, 0),  # kept at its small size
        (RANDOM, 1, COUNT),
    ],
)
def test_later_epochs_decode_only_what_the_budget_could_not_keep(path, decodes, image, budget, decoded_again):
    data = Dataset(path, fields={"image": image})
    expected = digests(Loader(data, 10, shuffle=True, workers=0), 3)
    with Loader(data, 10, shuffle=True, workers=0, cache=budget) as loader:
        seen = digests(loader)
        decodes[0] = 0
        assert seen + digests(loader, 2) == expected
    assert decodes[0] == 2 * decoded_again


def caches_held_by(pid):
    found = set()
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            if "shardloader-pixels" in os.readlink(path):
                found.add((path.stat().st_ino, path.stat().st_size))
    return found


def test_a_node_has_one_cache_which_may_be_lost_and_goes_with_its_loaders(data):
    ranks = Loader(data, 5, shuffle=True, workers=2, cache="3MiB").split(2)
    for rank in ranks:
        await_workers(rank)
    pids, streams = worker_pids(ranks[0]), [rank.forever() for rank in ranks]
    seen = [[digest(next(stream)) for stream in streams] for _ in range(10)]
    eventually(lambda: all(map(caches_held_by, pids)))
    ((_, size),) = set().union(*map(caches_held_by, pids))
    assert size == 3 << 20
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    seen += [[digest(next(stream)) for stream in streams] for _ in range(90)]
    uncached = [rank.forever() for rank in Loader(data, 5, shuffle=True, workers=0).split(2)]
    assert seen == [[digest(next(stream)) for stream in uncached] for _ in range(100)]
    for rank in ranks:
        rank.close()
    with Loader(data, 1, workers=2) as probe:
        await_workers(probe)
        eventually(lambda: not any(map(caches_held_by, worker_pids(probe))), seconds=15)


CONFIG = """
dataset:
  files: {path}
  fields:
    image:
      source: jpeg
      ops:
        - RandomResizedCrop: {{size: [24, 32], scale: [0.5, 1], interpolation: bicubic}}
        - Resize: 16
        - RandomFlip
        - Normalize: {{mean: 0.5, std: [0.2, 0.3, 0.4]}}
      layout: CHW
      dtype: float16
    label:
batch_size: 8
cache: 1MiB
workers: 0
"""


def test_a_config_has_the_constructors_keys(path, tmp_path):
    (tmp_path / "c.yaml").write_text(CONFIG.format(path=path))
    ops = RandomResizedCrop((24, 32), (0.5, 1), interpolation="bicubic"), Resize(16), RandomFlip()
    image = Image("jpeg", *ops, Normalize(0.5, (0.2, 0.3, 0.4)), layout="CHW", dtype="float16")
    expected = digests(Loader(Dataset(path, fields={"image": image, "label": "label"}), 8, workers=0))
    assert digests(Loader.from_config(tmp_path / "c.yaml")) == expected


def test_preview_shows_a_batch_with_its_scaling_undone_and_its_filler_marked(path, tmp_path):
    def sheet(*arguments):
        words = ["preview", *map(str, arguments), "-o", str(tmp_path / "sheet.png")]
        assert "Wrote step" in CliRunner().invoke(app, words, catch_exceptions=False).output
        return np.asarray(Pillow.open(tmp_path / "sheet.png")).astype(int)

    def is_marked(pixels, column):
        return pixels[9, 20 + 168 * column].tolist() == [210, 30, 30]

    first = sheet(path, "--batch-size", 8)
    assert abs(first[8:128, 8:168].mean(axis=(0, 1)) - scene(*SIZE).mean(axis=(0, 1))).max() < 2
    assert not any(is_marked(first, column) for column in range(8)) and first[170:198].min() < 100
    (tmp_path / "c.yaml").write_text(CONFIG.format(path=path))
    last = sheet(tmp_path / "c.yaml", "--step", -1)
    assert [is_marked(last, column) for column in range(8)] == [False] * 2 + [True] * 6
    assert abs(last[8:120, 8:168].mean() - scene(*SIZE, seed=48).mean()) < 25


def test_preview_shows_a_depth_map_in_shades_of_grey(tmp_path):
    write_tfrecord(tmp_path / "t", [example(depth=[encoded(np.array([[8000, 40000]], np.uint16), "PNG")])])
    (tmp_path / "c.yaml").write_text("dataset: {files: t, fields: {depth: {mode: L, dtype: int32}}}")
    words = ["preview", str(tmp_path / "c.yaml"), "--batch-size=1", "-o", str(tmp_path / "sheet.png")]
    CliRunner().invoke(app, words, catch_exceptions=False)
    assert np.asarray(Pillow.open(tmp_path / "sheet.png"))[20, [20, 150], 0].tolist() == [51, 255]


def test_verify_decodes_the_images_of_a_config(tmp_path):
    picture = encoded(scene(*SIZE))
    path = write_tfrecord(
        tmp_path / "t", [example(jpeg=[each], label=[0]) for each in (picture, picture[:-9])]
    )
    (tmp_path / "c.yaml").write_text(CONFIG.format(path=path))
    result = CliRunner().invoke(app, ["verify", str(tmp_path / "c.yaml"), "--workers", "0"])
    assert result.exit_code == 1 and "record 1" in result.output and "cut off" in result.output


def test_the_example_config_works(tmp_path):
    (tmp_path / "data/train/cat").mkdir(parents=True)
    (tmp_path / "data/train/cat/1.jpg").write_bytes(encoded(scene(*SIZE)))
    config = shutil.copy(ROOT / "configs/photos.yaml", tmp_path)
    (batch,) = Loader.from_config(config, batch_size=1, workers=0)
    assert (batch["image"].shape, batch["image"].dtype, batch["label"].tolist()) == (
        (1, 3, 224, 224),
        "float16",
        [0],
    )
