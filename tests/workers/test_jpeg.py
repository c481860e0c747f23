"""Our own JPEG decoder, its checkpoints and `reduce`, against libjpeg-turbo."""

import io
import itertools
import random
import sqlite3

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, ImageOps
from PIL import Image as Pillow

from loader import (
    CenterCrop,
    ConfigError,
    DataError,
    Dataset,
    Image,
    Loader,
    RandomFlip,
    RandomResizedCrop,
    Resize,
)
from tests.helpers import ROOT, digests
from tests.images import batch_of, dataset_of, encoded, opened, scene
from workers.common.disk_caches import JPEG
from workers.native import kernels

pytestmark = pytest.mark.skipif(not kernels.has_jpeg_decoder(), reason="built without libjpeg-turbo")

BEST, PORTABLE, LIBJPEG = kernels.Kernels
PHOTOS = ROOT.parent / "shared" / "photos"
CROPPED = Image("data", RandomResizedCrop(32), RandomFlip())


class Decoder:
    """Of one file, whose checkpoints it keeps from call to call."""

    def __init__(self, data, capacity=4000):
        self.data, outline = np.frombuffer(data, np.uint8), np.zeros((1, 5), np.int64)
        kernels.outline_jpegs(self.data, np.array([0, len(data)]), outline)
        self.size, self.channels = outline[0, :2], outline[0, 2]
        self.checkpoints, self.room = np.zeros(capacity, np.uint8), np.array([[0, capacity, 0]])

    def region(self, box, which, reduction=1):
        """Its pixels, or else the message."""
        size, pixels = -(-self.size // reduction), np.zeros((*box[2:], 3), np.uint8)
        view = np.array([[0, 0, 0, 0, *size * reduction, *size, *box, 0, 0, reduction]])
        style = kernels.Filter.NEAREST, False, 3, [0] * 4, False, np.zeros(0, np.uint8)
        output = view, np.zeros((1, 0, kernels.edit_size())), pixels.reshape(-1), *style
        source = np.array([[0, len(self.data), *self.size, self.channels, 3]])
        done, problem = kernels.render(self.data, source, [output], self.checkpoints, self.room, which)
        return pixels if done else problem


def any_box(size, draws):
    top, left = (draws.randrange(side) for side in size)
    return top, left, draws.randint(1, size[0] - top), draws.randint(1, size[1] - left)


@st.composite
def jpegs(draw, least=1):
    pixels = scene(draw(st.integers(least, 90)), draw(st.integers(least, 120)), draw(st.integers(0, 9)))
    look = draw(st.sampled_from(["colour", "colour", "grey", "harsh"]))
    return encoded(
        {"colour": pixels, "grey": pixels[..., 0], "harsh": pixels % 2 * 255}[look],
        quality=draw(st.sampled_from([3, 50, 90, 100])),
        subsampling=draw(st.integers(0, 2)),
        optimize=draw(st.booleans()),
        restart_marker_blocks=draw(st.sampled_from([0, 0, 1, 5])),
    )


@settings(max_examples=250)
@given(jpegs(), st.sampled_from([1, 1, 2, 4, 8]), st.sampled_from([0, 100, 300, 4000]), st.integers())
def test_every_region_has_libjpegs_pixels_with_or_without_checkpoints(data, reduction, capacity, seed):
    draws, size = random.Random(seed), -(-Decoder(data).size // reduction)
    whole = Decoder(data).region((0, 0, *size), LIBJPEG, reduction)
    for which in (BEST, PORTABLE, LIBJPEG):
        decoder = Decoder(data, capacity)
        for top, left, height, width in (any_box(size, draws) for _ in range(4)):
            found = decoder.region((top, left, height, width), which, reduction)
            assert np.array_equal(found, whole[top : top + height, left : left + width]), which


@pytest.mark.parametrize("which", [BEST, PORTABLE])
@pytest.mark.parametrize("restarts", [0, 7])
@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_with_checkpoints_only_the_regions_codes_are_read(which, restarts, subsampling):
    data = encoded(scene(200, 300), quality=90, subsampling=subsampling, restart_marker_blocks=restarts)
    decoder, box = Decoder(data), (150, 100, 40, 60)
    assert np.array_equal(decoder.region(box, which), expected := np.asarray(opened(data))[150:190, 100:160])
    early = next(at for at in range(2000, len(data)) if 0xFF not in data[at - 1 : at + 20])
    decoder.data = np.frombuffer(data[:early] + bytes(20) + data[early + 20 :], np.uint8)
    assert np.array_equal(decoder.region(box, which), expected)
    assert not np.array_equal(decoder.region(box, LIBJPEG), expected) or restarts


@settings(max_examples=600)
@given(jpegs(least=20), st.integers())
def test_a_damaged_file_gives_what_libjpeg_gives(data, seed):
    draws, data = random.Random(seed), bytearray(data)
    at = draws.randrange(20, len(data) - 2)
    data[at : at + draws.choice([0, 1, 1, 1, 30])] = draws.randbytes(draws.choice([0, 1, 1, 1, 2]))
    decoder = Decoder(bytes(data))
    if decoder.channels in (1, 3) and 0 < decoder.size.prod() < 100_000:
        for which in (BEST, BEST, PORTABLE):
            box = any_box(decoder.size, draws)
            assert np.array_equal(decoder.region(box, which), decoder.region(box, LIBJPEG))


@pytest.mark.parametrize("step", [40, 255])
def test_numbers_that_overflow_are_left_to_libjpeg(step):
    data = bytearray(encoded(scene(40, 40) % 2 * 255, quality=100))
    table = data.index(b"\xff\xdb") + 5
    data[table : table + 64] = bytes([step]) * 64
    for which in (BEST, PORTABLE):
        decoder, box = Decoder(bytes(data)), (0, 0, 40, 40)
        assert np.array_equal(decoder.region(box, which), decoder.region(box, LIBJPEG))
        assert decoder.room[0, 2] == 0


@pytest.mark.skipif(not PHOTOS.is_dir(), reason="needs the photographs")
def test_real_photographs_have_pillows_pixels():
    draws = random.Random(0)
    for data in (path.read_bytes() for path in sorted(PHOTOS.glob("*.JPEG"))[::4]):
        decoder, whole = Decoder(data), np.asarray(opened(data))
        for top, left, height, width in (any_box(decoder.size, draws) for _ in range(3)):
            found = decoder.region((top, left, height, width), BEST)
            assert np.array_equal(found, whole[top : top + height, left : left + width])
        assert decoder.room[0, 2]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / "cache"))
    return [encoded(scene(200 + 9 * n, 300, n), quality=95, subsampling=n % 3) for n in range(24)]


