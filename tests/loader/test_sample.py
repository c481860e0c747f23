"""`Dataset.sample`, and a mix's `epoch_size` and `reshuffle_shards`."""

import itertools
from collections import Counter

import numpy as np
import pytest

from loader import ConfigError, Dataset, Loader, StateError
from tests.helpers import digests
from tests.kinds import open_kind, write_kind


def drawn(loader, name=None):
    return [n for batch in loader for n in (batch[name] if name else batch.index)[batch.mask].tolist()]


def numbers(count):
    return Dataset.from_arrays({"id": np.arange(count)})


@pytest.mark.parametrize("seed", range(6))
def test_each_record_is_drawn_as_often_as_its_share_rounded_up_or_down(seed):
    random = np.random.default_rng(seed)
    weights, count = random.random(50) ** 4 * (random.random(50) < 0.8), int(random.integers(1, 300))
    loader, shares = (
        Loader(numbers(50).sample(weights, count), 7, seed=seed, workers=0),
        weights / weights.sum() * count,
    )
    times = np.array([np.bincount(drawn(loader), minlength=50) for _ in range(200)])
    assert (times.sum(axis=1) == count).all() and len(loader) == -(-count // 7)
    assert ((np.floor(shares) <= times) & (times <= np.ceil(shares))).all()
    assert abs(times.mean(axis=0) - shares).max() < 0.15


def test_a_sample_follows_no_period_of_the_records_and_is_always_shuffled():
    epoch = drawn(Loader(numbers(1000).sample(np.ones(1000), 500), 50, workers=0))
    assert len(set(epoch)) == 500 and 200 < sum(n % 2 for n in epoch) < 300 and epoch != sorted(epoch)


def test_its_order_never_changes():
    assert drawn(Loader(numbers(5).sample([1, 0, 2, 4, 1], 9), 9, seed=1, workers=0)) == [
        2,
        2,
        4,
        3,
        3,
        3,
        3,
        0,
        3,
    ]


@pytest.mark.parametrize("map_first", [True, False])
def test_repeats_get_draws_of_their_own(map_first):
    def noisy(data):
        return data.map(lambda record, rng: {"x": rng.random()})

    data = noisy(numbers(2)).sample([1, 3], 40) if map_first else noisy(numbers(2).sample([1, 3], 40))
    loader = Loader(data, 8, workers=0)
    assert len({*drawn(loader, "x"), *drawn(loader, "x")}) == 80


def test_cached_shards_are_sampled_within_a_window(tmp_path):
    data = open_kind(write_kind(tmp_path / "data", "parquet"), "parquet").sample(np.arange(300) % 3, 450)
    with Loader(data, 16, shuffle_window=40, workers=2) as loader:
        assert digests(loader, 2) == digests(Loader(data, 16, shuffle_window=40, workers=0), 2)
        assert Counter(n % 3 for n in drawn(loader)).keys() == {1, 2}


def test_a_state_is_refused_with_other_weights_or_another_count():
    state = Loader(numbers(3).sample([1, 2, 3]), 2, workers=0).state_dict()
    Loader(numbers(3).sample([2, 4, 6], 3), 2, workers=0).load_state_dict(state)
    for other in (numbers(3).sample([1, 2, 4]), numbers(3).sample([1, 2, 3], 4)):
        with pytest.raises(StateError, match="other weights"):
            Loader(other, 2, workers=0).load_state_dict(state)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda data: data.sample([1, 2]), r"2 weights.* 3 records.*data.column"),
        (lambda data: data.sample([1, -1, 1]), "-1.0 for record 1"),
        (lambda data: data.sample([1, np.nan, 1]), "nan for record 1"),
        (lambda data: data.sample([0, 0, 0]), "all 0"),
        (lambda data: data.sample("id"), "a weight for each record"),
        (lambda data: data.sample([1, 1, 1], 0), "count is 0"),
        (lambda data: data.sample([1, 1, 1]).map(dict).split([1, 2]), "Use split first"),
        (lambda data: data.sample([1, 1, 1]).filter(bool), "Use filter first"),
        (lambda data: Dataset.mix([data.sample([1, 1, 1]), data]), "sample them together"),
        (lambda data: Dataset.mix([data]).sample([1, 1, 1]), "Sample a concat"),
        (lambda data: Dataset.mix([data] * 3, epoch_size=2), "3 sources"),
        (lambda data: Dataset.mix([data], epoch_size=2, until="all_exhausted"), "Give one of them"),
    ],
)
def test_wrong_arguments_are_explained(make, problem):
    with pytest.raises(ConfigError, match=problem):
        list(Loader(make(numbers(3)), 2, workers=0))


@pytest.mark.parametrize(
    ("weights", "size", "quotas"),
    [
        ([1, 1, 1], 10, [4, 3, 3]),
        ([5, 3, 2], 1000, [500, 300, 200]),
        ([999, 1, 1], 5, [3, 1, 1]),
        ([1, 0, 1], 7, [3, 0, 4]),
    ],
)
def test_a_mix_has_exactly_epoch_size_and_goes_on_through_its_sources(weights, size, quotas):
    loader = Loader(Dataset.mix([numbers(20)] * 3, weights, epoch_size=size), 4, shuffle=True, workers=0)
    epochs = [drawn(loader) for _ in range(5)]
    assert all(np.bincount(np.array(epoch) // 20, minlength=3).tolist() == quotas for epoch in epochs)
    times = np.bincount(list(itertools.chain(*epochs)), minlength=60).reshape(3, 20)
    assert (np.ptp(times, axis=1) <= 1).all()


def test_a_windowed_source_keeps_its_order_of_shards_unless_it_is_to_be_reshuffled():
    def loader(**options):
        shards = Dataset.concat([numbers(10) for _ in range(12)])
        mix = Dataset.mix([shards], epoch_size=90, **options)
        return Loader(mix, 10, shuffle=True, shuffle_window=10, workers=0)

    def passes(loader):
        rounds = np.array([n for _ in range(4) for n in drawn(loader)]).reshape(3, 120)
        assert (np.sort(rounds) == np.arange(120)).all()
        return {tuple(each[::10] // 10) for each in rounds}

    assert len(passes(loader())) == 1 and len(passes(loader(reshuffle_shards=True))) == 3
    with pytest.raises(StateError, match="other data"):
        loader(reshuffle_shards=True).load_state_dict(loader().state_dict())
