"""Masks and depth maps keep their numbers, and have a fill of their own."""

import pickle
import re
import struct
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as Pillow

from loader import (
    CenterCrop,
    ConfigError,
    DataError,
    Dataset,
    Image,
    Loader,
    Normalize,
    RandomCrop,
    RandomFlip,
    Resize,
)
from tests.fixtures.record_images import ARCHIVE, numbers
from tests.helpers import digests
from tests.images import batch_of, dataset_of, encoded, scene
from tests.workers.test_images import any_op, distance, sides
from tests.writers import example, write_tfrecord

DEPTHS = np.array([[26001, 26002], [0, 65535]], np.uint16)
PNG = encoded(DEPTHS, "PNG")
CLASSES = scene(40, 50)[..., 0] % 20 + 1
FILES = zipfile.ZipFile(ARCHIVE)


def read(data, *ops, **options):
    return dataset_of([data], Image("data", *ops, **options))[0]["image"]


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM", "JPEG2000"])
@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64", "float32", "float64"])
def test_sixteen_bits_are_kept_by_any_dtype_that_holds_them(format, dtype):
    data = encoded(DEPTHS, format)
    mask, grey = (read(data, mode=mode, dtype=dtype) for mode in "PL")
    assert mask.dtype == grey.dtype == dtype and np.array_equal(mask, DEPTHS)
    assert np.array_equal(grey[..., 0], (DEPTHS / 65535).astype(dtype) if "float" in dtype else DEPTHS)


@pytest.mark.parametrize("name", [name for name in FILES.namelist() if name.startswith("numbers/")])
def test_other_writers_numbers_are_kept_whatever_their_sign_bits_and_byte_order(name):
    dtype, bits = re.match(r"numbers/(\w+)-(\d+)", name).groups()
    assert np.array_equal(read(FILES.read(name), mode="P", dtype="float64"), numbers(dtype, int(bits)))


@pytest.mark.parametrize("most", [20, 255, 1000, 4095, 65534])
def test_a_pgm_is_not_stretched_to_its_largest_value(most):
    values = np.arange(0, most + 1, 1 + most // 500)
    header = b" %d 1 %d\n" % (len(values), most)
    binary = b"P5" + header + values.astype(">u2" if most > 255 else "u1").tobytes()
    for data in (binary, b"P2" + header + " ".join(map(str, values)).encode()):
        assert np.array_equal(read(data, mode="P", dtype="int32")[0], values)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (DEPTHS, {"mode": "P"}),
        (DEPTHS, {"mode": "P", "dtype": "float16"}),
        (DEPTHS, {"mode": "P", "dtype": "bfloat16"}),
        (DEPTHS, {"mode": "L", "dtype": "int16"}),
        (np.array([[-1, 2**31 - 1]], np.int32), {"mode": "P", "dtype": "float32"}),
        (np.array([[-1, 7]], np.int32), {"mode": "P", "dtype": "uint16"}),
        (np.array([[-1, 2**20]], np.int32), {"mode": "L", "dtype": "float32"}),
        (np.array([[0.25, np.nan, np.inf]], np.float32), {"mode": "P", "dtype": "int64"}),
        (np.array([[0.25, 7]], np.float32), {}),
    ],
)
def test_numbers_that_would_change_are_refused_with_advice_that_keeps_them(values, options):
    data = encoded(values, "TIFF")
    with pytest.raises(DataError, match="record 0, field 'image'") as refused:
        read(data, **options)
    advice = dict(re.findall(r"(mode|dtype)='(\w+)'", str(refused.value)))
    assert np.array_equal(read(data, **options | advice).reshape(values.shape), values, equal_nan=True)


def test_a_mask_in_colour_is_refused_with_a_mode_that_keeps_its_colours():
    colours = scene(4, 5)
    with pytest.raises(DataError, match="mode='RGB'"):
        read(encoded(colours, "PNG"), mode="P")
    assert np.array_equal(read(encoded(colours, "PNG"), mode="RGB"), colours)


@settings(max_examples=100)
@given(st.lists(any_op, max_size=4))
def test_a_deep_mask_is_cropped_resized_and_flipped_as_a_mask_of_bytes_is(ops):
    ops = [RandomCrop(op.size, op.padding, True) if isinstance(op, RandomCrop) else op for op in ops]
    image, deep = Image("data", *ops, mode="P", dtype="int32"), CLASSES.astype(np.uint16) * 1001
    expected = batch_of([encoded(CLASSES, "PNG")] * 3, image)["image"] * 1001
    assert np.array_equal(batch_of([encoded(deep, "PNG")] * 3, image)["image"], expected)
    assert np.array_equal(batch_of(np.stack([deep] * 3), image)["image"], expected)


@settings(max_examples=60)
@given(sides, sides, sides, sides, st.sampled_from(["bilinear", "bicubic"]))
def test_a_grey_depth_map_is_blended_as_pillow_blends_floats(height, width, to_height, to_width, method):
    depths = np.random.default_rng(0).integers(0, 2**16, (height, width)).astype(np.uint16)
    floats, resize = depths.astype(np.float32), Resize((to_height, to_width), method)
    expected = Pillow.fromarray(floats).resize((to_width, to_height), Pillow.Resampling[method.upper()])
    found = read(encoded(floats, "TIFF"), resize, mode="L", dtype="float32")
    assert distance(found[..., 0], expected) < 0.05
    found = read(encoded(depths, "PNG"), resize, mode="L", dtype="uint16", layout="CHW")
    assert distance(found[0], np.clip(expected, 0, 65535)) < 0.55
    found = read(encoded(depths, "PNG"), resize, mode="L", dtype="float32")
    assert distance(found[..., 0] * 65535, np.clip(expected, 0, 65535)) < 0.05


