"""Each later occurrence of a stored record gets random draws of its own."""

import pickle

import numpy as np
import pytest

from loader import Dataset, Image, Loader, RandomCrop
from tests.writers import example, write_tfrecord

COUNT = 6


def drawing(data):
    return data.map(lambda record, rng: {"draw": rng.integers(2**62)})


def draws(data, name="draw", **options):
    """By record."""
    with Loader(data, 4, **{"workers": 0} | options) as loader:
        found = {
            i: draw for batch in loader for i, draw in zip(batch.index, batch[name].tolist(), strict=True)
        }
    return [found[number] for number in sorted(found)]


@pytest.fixture
def path(tmp_path):
    return write_tfrecord(tmp_path / "a.tfrecord", [example(id=[n], other=[-n]) for n in range(COUNT)])


RECURRING = {
    "select": lambda d, new: d.select([*range(COUNT)] * 3),
    "concat": lambda d, new: Dataset.concat(d, d, d),
    "concat of equals": lambda d, new: Dataset.concat(d, new(), new()),
    "mix": lambda d, new: Dataset.mix([d, d, new()]),
    "mix of mixes": lambda d, new: Dataset.mix([Dataset.mix([d, new()]), d], [2, 1]),
    "subsets": lambda d, new: Dataset.concat(
        d.select([0, 1, 2]), new().select([3, 4, 5, 0]), d.select([0, 5])
    ),
    "select of a concat": lambda d, new: Dataset.concat(d, new()).select([*range(COUNT), 0, COUNT, COUNT]),
    "concat of concats": lambda d, new: Dataset.concat(Dataset.concat(d, d), Dataset.concat(d, new())),
    "under a map": lambda d, new: Dataset.concat(d, new().map(lambda record: record)),
}


@pytest.mark.parametrize("build", RECURRING.values(), ids=RECURRING)
def test_later_occurrences_get_their_own_draws_and_first_ones_keep_theirs(path, build):
    data = build(whole := drawing(Dataset(path)), lambda: drawing(Dataset(path)))
    found = draws(data)
    assert found[:COUNT] == draws(whole)
    assert len(set(found)) == len(found) == len(data)
    assert found == [record["draw"] for record in data] == draws(pickle.loads(pickle.dumps(data)))
    assert found == draws(data, shuffle=True, executor="threads", workers=2)


def test_ray_gives_later_occurrences_the_same_draws(path):
    data = drawing(Dataset(path))
    data = Dataset.zip(a=data.select([0, 0, 1]), draw=data.select([1, 2, 2]))
    assert draws(data, workers=2) == draws(data)


def test_a_subset_keeps_the_draws_of_a_later_occurrence(path):
    both = Dataset.concat(drawing(Dataset(path)), drawing(Dataset(path)))
    assert draws(both.select([COUNT + 1])) == [draws(both)[COUNT + 1]]


def test_a_file_that_begins_two_datasets_recurs(path, tmp_path):
    other = write_tfrecord(tmp_path / "b.tfrecord", [example(id=[9], other=[9])])
    found = draws(Dataset.concat(drawing(Dataset([path, other])), drawing(Dataset(path))))
    assert len(set(found)) == 2 * COUNT + 1


def test_zipped_views_of_one_image_differ():
    pixels = np.random.default_rng(0).integers(256, size=(COUNT, 64, 64, 3), dtype=np.uint8)
    data = Dataset.from_arrays({"image": pixels}, fields={"image": Image("image", RandomCrop(8))})
    views = Dataset.zip(a=data, b=data, c=data)
    a, b, c = (draws(views, name) for name in "abc")
    assert a == draws(data, "image")
    assert all(x != y != z != x for x, y, z in zip(a, b, c, strict=True))


def test_different_data_keeps_its_draws(path, tmp_path):
    other = write_tfrecord(tmp_path / "b.tfrecord", [example(id=[n + 9], other=[0]) for n in range(COUNT)])
    data = drawing(Dataset(path))
    expected = draws(data)
    for second in (Dataset(other), Dataset(path, fields=["other"])):
        assert draws(Dataset.zip(a=data, draw=drawing(second))) == expected
    assert draws(Dataset.zip(Dataset(path), data)) == expected
    assert draws(Dataset.concat(data, drawing(Dataset(other)))) == expected * 2
    assert draws(Dataset.concat(data.select([0, 1]), drawing(Dataset(path)).select([2, 3]))) == expected[:4]
