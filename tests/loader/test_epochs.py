"""The tables of docs/epochs.md, a row at a time."""

import itertools
import pickle
import warnings

import pytest

from loader import ConfigError, Loader, StateError


def spelt(batches):
    def spell(batch):
        digits = "".join(map(str, batch["id"]))
        return f"{digits[: -batch.pad]}({digits[-batch.pad :]})" if batch.pad else digits

    return " ".join(map(spell, batches))


def take(loader, steps):
    return spelt(itertools.islice(loader, steps))


@pytest.fixture
def rolling(numbered):
    return Loader(numbered(10), 4, last_batch="roll_over", workers=0)


@pytest.mark.parametrize(
    ("last_batch", "epochs"),
    [
        ("pad", ["0123 4567 89(01)"] * 3),
        ("discard", ["0123 4567"] * 3),
        ("roll_over", ["0123 4567", "8901 2345 6789", "0123 4567"]),
    ],
)
def test_the_remainder_goes_as_last_batch_says(numbered, last_batch, epochs):
    loader = Loader(numbered(10), 4, last_batch=last_batch, workers=0)
    assert loader.total_steps(3) == len(" ".join(epochs).split())
    assert [spelt(loader) for _ in epochs] == epochs


def test_filler_cycles_when_a_batch_is_larger_than_the_data(numbered):
    assert spelt(Loader(numbered(4), 9, workers=0)) == "0123(01230)"


def test_reset_after_the_last_batch_keeps_the_carry_however_often_it_is_called(rolling):
    take(rolling, 2)
    rolling.reset()
    rolling.reset()
    assert (rolling.epoch, take(rolling, 2)) == (1, "8901 2345")


def test_reset_in_mid_epoch_carries_nothing(rolling):
    spelt(rolling)
    take(rolling, 2)
    rolling.reset()
    assert (rolling.epoch, spelt(rolling)) == (2, "0123 4567")


def test_hard_reset_drops_the_carry(rolling):
    spelt(rolling)
    rolling.hard_reset()
    assert (rolling.epoch, spelt(rolling)) == (1, "0123 4567")


def test_a_peek_is_undone_without_a_warning(rolling):
    spelt(rolling)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert take(rolling, 1) == "8901"
        assert spelt(rolling) == "8901 2345 6789"


def test_peeking_twice_running_warns_at_the_users_line(rolling):
    next(iter(rolling))
    with pytest.warns(UserWarning, match="forever") as caught:
        next(iter(rolling))
    assert caught[0].filename == __file__


def test_set_epoch_keeps_the_carry_of_a_loop_that_stopped_at_len(rolling):
    seen = []
    for epoch in range(2):
        rolling.set_epoch(epoch)
        seen.append(take(rolling, len(rolling)))
    assert seen == ["0123 4567", "8901 2345 6789"]


def test_set_epoch_elsewhere_starts_that_epoch_bare(rolling):
    spelt(rolling)
    rolling.set_epoch(5)
    assert (rolling.epoch, spelt(rolling)) == (5, "0123 4567")


def test_state_saved_on_the_last_batch_resumes_with_the_next_epoch(rolling):
    take(rolling, 2)
    state = rolling.state_dict()
    rolling.load_state_dict(state)
    assert (rolling.epoch, rolling.state_dict()) == (1, state)
    assert spelt(rolling) == "8901 2345 6789"

    rolling.load_state_dict(state)
    rolling.set_epoch(0)
    assert [spelt(rolling), spelt(rolling)] == ["", "8901 2345 6789"]


def test_a_carry_spans_steps_at_a_smaller_batch_size(numbered):
    large = Loader(numbered(10), 7, last_batch="roll_over", workers=0)
    take(large, 1)
    small = Loader(numbered(10), 2, last_batch="roll_over", workers=0)
    small.load_state_dict(large.state_dict())
    batches = list(small)
    assert spelt(batches) == "78 90 12 34 56 78"
    assert [batch.carried for batch in batches[:3]] == [2, 1, 0]


def test_the_carry_grows_through_epochs_without_steps(numbered):
    loader = Loader(numbered(2), 5, last_batch="roll_over", workers=0)
    loader.reset()
    assert [spelt(loader) for _ in range(5)] == ["", "", "01010", "", "10101"]


@pytest.mark.parametrize(
    "event",
    [
        Loader.reset,
        Loader.hard_reset,
        lambda loader: loader.set_epoch(0),
        lambda loader: loader.load_state_dict(loader.state_dict()),
        lambda loader: next(iter(loader)),
    ],
)
@pytest.mark.filterwarnings("ignore:next.iter.loader")
def test_an_older_iterator_raises(rolling, event):
    old, unstarted = iter(rolling), iter(rolling)
    next(old)
    event(rolling)
    with pytest.raises(StateError, match="out of date"):
        next(old)
    assert len(next(unstarted).index) == 4


def test_an_exhausted_iterator_stays_exhausted(rolling):
    batches = iter(rolling)
    spelt(batches)
    assert (spelt(batches), rolling.epoch) == ("", 1)


def test_forever_runs_through_epochs_and_is_one_loop(rolling):
    assert take(rolling.forever(), 6) == "0123 4567 8901 2345 6789 0123"
    assert next(iter(rolling)).epoch == 3


@pytest.mark.parametrize(("count", "last_batch"), [(0, "pad"), (0, "roll_over"), (3, "discard")])
def test_forever_refuses_to_spin_without_batches(numbered, count, last_batch):
    with pytest.raises(ConfigError, match="never give a batch"):
        next(Loader(numbered(count), 4, last_batch=last_batch, workers=0).forever())


def test_a_pickled_loader_stands_where_the_original_did(rolling):
    spelt(rolling)
    copy = pickle.loads(pickle.dumps(rolling))
    assert spelt(copy) == spelt(rolling) == "8901 2345 6789"


def test_a_closed_loader_keeps_its_state_but_gives_no_batches(rolling):
    with rolling:
        batches = iter(rolling)
        next(batches)
    assert rolling.state_dict()["consumed"] == 4
    for iterator in (batches, iter(rolling)):
        with pytest.raises(StateError, match="closed"):
            next(iterator)
