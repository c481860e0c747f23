import pickle

import pytest

from loader import ConfigError, Loader
from tests.helpers import indices


def first_batch(dataset, **options):
    return next(iter(Loader(dataset, 2, workers=0, **options))).index.tolist()


@pytest.fixture
def set_rank(monkeypatch):
    def set_both(rank, world_size):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))

    return set_both


def test_the_rank_is_found_at_first_use(numbered, set_rank):
    loader = Loader(numbered(10), 2, workers=0)
    loader.set_epoch(0)
    loader.load_state_dict(loader.state_dict())
    set_rank(1, 3)
    assert indices(loader) == [[1, 4], [7, 0]]


def test_arguments_win_over_the_environment(numbered, set_rank):
    set_rank(1, 3)
    assert first_batch(numbered(10), rank=0, world_size=2) == [0, 2]
    assert first_batch(numbered(10), world_size=1) == [0, 1]
    assert first_batch(numbered(10), world_size=3) == [1, 4]
    assert first_batch(numbered(10), rank=2) == [2, 5]


def test_a_rank_that_changes_after_first_use_is_an_error_but_not_in_a_copy(numbered, set_rank):
    loader = Loader(numbered(10), 2, workers=0)
    len(loader)
    set_rank(1, 2)
    with pytest.raises(ConfigError, match=r"first used as rank 0 of 1 .* now rank 1 of 2"):
        next(iter(loader))
    assert next(iter(pickle.loads(pickle.dumps(loader)))).index.tolist() == [1, 3]


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ({}, {"world_size": 2}, "no rank to go with it"),
        ({}, {"rank": 1}, "no rank 1 of 1"),
        ({}, {"rank": 2, "world_size": 2}, "no rank 2 of 2"),
        ({"WORLD_SIZE": "4"}, {}, "RANK is not set"),
        ({"RANK": "3"}, {}, "no rank 3 of 1"),
        ({"RANK": "one", "WORLD_SIZE": "4"}, {}, "RANK is 'one'"),
    ],
)
def test_an_incomplete_rank_is_an_error(numbered, monkeypatch, variables, options, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        first_batch(numbered(10), **options)


def test_a_part_cannot_be_split_again(numbered):
    with pytest.raises(ConfigError, match="already one of several"):
        Loader(numbered(10), 2).split(2)[0].split(2)
