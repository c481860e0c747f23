"""The ops that edit pixels, against what tests/fixtures/record_torchvision.py recorded."""

import functools
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loader import (
    Boxes,
    CenterCrop,
    ColorJitter,
    ConfigError,
    DataError,
    Dataset,
    GaussianBlur,
    Image,
    Loader,
    Normalize,
    RandAugment,
    RandomCrop,
    RandomErasing,
    RandomFlip,
    RandomGrayscale,
    RandomResizedCrop,
    RandomSolarize,
    Resize,
    TrivialAugmentWide,
)
from tests.helpers import ROOT, digests
from tests.images import batch_of, dataset_of, encoded, scene
from workers.native import kernels

RECORDED = dict(np.load(ROOT / "tests" / "fixtures" / "torchvision.npz"))
PHOTO = RECORDED["image"]


def drawn(*ops, count=1, pixels=PHOTO, **options):
    mode = {1: "L", 3: "RGB", 4: "RGBA"}[pixels.shape[2]]
    return batch_of([pixels] * count, Image("data", *ops, mode=mode, **options))["image"]


def gap(found, expected):
    return np.abs(found.astype(int) - expected)


def recorded(kind):
    return pytest.mark.parametrize("key", [key for key in RECORDED if key.startswith(f'["{kind}"')])


def drawn_as_recorded(key, count=1):
    _, name, arguments, channels = json.loads(key)
    return drawn(globals()[name](**arguments), count=count, pixels=PHOTO[..., :channels].copy())


@recorded("fixed")
def test_an_op_with_fixed_parameters_is_within_one_of_torchvisions(key):
    gaps = gap(drawn_as_recorded(key)[0], RECORDED[key])
    assert gaps.max() <= 1 and gaps.mean() < 0.05


@recorded("automatic")
def test_automatic_augmentation_has_torchvisions_outcomes_and_no_others(key):
    found, counts = np.unique(drawn_as_recorded(key, 1400), axis=0, return_counts=True)
    # A point half way between two pixels may round either way.
    is_close = np.array([(gap(each, RECORDED[key]) > 1).mean(axis=(1, 2, 3)) < 0.003 for each in found])
    assert is_close.any(axis=0).all() and is_close.any(axis=1).all()
    assert 70 < counts[is_close[:, -1]].sum() < 130


def test_rand_augment_applies_its_number_of_ops():
    counts = [len(np.unique(drawn(RandAugment(n), count=300), axis=0)) for n in range(3)]
    assert counts[0] == 1 and counts[1] <= 23 and counts[2] > 150


def test_colour_jitter_draws_from_its_ranges_in_any_order():
    flat = np.full((2, 2, 3), 100, np.uint8)
    values = drawn(ColorJitter(0.4), count=500, pixels=flat)[:, 0, 0, 0]
    assert 60 <= values.min() < 63 and 137 < values.max() <= 140 and 97 < values.mean() < 102
    dark, grey = ColorJitter(brightness=(3, 3)), ColorJitter(saturation=(0, 0))
    both = np.unique(drawn(ColorJitter(brightness=(3, 3), saturation=(0, 0)), count=20), axis=0)
    assert np.array_equal(both, np.unique([drawn(dark, grey)[0], drawn(grey, dark)[0]], axis=0))
    assert len(both) == 2


@pytest.mark.parametrize(
    "op",
    [
        ColorJitter(hue=(0.2, 0.3), p=0.3),
        GaussianBlur(5, 1, p=0.3),
        RandomGrayscale(0.3),
        RandomSolarize(9, 0.3),
        RandomErasing(0.3),
    ],
)
def test_an_op_is_applied_with_its_probability(op):
    assert 0.25 < (drawn(op, count=1000) != PHOTO).any(axis=(1, 2, 3)).mean() < 0.35


