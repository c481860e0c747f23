"""Decoding and ops, against Pillow. Resizing may differ from it by 1 in 255, or 2 if bicubic."""

import functools
import struct
import threading
import warnings
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as Pillow
from PIL import ImageFile

from loader import (
    CenterCrop,
    ConfigError,
    DataError,
    Dataset,
    Field,
    Image,
    Loader,
    Normalize,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
)
from tests.helpers import ROOT, digests, eventually
from tests.images import batch_of, dataset_of, encoded, opened, scene
from tests.writers import datum, example, write_lmdb, write_tfrecord
from workers.codecs.images.forms import _say_how_to_be_faster
from workers.common.threads import start
from workers.native import kernels

PHOTO = scene(75, 100)
JPEG = encoded(PHOTO, quality=95)
PHOTOS = ROOT.parent / "shared" / "photos"

needs_turbo = pytest.mark.skipif(not kernels.has_jpeg_decoder(), reason="built without libjpeg-turbo")


def distance(found, expected):
    assert found.shape == np.shape(expected)
    return np.abs(found.astype(float) - np.asarray(expected)).max()


def cropped(picture, batch, row, name="image"):
    top, left, height, width = batch.crop[name][row].tolist()
    return picture.crop((left, top, left + width, top + height))


KINDS = {
    "jpeg": JPEG,
    "grey": encoded(PHOTO[..., 0]),
    "cmyk": encoded(Pillow.fromarray(PHOTO).convert("CMYK")),
    "progressive": encoded(PHOTO, progressive=True),
    "png": encoded(PHOTO, "PNG"),
    "alpha": encoded(scene(75, 100, channels=4), "PNG"),
    "grey and alpha": encoded(scene(75, 100, channels=2), "PNG"),
    "palette": encoded(Pillow.fromarray(PHOTO).quantize(), "PNG", transparency=3),
    "one bit": encoded(PHOTO[..., 0] > 99, "PNG"),
    **{name: encoded(PHOTO, name) for name in ("WEBP", "GIF", "BMP", "TIFF", "PPM")},
}


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_every_kind_of_image_comes_in_the_mode_asked_for(mode):
    batch = batch_of(list(KINDS.values()), Image("data", mode=mode))
    for found, (kind, data) in zip(batch["image"], KINDS.items(), strict=True):
        assert np.array_equal(found, np.atleast_3d(opened(data, mode))), kind


def test_sixteen_bits_are_scaled_and_not_clipped():
    deep = PHOTO[..., 0].astype(np.uint16) * 257
    assert np.array_equal(batch_of([encoded(deep, "PNG")], Image("data"))["image"][0, ..., 2], PHOTO[..., 0])


