import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as Pillow
from PIL import ImageOps

from loader import (
    Boxes,
    CenterCrop,
    ConfigError,
    DataError,
    Dataset,
    Field,
    Image,
    Loader,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
)
from tests.images import dataset_of, encoded, scene

OPS = st.sampled_from(
    [
        Resize(50, "nearest"),
        Resize((70, 45), "nearest"),
        CenterCrop(30),
        RandomCrop(40, 12, True),
        RandomResizedCrop(60, interpolation="nearest"),
        RandomFlip(),
        RandomFlip(vertical=True),
    ]
)


def whole(data, **options):
    return next(iter(Loader(data, len(data), workers=0, **options)))


def with_boxes(boxes, *ops, images=None, **options):
    data = Dataset.from_arrays(
        {"image": images or [encoded(scene(40, 80), "PNG")] * len(boxes), "boxes": boxes}
    )
    return data.decode(image=Image(None, *ops), boxes=Boxes(like="image", **options))


@settings(max_examples=60)
@given(st.lists(OPS, max_size=3), st.integers(0, 99))
def test_a_box_bounds_its_pixels_after_any_ops(ops, seed):
    corners = np.sort(np.random.default_rng(seed).integers(0, 55, (6, 3, 2, 2)), axis=2) + np.array(
        [[0], [5]]
    )
    pixels = np.zeros((6, 60, 64, 3), np.uint8)
    for row, channel in np.ndindex(6, 3):
        (left, top), (right, bottom) = corners[row, channel]
        pixels[row, top:bottom, left:right, channel] = 255
    batch = whole(with_boxes(corners.reshape(6, 3, 4), *ops, images=list(pixels)), seed=seed)
    for row, channel in np.ndindex(6, 3):
        y, x = np.nonzero(batch["image"][row, ..., channel])
        slack, box = 1.5 * max(batch.scale["image"][row].max(), 1), batch["boxes"][row, channel]
        if not batch.extras["keep"]["boxes"][row, channel]:
            assert not box.any() and (not len(x) or min(np.ptp(x), np.ptp(y)) <= slack)
        elif len(x):
            assert np.abs(box - [x.min(), y.min(), x.max() + 1, y.max() + 1]).max() <= slack
        else:
            assert (box[2:] - box[:2]).min() <= slack


def test_boxes_keep_their_places_and_the_padding_does_not_survive():
    rows = [
        np.array([[0, 0, 10, 10], [10, 10, 50, 90], [59.5, 0, 70, 9]]),
        np.zeros((0, 4)),
        np.array([[30, 5, 31, 6]]),
    ]
    batch = whole(with_boxes(rows, CenterCrop(40)))
    assert batch["boxes"][0].tolist() == [[0, 0, 0, 0], [0, 10, 30, 40], [0, 0, 0, 0]]
    assert batch.extras["keep"]["boxes"].tolist() == [[False, True, False], [False] * 3, [True, False, False]]
    assert (batch.lengths["boxes"].tolist(), batch["boxes"].dtype) == ([3, 0, 1], np.float32)
    assert whole(with_boxes(rows, CenterCrop(40), min_size=0)).extras["keep"]["boxes"][0].tolist() == [
        False,
        True,
        True,
    ]


FORMS = {
    "xyxy": [8, 4, 48, 24],
    "xywh": [8, 4, 40, 20],
    "cxcywh": [28, 14, 40, 20],
    "relative_xyxy": [0.1, 0.1, 0.6, 0.6],
    "relative_xywh": [0.1, 0.1, 0.5, 0.5],
    "relative_cxcywh": [0.35, 0.35, 0.5, 0.5],
}


@pytest.mark.parametrize("format", FORMS)
def test_each_format_converts_to_each(format):
    for to, expected in FORMS.items():
        assert np.allclose(with_boxes([FORMS[format]], format=format, to=to)[0]["boxes"], [expected])


def test_survivors_are_known_after_a_map_and_past_a_bad_record():
    data = with_boxes([[[1, 1, 9, 9]], [[9, 9, 1, 1]]]).map(dict)
    with pytest.raises(DataError, match=r"record 1, field 'boxes': has \[9, 9, 1, 1\].* such as 'xywh'"):
        data[1]
    assert whole(data, on_error="skip").extras["keep"]["boxes"].tolist() == [[True], [False]]


def test_a_mistake_is_explained():
    with pytest.raises(ConfigError, match="like 'img', which is no Image"):
        with_boxes([[1, 2, 3, 4]]).decode(boxes=Boxes(like="img"))
    with pytest.raises(ConfigError, match="four numbers for each box"):
        with_boxes([[[1, 2, 3]]]).schema  # noqa: B018


def with_orientation(picture, orientation, format):
    (exif := Pillow.Exif())[0x0112] = orientation
    return encoded(picture, format, exif=exif)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("cache", [None, "4MiB"])
def test_exif_turns_an_image_as_pillow_does_before_its_ops(format, cache):
    files = [with_orientation(scene(40, 56), orientation, format) for orientation in range(10)]
    upright = [encoded(ImageOps.exif_transpose(Pillow.open(io.BytesIO(file))), "PNG") for file in files]
    ops = Resize(30), RandomCrop(24), RandomFlip()
    ours = Loader(dataset_of(files, Image("data", *ops, exif=True)), 10, workers=0, cache=cache)
    theirs = Loader(dataset_of(upright, Image("data", *ops)), 10, workers=0)
    for one, other in zip([*ours, *ours], [*theirs, *theirs], strict=True):
        assert all(np.array_equal(one[name], other[name]) for name in one)


def test_without_exif_it_is_as_stored_and_with_it_boxes_and_depth_maps_are_upright():
    depth = np.arange(12, dtype=np.uint16).reshape(3, 4) * 5000
    files = {
        "image": [with_orientation(scene(40, 56), 6, "JPEG")],
        "depth": [with_orientation(Pillow.fromarray(depth), 6, "PNG")],
    }
    data = Dataset.from_arrays(
        files | {"boxes": [[0, 0, 99, 99]]}, fields={"image": "image", "depth": "depth", "boxes": Field()}
    )
    assert data.decode(image=Image())[0]["image"].shape == (40, 56, 3)
    record = data.decode(
        image=Image(exif=True), depth=Image(mode="P", dtype="uint16", exif=True), boxes=Boxes(like="image")
    )[0]
    assert (record["image"].shape, record["boxes"].tolist()) == ((56, 40, 3), [[0, 0, 40, 56]])
    assert np.array_equal(record["depth"], np.rot90(depth, -1))