def boxes_of(erased):
    rows, columns = erased.any(axis=2), erased.any(axis=1)
    assert np.array_equal(erased, rows[:, :, None] & columns[:, None])
    return np.stack([rows.argmax(1), columns.argmax(1), rows.sum(1), columns.sum(1)], axis=1)


def test_erased_boxes_are_distributed_as_torchvisions():
    white, expected = np.full((40, 64, 3), 255, np.uint8), RECORDED["erased"]
    found = boxes_of(drawn(RandomErasing(1, ratio=(0.2, 2)), count=2000, pixels=white)[..., 0] == 0)
    assert np.allclose(*(np.quantile(each, [0.1, 0.5, 0.9], axis=0) for each in (found, expected)), atol=2)


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_erasing_after_normalize_is_in_the_outputs_units(layout, dtype):
    def erased(*ops):
        images = drawn(Normalize(0.5, 0.25), *ops, count=40, layout=layout, dtype=dtype)
        return images if layout == "HWC" else images.transpose(0, 2, 3, 1)

    plain, filled, noisy = (
        erased(),
        erased(RandomErasing(1, value=(7, 8, -9.5))),
        erased(RandomErasing(1, value="random")),
    )
    inside = (filled != plain).all(axis=3)
    assert boxes_of(inside)[:, 2:].all() and (filled[inside] == (7, 8, -9.5)).all()
    assert np.array_equal(noisy[~inside], plain[~inside]) and np.array_equal(filled[~inside], plain[~inside])
    noise = noisy[inside].astype(float)
    assert abs(noise.mean()) < 0.02 and math.isclose(noise.std(), 1, abs_tol=0.02) and noise.max() > 3
    assert abs(np.corrcoef(noise.T)[0, 1]) < 0.03


def test_erasing_before_normalize_is_in_bytes():
    found = drawn(RandomErasing(1, value=255), Normalize(0.5, 0.25))
    assert np.isclose(found, 2).all(axis=3).any()
    assert len(np.unique(drawn(RandomErasing(1, (0.3, 0.3), value="random"), pixels=PHOTO * 0))) > 250


def test_alpha_is_no_colour():
    pixels = scene(20, 30, channels=4)
    ops = ColorJitter(0.5, 0.5, 0.5, 0.2), RandomSolarize(99), RandomGrayscale(0.5)
    found = drawn(*ops, count=9, pixels=pixels)
    assert (found[..., 3] == pixels[..., 3]).all()
    assert np.array_equal(found[..., :3], drawn(*ops, count=9, pixels=pixels[..., :3].copy()))


EDITS = [
    ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8),
    RandomGrayscale(0.5),
    GaussianBlur(99, (0.1, 9)),
    RandomSolarize(128),
    RandomErasing(value="random"),
    RandAugment(3),
    TrivialAugmentWide(interpolation="bilinear", fill=9),
]
MOVES = [
    RandomFlip(),
    RandomFlip(vertical=True),
    RandomResizedCrop(17),
    RandomCrop(21, pad_if_needed=True),
    Resize((1, 2)),
    CenterCrop(30),
]


@settings(max_examples=120)
@given(
    st.lists(st.sampled_from(EDITS + MOVES), max_size=5),
    st.sampled_from(["RGB", "L", "RGBA"]),
    st.sampled_from(["HWC", "CHW"]),
)
def test_bytes_depend_on_neither_the_cpu_nor_the_cache_nor_the_neighbours(ops, mode, layout):
    files = [encoded(scene(40, 70)), encoded(scene(25, 19), "PNG"), encoded(scene(64, 33), subsampling=0)]
    data = dataset_of(files, Image("data", *ops, mode=mode, layout=layout))
    expected = digests(Loader(data, 3, workers=0), 2)
    assert digests(Loader(data, 3, workers=0, cache="8MiB"), 2) == expected
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "render", functools.partial(kernels.render, kernels=kernels.Kernels.PORTABLE))
        assert digests(Loader(data, 3, workers=0), 2) == expected
    for row, image in enumerate(next(iter(Loader(data, 3, workers=0)))["image"]):
        alone = data[row]["image"]
        assert np.array_equal(image[tuple(map(slice, alone.shape))], alone)