@pytest.mark.parametrize(
    "options", [{"subsampling": s, "progressive": p} for s in (0, 1, 2) for p in (False, True)]
)
@pytest.mark.parametrize("size", [(75, 100), (130, 67), (16, 33), (9, 5)])
def test_a_region_has_the_pixels_of_a_full_decode(options, size):
    data = encoded(scene(*size), restart_marker_blocks=3 * options["subsampling"], **options)
    for crop in ((1, 1), (2, 3), (size[0] // 2, size[1] // 2), (size[0] - 1, size[1] - 1)):
        batch = batch_of([data] * 150, Image("data", RandomCrop(crop)))
        for row, found in enumerate(batch["image"]):
            assert np.array_equal(found, cropped(opened(data), batch, row))


@pytest.mark.skipif(not PHOTOS.exists(), reason="the photographs are absent")
def test_real_photographs_are_cropped_and_resized_as_pillow_does():
    files = [path.read_bytes() for path in sorted(PHOTOS.glob("*.JPEG"))]
    batch = batch_of(files, Image("data", RandomResizedCrop(224)))
    for row, data in enumerate(files):
        assert (
            distance(
                batch["image"][row], cropped(opened(data), batch, row).resize((224, 224), Pillow.BILINEAR)
            )
            <= 1
        )


sides = st.integers(1, 90)


@settings(max_examples=150)
@given(sides, sides, sides, sides, st.sampled_from(["bilinear", "bicubic"]), st.sampled_from([1, 3]))
def test_resizing_is_pillows(height, width, to_height, to_width, interpolation, channels):
    pixels = scene(height, width, channels=channels) // 2 + 64  # which bicubic can't overshoot from
    image = Image("data", Resize((to_height, to_width), interpolation), mode="L" if channels == 1 else "RGB")
    expected = Pillow.fromarray(pixels.squeeze(2) if channels == 1 else pixels)
    expected = expected.resize((to_width, to_height), Pillow.Resampling[interpolation.upper()])
    assert distance(batch_of(pixels[None], image)["image"][0], np.atleast_3d(expected)) <= 1 + (
        interpolation == "bicubic"
    )


def test_without_antialiasing_only_the_nearest_pixels_count():
    stripes = np.tile(np.array([0, 200, 200, 0], np.uint8), (1, 4, 5))
    sharp, smooth = (
        batch_of(stripes, Image("data", Resize((4, 5), antialias=a)))["image"] for a in (False, True)
    )
    assert set(sharp.flat) == {200} and smooth.max() < 130


any_op = st.one_of(
    st.builds(Resize, sides | st.tuples(sides, sides), st.sampled_from(["nearest", "bilinear", "bicubic"])),
    st.builds(CenterCrop, st.tuples(sides, sides)),
    st.builds(RandomCrop, sides, st.integers(0, 5), st.just(True), st.integers(0, 255)),
    st.builds(RandomResizedCrop, st.tuples(sides, sides)),
    st.builds(RandomFlip, vertical=st.booleans()),
)


@settings(max_examples=150)
@given(st.lists(any_op, max_size=4), st.sampled_from(["RGB", "L", "RGBA"]))
def test_bytes_depend_on_neither_the_cpu_nor_the_cache_nor_the_neighbours(ops, mode):
    data = dataset_of([JPEG, KINDS["png"], encoded(scene(40, 30))], Image("data", *ops, mode=mode))
    expected = digests(Loader(data, 3, workers=0), 2)
    assert digests(Loader(data, 3, workers=0, cache="8MiB"), 2) == expected
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "render", functools.partial(kernels.render, kernels=kernels.Kernels.PORTABLE))
        assert digests(Loader(data, 3, workers=0), 2) == expected
    batch = next(iter(Loader(data, 3, workers=0)))
    for row in range(3):
        height, width, _ = (alone := data[row]["image"]).shape
        assert np.array_equal(batch["image"][row, :height, :width], alone)


@settings(max_examples=100)
@given(st.lists(any_op.filter(lambda op: not hasattr(op, "interpolation")), max_size=3))
def test_crops_and_flips_move_each_pixel_where_the_geometry_says(ops):
    places = np.stack([*np.mgrid[:50, :60], np.full((50, 60), 255)], 2).astype(np.uint8)
    ops = [RandomCrop(op.size, op.padding, True) if isinstance(op, RandomCrop) else op for op in ops]
    batch = batch_of(np.stack([places] * 4), Image("data", *ops))
    for found, crop, flip in zip(batch["image"], batch.crop["image"], batch.flip["image"], strict=True):
        found = np.flip(found, np.flatnonzero(flip))
        shown = np.argwhere(found[..., 2] == 255)
        assert found.shape[:2] == tuple(crop[2:]) and np.array_equal(
            found[tuple(shown.T)][:, :2], shown + crop[:2]
        )


def test_sizes_and_padding_are_torchvisions():
    assert batch_of([JPEG], Image("data", Resize(50)))["image"].shape == (1, 50, 66, 3)
    assert batch_of([JPEG], Image("data", Resize(50, max_size=60)))["image"].shape == (1, 45, 60, 3)
    assert batch_of([JPEG], Image("data", CenterCrop((70, 103)))).crop["image"].tolist() == [[2, -1, 70, 103]]
    batch = batch_of([JPEG], Image("data", Resize(150), CenterCrop(100)))
    assert (
        distance(batch["image"][0], opened(JPEG).resize((200, 150), Pillow.BILINEAR).crop((50, 25, 150, 125)))
        <= 1
    )
    assert (batch.crop["image"].tolist(), batch.scale["image"].tolist()) == ([[12.5, 25, 50, 50]], [[2, 2]])
    padded = batch_of(
        PHOTO[None], Image("data", RandomCrop((81, 104), padding=(1, 2, 3, 4), fill=(7, 8, 9)))
    )["image"][0]
    expected = np.full((81, 104, 3), (7, 8, 9), np.uint8)
    expected[2:77, 1:101] = PHOTO
    assert np.array_equal(padded, expected)


def test_random_ops_draw_from_the_ranges_asked_for():
    blank = np.zeros((4000, 40, 40), np.uint8)
    batch = batch_of(blank, Image("data", RandomResizedCrop(2, scale=(0.2, 0.6)), RandomFlip(0.25)))
    top, left, height, width = batch.crop["image"].T
    areas, ratios = height * width / 1600, width / height
    assert 0.18 < areas.min() < 0.21 and 0.59 < areas.max() < 0.63 and abs(areas.mean() - 0.4) < 0.01
    assert 0.7 < ratios.min() < 0.77 and 1.3 < ratios.max() < 1.43 and abs(np.log(ratios).mean()) < 0.01
    assert (top.min(), left.min(), (top + height).max(), (left + width).max()) == (0, 0, 40, 40)
    assert np.allclose(batch.flip["image"].mean(axis=0), [0, 0.25], atol=0.025)
    corners = batch_of(blank, Image("data", RandomCrop(40, padding=4))).crop["image"][:, :2]
    assert len(np.unique(corners, axis=0)) == 81 and (corners.min(), corners.max()) == (-4, 4)
    strip = batch_of(np.zeros((1, 6, 600), np.uint8), Image("data", RandomResizedCrop(2)))
    assert strip.crop["image"].tolist() == [[0, 296, 6, 8]]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_floats_are_scaled_and_normalised_in_either_layout(dtype):
    mean, std = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.25, 0.3])
    found = batch_of(PHOTO[None], Image("data", Normalize(mean, std), layout="CHW", dtype=dtype))["image"][0]
    assert found.dtype == dtype and distance(found, ((PHOTO / 255 - mean) / std).transpose(2, 0, 1)) < 2e-3
    assert distance(batch_of(PHOTO[None], Image("data", dtype=dtype))["image"][0], PHOTO / 255) < 1e-3
    assert np.array_equal(
        batch_of(PHOTO[None], Image("data", layout="CHW"))["image"][0], PHOTO.transpose(2, 0, 1)
    )