def test_deep_numbers_are_normalised_as_bytes_are():
    assert np.array_equal(read(PNG, Normalize(1, 2), mode="P"), (DEPTHS - 1.0) / 2)
    assert distance(read(PNG, Normalize(0.5, 0.25), mode="L")[..., 0], (DEPTHS / 65535 - 0.5) * 4) < 1e-6


def test_masks_of_both_depths_share_a_batch_and_the_cache():
    masks = [encoded(CLASSES, "PNG"), encoded(CLASSES.astype(np.uint16) + 26000, "PNG")] * 3
    data = dataset_of(masks, Image("data", RandomCrop(9), RandomFlip(), mode="P", dtype="int32"))
    with Loader(data, 6, workers=0, cache="1MiB") as cached:
        assert digests(cached, 3) == digests(Loader(data, 6, workers=0), 3)
    assert [data[i]["image"].min() > 26000 for i in range(6)] == [False, True] * 3


def padded(stored, *ops, cache=None, **options):
    """A picture and what is like it, from the second epoch."""
    fields = {"image": Image("photo", *ops), "mask": Image(like="image", **options)}
    arrays = {"photo": [encoded(np.full((40, 50), 200, np.uint8), "PNG")] * 8, "mask": [stored] * 8}
    with Loader(Dataset.from_arrays(arrays, fields=fields), 8, workers=0, cache=cache) as loader:
        _, (batch,) = list(loader), loader
        return batch["image"][..., 0].copy(), batch["mask"].reshape(8, *batch["image"].shape[1:3]).copy()


@pytest.mark.parametrize("cache", [None, "1MiB"])
@pytest.mark.parametrize("stored", ["uint8", "uint16"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0),
        ({"fill": 255}, 255),
        ({"fill": -100, "dtype": "int64"}, -100),
        ({"fill": np.nan, "dtype": "float32"}, np.nan),
        ({"mode": "L", "dtype": "int32"}, 0),
        ({"mode": "L", "fill": 99}, 99),
    ],
)
def test_a_mask_has_its_own_fill_where_its_picture_is_padded(stored, options, expected, cache):
    crop = RandomCrop(48, padding=9, fill=(124, 116, 104))
    picture, mask = padded(encoded(CLASSES.astype(stored), "PNG"), crop, RandomFlip(), cache=cache, **options)
    assert np.array_equal(np.unique(mask[picture == 124]), [expected], equal_nan=True)
    assert set(mask[picture != 124]) <= set(range(21))


def test_a_second_picture_takes_the_fill_but_a_depth_map_does_not():
    crop = RandomCrop(48, padding=9, fill=124)
    picture, second = padded(encoded(CLASSES, "PNG"), crop, mode="L")
    assert set(second[picture == 124]) == {124}
    picture, depth = padded(encoded(CLASSES.astype(np.float32), "TIFF"), crop, mode="L", dtype="float32")
    assert set(depth[picture == 124]) == {0}


def test_a_masks_fill_also_pads_a_centre_crop_and_the_batch():
    picture, mask = padded(encoded(CLASSES, "PNG"), CenterCrop(60), fill=255)
    assert np.array_equal(mask == 255, picture == 0) and (mask == 255).any()
    masks = [encoded(np.ones(shape, np.uint8), "PNG") for shape in ((1, 2), (2, 1))]
    batch = batch_of(masks, Image("data", mode="P", dtype="int64", fill=-1))
    assert batch["image"].tolist() == [[[1, 1], [-1, -1]], [[1, -1], [1, -1]]]


def test_a_config_gives_a_fill(tmp_path):
    write_tfrecord(tmp_path / "data", [example(mask=[PNG])])
    field = "{mode: P, dtype: int32, fill: -1, ops: [{CenterCrop: [2, 3]}]}"
    (tmp_path / "c.yaml").write_text(f"dataset: {{files: data, fields: {{mask: {field}}}}}")
    (batch,) = Loader.from_config(tmp_path / "c.yaml", batch_size=1, workers=0)
    assert batch["mask"].tolist() == [[[26001, 26002, -1], [0, 65535, -1]]]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: Image(like="a", fill=-1), "fill is -1. Give one number that uint8 holds, or a wider dtype"),
        (lambda: Image(like="a", fill=0.5, dtype="int64"), "that int64 holds"),
        (lambda: Image(like="a", fill="255"), "Give one number"),
        (lambda: Image(like="a", fill=(1, 2, 3)), "Give one number"),
        (lambda: Image(fill=256), "from 0 to 255"),
        (lambda: Image("a", RandomCrop(9, fill=1), fill=2), "Keep one"),
    ],
)
def test_a_wrong_fill_is_explained(make, problem):
    with pytest.raises(ConfigError, match=problem):
        make()


def test_an_image_from_before_fills_is_unchanged():
    image = Image("jpg")
    del vars(image)["fill"]
    assert pickle.loads(pickle.dumps(image)) == Image("jpg") != Image("jpg", fill=1)
    assert (
        repr(image)
        == "Image(source='jpg', ops=(), mode='RGB', layout='HWC', dtype=dtype('uint8'), like=None)"
    )
    assert repr(Image("jpg", fill=1)).endswith("like=None, fill=(1,))")


@pytest.mark.parametrize(("bits", "row", "stored"), [(2, b"\x60", [1, 2]), (4, b"\x37", [3, 7])])
def test_a_grey_png_of_under_8_bits_keeps_its_numbers(bits, row, stored):
    def chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 1, bits, 0, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"\0" + row)) + chunk(b"IEND", b"")
    assert batch_of([png], Image("data", mode="P"))["image"].ravel().tolist() == stored
    brightness = [255 * number // (2**bits - 1) for number in stored]
    assert batch_of([png], Image("data", mode="L"))["image"].ravel().tolist() == brightness