@pytest.fixture
def known(monkeypatch):
    """For each JPEG that is decoded from now on, whether it had checkpoints."""
    found, render = [], kernels.render

    def noting(data, sources, outputs, checkpoints, rooms):
        found.extend(rooms[:, 2] > 0)
        return render(data, sources, outputs, checkpoints, rooms)

    monkeypatch.setattr(kernels, "render", noting)
    return found


def epochs(files, count=2):
    return digests(Loader(dataset_of(files, CROPPED), len(files), shuffle=True, workers=0), count)


def without_checkpoints(files):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDLOADER_MAX_JPEG_CACHE", "0")
        return epochs(files)


def test_checkpoints_are_kept_on_disk_within_three_percent_and_change_no_byte(files, known):
    expected = without_checkpoints(files)
    assert not any(known) and not list(JPEG.files())
    known.clear()
    assert epochs(files) == expected
    assert not any(known[:24]) and all(known[24:])
    known.clear()
    assert epochs(files) == expected and all(known)
    assert 0.01 < sum(status.st_size for _, status in JPEG.files()) / sum(map(len, files)) <= 0.03


def test_checkpoints_stay_under_their_cap(files, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_MAX_JPEG_CACHE", "12KiB")
    assert epochs(files) == without_checkpoints(files)
    assert 0 < sum(status.st_size for _, status in JPEG.files()) <= 12 << 10


def test_a_file_that_changed_does_not_get_its_old_checkpoints(files):
    epochs(files)
    flipped = next(
        at for at in range(5000, 6000) if 0xFF not in files[3][at - 1 : at + 1] and files[3][at] > 1
    )
    files[3] = files[3][:flipped] + b"\1" + files[3][flipped + 1 :]
    files[4], files[5] = files[5], files[4]
    assert epochs(files) == without_checkpoints(files)


def test_damage_outside_the_crop_is_a_bad_record_in_every_epoch(files):
    corner = Image("data", CenterCrop(8))
    batch_of(files, corner)
    files[7] = files[7][:-3000] + files[7][-1000:]
    for _ in range(2):
        with pytest.raises(DataError, match=r"record 7.*damaged"):
            batch_of(files, corner)


@pytest.mark.parametrize("damage", ["values", "swapped", "bytes", "cut"])
def test_a_damaged_cache_changes_no_byte(files, damage):
    expected = epochs(files)
    ((path, status),) = JPEG.files()
    if damage == "bytes":
        content = np.fromfile(path, np.uint8)
        content[2000::301] ^= 1
        content.tofile(path)
    elif damage == "cut":
        path.write_bytes(path.read_bytes()[: status.st_size // 2])
    else:
        others = "(SELECT {} FROM rows WHERE rowid = 1)".format
        change = f"value = {others('value')}, crc = {others('crc')}"
        with sqlite3.connect(path) as database:
            database.execute(
                f"UPDATE rows SET {change if damage == 'swapped' else 'value = zeroblob(length(value))'}"
            )
        database.close()
    assert epochs(files) == expected


def test_a_cache_folder_that_cannot_be_made_changes_no_byte(files, tmp_path, monkeypatch):
    expected = epochs(files)
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert epochs(files) == expected


def smooth(height, width):
    return np.asarray(Pillow.fromarray(scene(24, 32)).resize((width, height), Pillow.Resampling.BICUBIC))


@pytest.mark.parametrize(("subsampling", "reduction"), list(itertools.product([0, 1, 2], [2, 4, 8])))
def test_reducing_gives_the_pixels_of_pillows_draft(subsampling, reduction):
    data, size = encoded(scene(240, 320), subsampling=subsampling), (240 // reduction, 320 // reduction)
    (draft := Pillow.open(io.BytesIO(data))).draft("RGB", size[::-1])
    assert np.array_equal(batch_of([data], Image("data", Resize(size), reduce=True))["image"][0], draft)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_reduced_crop_shows_the_same_view(orientation, progressive):
    exif = Pillow.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encoded(smooth(603, 801), quality=95, subsampling=0, exif=exif, progressive=progressive)
    ops = RandomResizedCrop(40, scale=(0.02, 1)), RandomFlip()
    reduced = batch_of([data] * 12, Image("data", *ops, exif=True, reduce=True))
    upright = np.asarray(ImageOps.exif_transpose(Pillow.open(io.BytesIO(data))))
    exact = batch_of([upright] * 12, Image("data", *ops))
    assert np.array_equal(reduced.crop["image"], exact.crop["image"])
    errors = np.abs(reduced["image"].astype(int) - exact["image"]).mean(axis=(1, 2, 3))
    assert errors.min() > 0 and errors.max() < 0.9


@pytest.mark.parametrize(
    "ops", [(RandomResizedCrop(24),), (Resize(40), RandomResizedCrop(24)), (Resize(500),)]
)
def test_reduced_bytes_depend_on_neither_the_cache_nor_the_neighbours(ops):
    files = [encoded(scene(300, 400)), encoded(scene(30, 40)), encoded(scene(150, 200), "PNG")]
    fields = {"image": Image("data", *ops, reduce=True), "other": Image("data", Resize(9))}
    data = Dataset.from_arrays({"data": files}, fields=fields)
    assert digests(Loader(data, 3, workers=0, cache="32MiB"), 2) == digests(Loader(data, 3, workers=0), 2)
    batch, alone = next(iter(Loader(data, 3, workers=0))), dataset_of(files, fields["image"])
    assert np.array_equal(batch["image"], [alone[row]["image"] for row in range(3)])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (Image("data", reduce=True), "Put Resize or RandomResizedCrop first"),
        (Image("data", CenterCrop(9), Resize(3), reduce=True), "Put Resize or RandomResizedCrop first"),
        (Image("data", Resize(3), mode="P", reduce=True), "would blend a mask"),
    ],
)
def test_reduce_is_refused_where_it_cannot_work(image, message):
    with pytest.raises(ConfigError, match=message):
        dataset_of([b""], image)