def test_ops_are_done_in_their_order():
    flip, erase = RandomFlip(1), RandomErasing(1)
    assert np.array_equal(drawn(erase, flip)[0], drawn(erase)[0, :, ::-1])
    assert np.array_equal(drawn(flip, erase), drawn(erase, pixels=PHOTO[:, ::-1].copy()))
    assert np.array_equal(
        drawn(flip, erase, flip, CenterCrop((9, 11)))[0], drawn(flip, erase)[0, 13:22, ::-1][:, 18:29]
    )


def test_a_mask_and_boxes_follow_only_the_crops_and_flips():
    def batch(*edits):
        fields = {
            "image": Image(
                "data", *edits, RandomFlip(), *edits, RandomResizedCrop(16), *edits, RandomFlip(vertical=True)
            ),
            "mask": Image("mask", like="image"),
            "boxes": Boxes(like="image"),
        }
        arrays = {
            "data": [PHOTO] * 8,
            "mask": [PHOTO[..., 0]] * 8,
            "boxes": np.tile([[[5.0, 9, 40, 30]]], (8, 1, 1)),
        }
        return next(iter(Loader(Dataset.from_arrays(arrays, fields=fields), 8, workers=0)))

    plain, edited = batch(), batch(RandomSolarize(0, p=1))
    assert all(np.array_equal(plain[name], edited[name]) for name in ("mask", "boxes"))
    assert np.array_equal(plain.crop["image"], edited.crop["image"])
    assert gap(255 - edited["image"], plain["image"]).max() <= 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ColorJitter(-1), "brightness is -1"),
        (lambda: ColorJitter(hue=0.6), "hue is 0.6.*from 0 to 0.5"),
        (lambda: ColorJitter(contrast=(2, 1)), "smaller number first"),
        (lambda: ColorJitter(p=2), "probability"),
        (lambda: GaussianBlur(4), "odd"),
        (lambda: GaussianBlur(3, 0), "sigma is 0"),
        (lambda: RandomSolarize(0.5), "Give 127.5"),
        (lambda: RandomErasing(value="noise"), "'random'"),
        (lambda: RandAugment(magnitude=31), "from 0 to 30"),
        (lambda: RandAugment(interpolation="bicubic"), "'nearest', 'bilinear'"),
        (lambda: TrivialAugmentWide(fill=256), "fill is 256"),
        (lambda: Image("a", RandomErasing(value=0.5)), "put it after Normalize"),
        (lambda: Image("a", RandomErasing(value=(1, 2, 3)), mode="L"), "doesn't fit mode"),
        (lambda: Image("a", Normalize(0, 1), ColorJitter()), "Put it last"),
        (lambda: Image("a", ColorJitter(), mode="P"), "those of mode 'P' are classes"),
        (
            lambda: Dataset("a", fields={"a": Image("a", RandAugment()), "b": Image(like="a")}),
            "can't follow RandAugment",
        ),
        (
            lambda: Dataset("a", fields={"a": Image("a", RandAugment()), "b": Boxes(like="a")}),
            "can't follow RandAugment",
        ),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_torchvisions_own_transform_is_refused_since_it_would_do_nothing():
    transform = type("ColorJitter", (), {"__module__": "torchvision.transforms.v2._color", "__call__": print})
    with pytest.raises(ConfigError, match="from loader"):
        Image("a", transform())


def test_sixteen_bits_are_not_lost_without_a_word():
    deep = encoded(np.full((4, 4), 30_000, np.uint16), "PNG")
    with pytest.raises(DataError, match=r"more than 8 bits.*dtype='uint8'"):
        batch_of([deep], Image("data", GaussianBlur(3), mode="L", dtype="float32"))
    assert (batch_of([deep], Image("data", GaussianBlur(3), mode="L", dtype="uint8"))["image"] == 117).all()
