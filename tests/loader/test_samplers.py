"""PyTorch's samplers and users' own, under `DataLoader`."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest

from loader import ConfigError, StateError

torch = pytest.importorskip("torch")

from torch.utils import data  # noqa: E402

from loader import DataLoader  # noqa: E402

ITEMS = list(range(100, 130))


def real_steps(loader, limit=None):
    return [batch[loader.current.mask].tolist() for batch in itertools.islice(loader, limit)]


def epoch_of(ranks, limit=None):
    """Each step's items on all the ranks."""
    steps = zip(*(real_steps(rank, limit) for rank in ranks), strict=True)
    return [sorted(itertools.chain(*step)) for step in steps]


def on_ranks(world_size, make, batch_size=6, **options):
    def arguments(rank):
        is_batches = hasattr(sampler := make(), "gives_batches")
        given = (
            {"batch_sampler": sampler}
            if is_batches
            else {"sampler": sampler, "batch_size": batch_size // world_size}
        )
        return given | {"rank": rank, "world_size": world_size}

    return [DataLoader(ITEMS, **arguments(rank), **options) for rank in range(world_size)]


class Shuffling:
    """Draws from every global generator."""

    def __len__(self):
        return 27

    def __iter__(self):
        return iter(random.sample(torch.randperm(30)[np.random.permutation(30)].tolist(), 27))


class Counting:
    """Keeps its own count of the epochs."""

    def __init__(self):
        self.done = 0

    def __iter__(self):
        self.done += 1
        return iter(np.random.default_rng(self.done).permutation(30)[:27])


class Told:
    def __init__(self):
        self._epoch, self.lists = 0, 0

    def set_epoch(self, epoch):
        self._epoch = epoch

    def __iter__(self):
        self.lists += 1
        return iter(np.random.default_rng(self._epoch).permutation(30)[:27].tolist())


def seeded():
    return torch.Generator().manual_seed(5)


SAMPLERS = {
    "sequential": (lambda: data.SequentialSampler(range(27)), 1),
    "random": (lambda: data.RandomSampler(range(27), generator=seeded()), 1),
    "some at random": (lambda: data.RandomSampler(ITEMS, num_samples=27), 1),
    "with replacement": (lambda: data.RandomSampler(ITEMS, True, 27), 27),
    "subset": (lambda: data.SubsetRandomSampler(torch.arange(3, 30)), 1),
    "weighted": (lambda: data.WeightedRandomSampler([0] * 21 + [1] * 9, 27), 3),
    "weighted, once each": (lambda: data.WeightedRandomSampler([1] * 30, 27, False, seeded()), 1),
    "shuffling": (Shuffling, 1),
    "counting": (Counting, 1),
    "told": (Told, 1),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_gives_the_same_steps_at_any_world_size_and_resumes(name):
    make, most = SAMPLERS[name]
    state, alone = torch.get_rng_state(), on_ranks(1, make)
    expected = [epoch_of(alone) for _ in range(4)]
    assert [len(step) for step in expected[0]] == [6, 6, 6, 6, 3] and len(alone[0]) == 5
    assert max(Counter(itertools.chain(*expected[0])).values()) <= most
    assert (expected[0] == expected[1]) == (name == "sequential") and torch.equal(
        state, torch.get_rng_state()
    )

    before = on_ranks(2, make)
    assert [epoch_of(before), epoch_of(before)] == expected[:2]
    states = [before[0].state_dict()]
    assert epoch_of(before, 2) == expected[2][:2]
    for taken, state in zip((0, 2), [*states, before[1].state_dict()], strict=True):
        after = on_ranks(3, make)
        for rank in after:
            rank.load_state_dict(state)
        assert [epoch_of(after), epoch_of(after)] == [expected[2][taken:], expected[3]]


def test_a_generator_gives_the_seed():
    def order(**options):
        return real_steps(DataLoader(ITEMS, 30, shuffle=True, **options))

    assert order(generator=seeded()) == order(seed=5) != order()


def test_a_distributed_sampler_is_not_sharded_twice_and_repeats_nothing():
    samplers = [data.DistributedSampler(ITEMS, 4, rank, seed=2) for rank in range(4)]
    ranks = [DataLoader(ITEMS, 3, sampler=sampler) for sampler in samplers]
    alone = DataLoader(ITEMS, 12, shuffle=True, seed=2)
    expected = [epoch_of([alone]) for _ in range(4)]
    assert sorted(itertools.chain(*expected[0])) == ITEMS and epoch_of(ranks) == expected[0]
    for epoch in (0, 3, 1):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        assert epoch_of(ranks) == expected[epoch]
    assert epoch_of(ranks) == expected[2] and ranks[1].sampler.seed == 2
    assert epoch_of([DataLoader(ITEMS, 3, sampler=sampler) for sampler in samplers]) == expected[1]


def test_a_sampler_is_listed_once_an_epoch_and_hears_of_it_either_way():
    loader = DataLoader(ITEMS, 27, sampler=(sampler := Told()))
    for epoch, announce in ((0, None), (1, None), (7, sampler), (3, loader.sampler), (5, loader), (6, None)):
        if announce is not None:
            announce.set_epoch(epoch)
        expected = 100 + np.random.default_rng(epoch).permutation(30)[:27]
        assert real_steps(loader) == [expected.tolist()] and loader.current.epoch == epoch
        assert (100 + loader.current.index == expected).all()
    assert sampler.lists == 6


def test_a_change_to_a_samplers_weights_shows_in_the_next_epoch():
    loader = DataLoader(ITEMS, 4, sampler=(sampler := data.WeightedRandomSampler([1, 0], 4)))
    assert real_steps(loader) == [[100] * 4]
    sampler.weights[:] = torch.tensor([0, 1])
    assert real_steps(loader) == [[101] * 4]


class Batches:
    gives_batches = True

    def __len__(self):
        return 7

    def __iter__(self):
        order, batch = torch.randperm(28).tolist(), []
        for size in range(1, 8):
            batch[:] = (order.pop() for _ in range(size))
            yield batch


def test_a_batch_samplers_batches_are_dealt_out_whole_and_resume_on_other_ranks():
    (alone,), ranks, after = (on_ranks(world_size, Batches) for world_size in (1, 3, 2))
    expected = real_steps(alone)
    assert [len(rank) for rank in ranks] == [3] * 3
    assert [real_steps(rank, 1) for rank in ranks] == [[batch] for batch in expected[:3]]
    assert ranks[0].current.global_count == 6
    for rank in after:
        rank.load_state_dict(ranks[0].state_dict())
    assert [real_steps(rank) for rank in after] == [expected[3::2], expected[4::2]]
    assert [real_steps(rank) for rank in ranks] == [
        expected[::3],
        [*expected[1::3], []],
        [*expected[2::3], []],
    ]
    assert ranks[2].current.mask.tolist() == [False]


def test_a_sampler_that_knows_its_rank_is_left_to_divide_the_items():
    class Repeating(data.DistributedSampler):
        def __iter__(self):
            return iter(range(0, 2 * self.num_samples, 2))

    class Noisy(list):
        def __getitem__(self, index):
            return torch.tensor([index, torch.rand(1)])

    def ranks(world_size):
        return [
            DataLoader(Noisy(ITEMS), 5, sampler=Repeating(ITEMS, world_size, n)) for n in range(world_size)
        ]

    first, second = (torch.cat(list(loader)) for loader in ranks(2))
    assert first[:, 0].tolist() == second[:, 0].tolist() == list(range(0, 30, 2))
    assert not (first[:, 1] == second[:, 1]).any()
    before, after = ranks(2)
    next(iter(before))
    after.load_state_dict(before.state_dict())
    assert before.current.global_count == 10 and torch.equal(torch.cat(list(after)), second[5:])
    with pytest.raises(StateError):
        ranks(3)[0].load_state_dict(before.state_dict())


@pytest.mark.parametrize("workers", [0, 1])
def test_indices_may_be_any_keys(workers):
    class Keyed(dict):
        def __getitem__(self, key):
            return repr(key)

    keys = [("a", 224), "b", [1, 2]]
    with DataLoader(Keyed(), None, sampler=keys, num_workers=workers) as loader:
        assert list(loader) == list(map(repr, keys))


def test_a_state_is_refused_if_the_sampler_lists_other_indices():
    next(iter(loader := DataLoader(ITEMS, 2, sampler=[1, 2, 3, 4])))
    with pytest.raises(StateError, match="other data"):
        DataLoader(ITEMS, 2, sampler=[4, 3, 2, 1]).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    "options", [{"sampler": itertools.count()}, {"batch_sampler": itertools.repeat([0] * 99)}]
)
def test_an_endless_sampler_is_refused(options):
    with pytest.raises(ConfigError, match=r"never to end.*forever"):
        next(iter(DataLoader(ITEMS, **options)))


def test_a_random_sampler_with_replacement_may_be_of_any_length_and_a_listed_one_may_not():
    class Noisy(list):
        def __getitem__(self, index):
            return index, random.random()

    class Own(data.RandomSampler):
        pass

    indices, draws = next(
        iter(DataLoader(Noisy(ITEMS), 3000, sampler=data.RandomSampler(ITEMS, True, 10**10)))
    )
    assert (
        60 < indices.bincount().min() < 100 < indices.bincount().max() < 140 and len(draws.unique()) == 3000
    )
    with pytest.raises(ConfigError, match="a length of 10,000,000,000"):
        next(iter(DataLoader(ITEMS, sampler=Own(ITEMS, True, 10**10))))