def test_images_of_different_sizes_are_padded():
    batch = batch_of([JPEG, encoded(scene(90, 20), "PNG")], Image("data", layout="CHW"))
    assert (batch["image"].shape, batch.lengths["image"].tolist()) == ((2, 3, 90, 100), [[75, 100], [90, 20]])
    assert batch["image"][1, :, :, :20].any() and not batch["image"][1, :, :, 20:].any()


def test_raw_pixels_are_taken_as_their_formats_store_them(tmp_path):
    bgr = np.ascontiguousarray(PHOTO[..., ::-1].transpose(2, 0, 1))
    caffe = Dataset(write_lmdb(tmp_path / "db", [(b"0", datum(bgr))]), fields={"image": Image()})
    flat = Image(Field("raw", dtype="uint8", shape=PHOTO.shape))
    records = Dataset(
        write_tfrecord(tmp_path / "t", [example(raw=[PHOTO.tobytes()])]), fields={"image": flat}
    )
    for data in (caffe, records, dataset_of(PHOTO.transpose(2, 0, 1)[None], Image("data"))):
        assert data.schema["image"].shape == PHOTO.shape and np.array_equal(data[0]["image"], PHOTO)


def test_a_mask_follows_its_image_and_keeps_its_numbers():
    regions = (np.mgrid[:80, :120][1] // 40 * 9).astype(np.uint8)
    mask = Pillow.fromarray(regions, "P")
    mask.putpalette(np.random.default_rng(0).bytes(768))
    fields = {
        "image": Image("photo", RandomResizedCrop(48), RandomFlip(), Normalize(0, 1 / 255)),
        "mask": Image(like="image", dtype="int64"),
        "other": Image("photo", RandomResizedCrop(48), RandomFlip()),
    }
    arrays = {"photo": [encoded(regions, "PNG")] * 20, "mask": [encoded(mask, "PNG")] * 20}
    (batch,) = Loader(Dataset.from_arrays(arrays, fields=fields), 20, workers=0)
    assert (batch["mask"].shape, batch["mask"].dtype, set(batch["mask"].flat)) == (
        (20, 48, 48),
        np.int64,
        {0, 9, 18},
    )
    assert (abs(batch["image"][..., 0] - batch["mask"]) < 5).all()
    assert np.array_equal(batch.crop["mask"], batch.crop["image"]) and not np.array_equal(
        batch.crop["other"], batch.crop["image"]
    )


def with_size(png, height, width):
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


FRAME = JPEG.index(b"\xff\xc0")
THUMBNAIL = b"\xff\xe1" + struct.pack(">H", len(KINDS["grey"]) + 2) + KINDS["grey"]


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (JPEG[:-30], "cut off"),
        (JPEG[:2] + THUMBNAIL + JPEG[2:-30], "cut off"),
        pytest.param(JPEG[:-300] + b"\xff\xd9", "premature end", marks=needs_turbo),
        pytest.param(JPEG[:2000] + JPEG[3000:], "Corrupt JPEG", marks=needs_turbo),
        pytest.param(KINDS["cmyk"][:-300] + b"\xff\xd9", "premature end", marks=needs_turbo),
        (KINDS["progressive"][:-100], "cut off"),
        *((KINDS[kind][:-100], "cut off") for kind in ("png", "WEBP", "GIF", "BMP")),
        (KINDS["png"][:500] + b"?" + KINDS["png"][501:], "damaged"),
        (b"", "no image in a known format: it has 0 bytes"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "no image in a known format"),
        (
            JPEG[: FRAME + 5] + b"\xff\x00\xff\x00" + JPEG[FRAME + 9 :],
            "65,280 by 65,280 pixels.*SHARDLOADER_MAX_PIXELS",
        ),
        (with_size(KINDS["png"], 10**6, 10**6), "SHARDLOADER_MAX_PIXELS"),
    ],
    ids=range(15),
)
def test_a_bad_image_is_a_bad_record_whatever_the_crop(bad, problem, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    image = Image("data", RandomCrop(2))
    with pytest.raises(DataError, match=f"record 1, field 'image': .*{problem}"):
        batch_of([JPEG, bad], image)
    for cache in (None, "4MiB"):
        batch = batch_of([JPEG, *[bad] * 20, KINDS["png"]], image, on_error="skip", cache=cache)
        assert batch.mask.tolist() == [True, *[False] * 20, True] and not batch["image"][1:-1].any()


def test_threads_decode_with_pillow_side_by_side_and_leave_the_trainers_settings_and_warnings(monkeypatch):
    inside, checked, convert = threading.Barrier(3), threading.Event(), Pillow.Image.convert

    def waiting(*arguments):
        warnings.warn("from Pillow", stacklevel=1)
        if not checked.is_set():
            inside.wait(60)
            checked.wait(60)
        return convert(*arguments)

    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Pillow.Image, "convert", waiting)
    loader = Loader(dataset_of([KINDS["alpha"]] * 4, Image("data")), 1, executor="threads", workers=2)
    with warnings.catch_warnings(record=True, action="always") as heard, loader:
        batches = start(list, loader)
        inside.wait(60)
        warnings.warn("from the trainer", stacklevel=1)
        checked.set()
        assert len(batches.result(60)) == 4
    assert [str(each.message) for each in heard] == ["from the trainer"]
    eventually(lambda: ImageFile.LOAD_TRUNCATED_IMAGES)


