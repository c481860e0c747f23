"""`Dataset.decode`, after any op."""

import pickle
import random

import numpy as np
import pytest

from loader import ConfigError, Dataset, Field, File, Image, Loader, RandomCrop, RandomFlip, Resize
from tests.helpers import digests
from tests.images import encoded, scene
from tests.writers import datum, write_tfrecord

PIXELS = [scene(12, 16, seed) for seed in range(20)]
PNGS = [encoded(each, "PNG") for each in PIXELS]
OPS = (RandomCrop(8), RandomFlip())


def stored():
    return Dataset.from_arrays({"image": PNGS, "id": np.arange(20)})


def only_batch(data, **options):
    (batch,) = Loader(data, len(data), workers=0, **options)
    return batch


def test_it_gives_the_bytes_that_fields_gives():
    declared = Dataset.from_arrays(
        {"image": PNGS, "id": np.arange(20)}, fields={"image": Image(None, *OPS), "id": "id"}
    )
    loaders = [
        Loader(d, 8, shuffle=True, workers=0) for d in (stored().decode(image=Image(None, *OPS)), declared)
    ]
    assert digests(loaders[0], 2) == digests(loaders[1], 2)


def test_a_new_name_keeps_the_source_and_the_other_fields():
    record = stored().decode(small=Image("image", Resize((3, 4))), whole=Image("image"))[5]
    assert list(record) == ["image", "id", "small", "whole"]
    assert (record["image"], record["id"], record["small"].shape) == (PNGS[5], 5, (3, 4, 3))
    assert np.array_equal(record["whole"], PIXELS[5])


AFTER = {
    "split": lambda: stored().split([0.5, None])[1],
    "filter": lambda: stored().filter(lambda record: record["id"] % 3),
    "map": lambda: stored().map(lambda record: record),
    "concat": lambda: Dataset.concat(stored(), stored().select([3, 1])),
    "mix": lambda: Dataset.mix([stored(), stored().select([3, 1])], [5, 1]),
    "sample": lambda: stored().sample(np.arange(20), 30),
    "indexable": lambda: Dataset.from_indexable([{"image": png, "id": n} for n, png in enumerate(PNGS)]),
}


@pytest.mark.parametrize("op", AFTER)
def test_it_follows_any_op_and_keeps_its_order(op):
    data = pickle.loads(pickle.dumps(AFTER[op]().decode(pixels=Image("image"))))
    plain, decoded = (list(Loader(each, 7, shuffle=True, workers=0)) for each in (AFTER[op](), data))
    assert [batch["id"].tolist() for batch in decoded] == [batch["id"].tolist() for batch in plain]
    for batch in decoded:
        assert np.array_equal(batch["pixels"], [PIXELS[n] for n in batch["id"]])


def test_a_mask_from_another_dataset_follows_its_image():
    masks = Dataset.from_arrays([encoded(each[..., 0], "PNG") for each in PIXELS])
    data = Dataset.zip(stored(), mask=masks).decode(image=Image(None, *OPS), mask=Image(like="image"))
    batch = only_batch(data)
    assert np.array_equal(batch["mask"], batch["image"][..., 0])
    assert 0 < batch.flip["mask"][:, 1].sum() < 20


def test_a_second_decode_keeps_the_extras_of_the_first_and_draws_afresh():
    first = stored().decode(a=Image("image", *OPS), image=Image(None, RandomFlip()))
    once, twice = only_batch(first), only_batch(first.decode(image=Image(None, RandomFlip())))
    assert np.array_equal(twice.crop["a"], once.crop["a"])
    assert not np.array_equal(twice.flip["image"], once.flip["image"])


def test_caffes_pixels_keep_their_colours_through_other_ops(tmp_path):
    write_tfrecord(tmp_path / "a", [datum(PIXELS[0].transpose(2, 0, 1)[::-1].copy())])
    caffe = Dataset(tmp_path / "a", format="tfrecord/datum", fields=["image"])
    for data in (caffe, Dataset.zip(a=Dataset.concat(caffe, caffe))):
        assert np.array_equal(data.decode(rgb=Image(next(iter(data.schema))))[0]["rgb"], PIXELS[0])
    others = Dataset.from_arrays({"image": PIXELS[0].transpose(2, 0, 1)[None]})
    with pytest.raises(ConfigError, match="Decode each dataset before you join them"):
        Dataset.concat(caffe, others).decode(image=Image())[0]
    joined = Dataset.concat(*(each.decode(image=Image()) for each in (caffe, others)))
    assert np.array_equal(joined.column("image"), [PIXELS[0]] * 2)


def hits_of(loader):
    return sum(usage["cache_hits"] for usage in loader.stats()["by_worker"].values())


def test_loaders_of_the_same_subset_share_a_cache():
    def make(**options):
        data = stored().split([0.5, None])[0].decode(pixels=Image("image", *OPS))
        return Loader(data, 5, shuffle=True, workers=0, **options)

    with make(cache="1MiB") as first, make(cache="1MiB") as second:
        assert digests(first, 2) == digests(second, 2) == digests(make(), 2)
        assert (hits_of(first), hits_of(second)) == (10, 20)


def test_the_cache_never_stands_in_for_bytes_that_a_map_has_changed():
    data = stored().map(lambda record: {"image": random.choice(PNGS[:3])}).decode(image=Image(None, *OPS))
    with Loader(data, 5, workers=0, cache="1MiB") as cached:
        assert digests(cached, 4) == digests(Loader(data, 5, workers=0), 4)
        assert 0 < hits_of(cached) < 60


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "decode has no fields"),
        ({"a": "image"}, "Give a File, or a codec"),
        ({"a": Image("imag")}, "no field 'imag'. Did you mean 'image'"),
        ({"imag": Image()}, "no field 'imag'. Did you mean 'image'"),
        ({"a": Image("id")}, "It takes one image file's bytes"),
        ({"a": Image(Field("image", dtype="uint8"))}, "Give that in fields="),
        ({"a": Image("image", like="b")}, "is like 'b'"),
        ({"a": File("id", offset="image")}, "Name a field with one whole number"),
    ],
)
def test_a_wrong_field_is_explained(fields, message):
    with pytest.raises(ConfigError, match=message):
        stored().decode(**fields)[0]


def test_a_file_among_fields_is_sent_to_decode():
    with pytest.raises(ConfigError, match="Give it to decode"):
        Dataset.from_arrays({"path": ["a"]}, fields={"image": Image(File("path"))})


@pytest.mark.parametrize("place", [0, 11])
def test_the_cache_notices_a_file_that_is_written_with_the_same_size(tmp_path, place):
    pixels = PIXELS[0].copy()
    (tmp_path / "0").write_bytes(encoded(pixels, "BMP"))
    data = Dataset.from_arrays([0]).decode(image=Image(File("data", tmp_path)))
    with Loader(data, 1, workers=0, cache="1MiB") as first:
        assert np.array_equal(next(iter(first))["image"][0], pixels)
        pixels[place, 0, 0] ^= 1
        (tmp_path / "0").write_bytes(encoded(pixels, "BMP"))
        assert np.array_equal(only_batch(data, cache="1MiB")["image"][0], pixels)
