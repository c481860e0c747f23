"""`Loader.skip` and `Loader.batch_at`."""

import itertools

import pytest

from loader import Buckets, Dataset, GroupBy, Loader, Packed, TokenBudget
from tests.helpers import digest

DATA = Dataset.from_arrays(
    {"x": [[n] * (1 + n * 7 % 9) for n in range(50)], "kind": [n % 3 for n in range(50)]}
)
KINDS = {
    "pad": (DATA, {}),
    "discard": (DATA, {"last_batch": "discard"}),
    "roll_over": (DATA, {"last_batch": "roll_over", "lanes": 2}),
    "buckets": (DATA, {"batching": Buckets("x", window_steps=3), "last_batch": "roll_over"}),
    "budget": (DATA, {"batching": TokenBudget("x", 20)}),
    "packed": (DATA, {"batching": Packed("x", 12)}),
    "groups": (DATA, {"batching": GroupBy("kind")}),
    "named mix": (Dataset.mix({"a": DATA, "b": DATA}), {}),
    "stream": (DATA.stream(block_size=200).pack("x", 7), {}),
    "stream in epochs": (DATA.stream(block_size=200).pack("x", 7), {"steps_per_epoch": 6}),
    "threads": (DATA.stream(block_size=200).pack("x", 7), {"workers": 2, "executor": "threads"}),
}


@pytest.fixture(params=KINDS)
def make(request):
    data, options = KINDS[request.param]
    return lambda: Loader(data, 4, shuffle=True, rank=1, world_size=2, **{"workers": 0} | options)


def taken(batches, count):
    return list(map(digest, itertools.islice(batches, count)))


def test_skipping_gives_the_batches_that_follow(make):
    expected = taken(make().forever(), 40)
    for steps in range(20):
        (before := make()).skip(steps)
        (resumed := make()).load_state_dict(before.state_dict())
        assert taken(before.forever(), 3) == taken(resumed.forever(), 3) == expected[steps : steps + 3]
        batches = (during := make()).forever()
        next(batches)
        during.skip(steps)
        assert taken(batches, 3) == expected[steps + 1 : steps + 4]
        assert during.stats()["batches"] == 4


def test_any_step_can_be_looked_at_without_moving_the_loader(make):
    expected, batches = list(itertools.islice(make().forever(), 30)), (loader := make()).forever()
    for done, step in enumerate([29, 0, 7, 6, 13, 2, 21, 21, 5, 14, 1, 12]):
        state = loader.state_dict()
        assert digest(loader.batch_at(step)) == digest(expected[step])
        assert digest(loader.batch_at(expected[step].step, expected[step].epoch)) == digest(expected[step])
        assert loader.state_dict() | {"marks": 0} == state | {"marks": 0}
        assert digest(next(batches)) == digest(expected[done])


def test_a_loop_ends_with_its_epoch_when_a_skip_passes_that():
    loader, steps = Loader(DATA, 10, workers=0), []
    for _ in range(2):
        for batch in loader:
            steps.append((batch.epoch, batch.step))
            loader.skip(5 * (steps[-1] == (0, 1)))
    assert steps == [(0, 0), (0, 1), (1, 2), (1, 3), (1, 4)]
    with pytest.raises(IndexError, match="no step 5: epoch 1 has 5"):
        loader.batch_at(5, epoch=1)


def test_a_peek_is_undone_before_a_skip():
    next(iter(loader := Loader(DATA, 10, workers=0)))
    loader.skip(2)
    assert next(iter(loader)).step == 2


@pytest.mark.parametrize("kind", ["pad", "roll_over", "buckets", "named mix", "stream", "stream in epochs"])
def test_the_steps_after_a_change_of_batch_size_are_found(kind):
    data, options = KINDS[kind]
    small, large = (Loader(data, size, shuffle=True, workers=0, **options) for size in (2, 7))
    taken(small.forever(), 5)
    large.load_state_dict(small.state_dict())
    ahead, seen = digest(large.batch_at(5 if "stream" in kind else 2)), []
    for batch in itertools.islice(large.forever(), 4):
        seen.append(batch)
        assert [digest(large.batch_at(each.step, each.epoch)) for each in seen] == list(map(digest, seen))
    assert ahead == digest(seen[0])


def test_a_streams_steps_before_a_change_of_batch_size_are_refused():
    small, same, large = (Loader(DATA.stream(), size, workers=0) for size in (4, 4, 16))
    expected = taken(small, 10)
    for each in (same, large):
        each.load_state_dict(small.state_dict())
    for step in range(10):
        assert digest(same.batch_at(step)) == expected[step]
        with pytest.raises(IndexError, match="before step 10 were of another size"):
            large.batch_at(step)