def test_padding_and_a_trailer_are_no_damage():
    untidy = [JPEG + b"trailer\xff\xd8", JPEG[:-2] + b"\0\0\xff\xff\xd9", JPEG[:2] + THUMBNAIL + JPEG[2:]]
    assert all(np.array_equal(each, opened(JPEG)) for each in batch_of(untidy, Image("data"))["image"])


def test_the_pixel_limit_covers_what_ops_make(monkeypatch):
    monkeypatch.setenv("SHARDLOADER_MAX_PIXELS", "10000")
    with pytest.raises(DataError, match="64 by 6,400 pixels, over the limit of 10,000"):
        batch_of([encoded(scene(1, 100))], Image("data", Resize(64)))


@needs_turbo
def test_without_libjpeg_turbo_pillow_gives_the_same_and_that_is_said_once(monkeypatch):
    image = Image("data", RandomResizedCrop(32), RandomFlip())
    expected = batch_of(list(KINDS.values()), image)["image"]
    monkeypatch.setattr(kernels, "has_jpeg_decoder", lambda: False)
    _say_how_to_be_faster.cache_clear()
    with pytest.warns(UserWarning, match="libjpeg-dev") as said:
        for _ in range(2):
            assert np.array_equal(batch_of(list(KINDS.values()), image)["image"], expected)
    assert len(said) == 1


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: Resize(0), "Resize's size is 0"),
        (lambda: Resize(9, "linear"), "Did you mean 'bilinear'"),
        (lambda: RandomCrop(9, padding=(1, 2, 3)), "1 or 2 or 4 whole"),
        (lambda: Normalize(0, 0), "Normalize's std"),
        (lambda: Image("a", RandomFlip), "each called"),
        (lambda: Image(Resize(9)), "its name in the records, then the ops"),
        (lambda: Image("a", mode="rgb"), "Did you mean 'RGB'"),
        (lambda: Image("a", Normalize(0, 1), RandomFlip()), "Put it last"),
        (lambda: Image("a", Normalize(0, 1), dtype="uint8"), "with Normalize"),
        (lambda: Image("a", Normalize([0] * 3, 1), mode="L"), "doesn't fit mode 'L'"),
        (lambda: dataset_of([JPEG], Image("data", like="photo")), "is like 'photo'"),
        (lambda: dataset_of([1.5], Image("data"))[0], "uint8 of shape"),
    ],
)
def test_mistakes_are_explained(make, problem):
    with pytest.raises(ConfigError, match=problem):
        make()


def test_an_image_smaller_than_its_crop_is_named():
    with pytest.raises(DataError, match=r"is \(75, 100\), too small for RandomCrop.*pad_if_needed"):
        batch_of([JPEG], Image("data", RandomCrop(80)))
