"""`DataLoader`, beside PyTorch's."""

import collections
import functools
import inspect
import io
import itertools
import json
import multiprocessing
import os
import pickle
import random
import warnings

import numpy as np
import PIL.Image
import PIL.ImageFile
import pytest

from loader import ConfigError, DataError, Dataset, StateError
from tests.helpers import python_command, run
from tests.images import encoded, scene

torch = pytest.importorskip("torch")

from torch.utils import data as theirs  # noqa: E402

from loader import DataLoader  # noqa: E402

Pair = collections.namedtuple("Pair", "left right")


class Made(theirs.Dataset):
    def __init__(self, make, count=23):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def numbers(count=23):
    return Made(int, count)


def listed(loader):
    return [batch.tolist() for batch in loader]


def assert_same(ours, expected):
    assert type(ours) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert ours.dtype == expected.dtype and torch.equal(ours, expected)
    elif isinstance(expected, dict):
        assert list(ours) == list(expected)
        assert_same(list(ours.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(ours, expected, strict=True):
            assert_same(*pair)
    else:
        assert ours == expected


def everything(n):
    large = torch.arange(3 * 128 * 64).reshape(64, 128, 3) + n
    return {
        "numbers": (n, n / 3, n > 3, np.float32(n), np.uint8(n), np.bool_(n)),
        "arrays": [np.full((2, 3), n, np.int16), np.full((200, 100), n / 7), np.array(n), np.zeros((0, 2))],
        "mixed types": np.ones(2, np.float32 if n % 2 else np.float64),
        "tensors": Pair(large.permute(2, 0, 1), large[::2].to(torch.bfloat16)),
        "text": (f"item {n}", b"bytes"),
    }


def test_it_takes_all_of_pytorchs_arguments_with_their_places_and_defaults():
    ours, usual = (
        list(inspect.signature(each).parameters.values()) for each in (DataLoader, theirs.DataLoader)
    )
    assert [(p.name, p.kind, p.default) for p in ours[: len(usual)]] == [
        (p.name, p.kind, p.default) for p in usual
    ]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 5},
        {"batch_size": 5, "drop_last": True},
        {"batch_size": None},
        {"batch_size": 4, "collate_fn": lambda items: Pair(len(items), [item["tensors"] for item in items])},
        {"batch_size": 3, "sampler": [7, 7, 2, 22, 0]},
        {"batch_sampler": [[3], [1, 2, 9], [4, 4]]},
    ],
)
def test_unshuffled_on_one_rank_its_batches_are_pytorchs(options, workers):
    usual = theirs.DataLoader(Made(everything), **options)
    with DataLoader(Made(everything), num_workers=workers, **options) as loader:
        assert len(loader) == len(iter(loader)) == len(usual)
        for _ in range(2):
            assert_same(list(loader), list(usual))


def test_a_batch_of_views_does_not_take_their_whole_storage_along():
    dataset = theirs.Subset(theirs.TensorDataset(torch.arange(1e6).reshape(-1, 10)), [5, 3])
    with DataLoader(dataset, 2, num_workers=1, collate_fn=list) as loader:
        (((first,), _),) = loader
    assert first.tolist() == list(range(50, 60)) and first.untyped_storage().nbytes() == 40


@pytest.mark.parametrize("world_size", [2, 3, 5])
@pytest.mark.parametrize("count", [1, 12, 13, 23])
def test_ranks_take_equal_steps_and_each_item_once(count, world_size):
    steps = []
    for rank in range(world_size):
        loader = DataLoader(numbers(count), 4, shuffle=True, rank=rank, world_size=world_size)
        steps.append([(batch.tolist(), loader.current) for batch in loader])
        assert len(steps[-1]) == len(loader)
        assert list(loader.batch_sampler) == [each.tolist() for each in loader if loader.current.mask.all()]
    for step in zip(*steps, strict=True):
        assert {current.global_count for _, current in step} == {
            sum(current.mask.sum() for _, current in step)
        }
        assert all(items == now.index.tolist() and (now.mask.all() or len(items) == 1) for items, now in step)
    real = [item for rank in steps for items, current in rank for item in items if current.mask.all()]
    assert sorted(real) == list(range(count))


def augmented(n):
    return n, torch.rand(2), np.random.rand(), random.random()


def by_item(*loaders):
    rows = (zip(*(each.tolist() for each in batch), strict=True) for loader in loaders for batch in loader)
    return {row[0]: row for row in itertools.chain(*rows)}


def test_random_transforms_are_the_same_with_any_workers_and_ranks_and_leave_the_trainers_alone():
    state, alone = torch.get_rng_state(), DataLoader(Made(augmented, 24), 6, shuffle=True, seed=3)
    expected = [by_item(alone) for _ in range(2)]
    assert expected[0] != expected[1] and torch.equal(state, torch.get_rng_state())
    options = {"shuffle": True, "seed": 3, "world_size": 2}
    ranks = [
        DataLoader(Made(augmented, 24), 4, num_workers=1 + 2 * rank, rank=rank, **options)
        for rank in range(2)
    ]
    assert [by_item(*ranks) for _ in range(2)] == expected
    assert by_item(DataLoader(Made(augmented, 24), 6, seed=4)) != expected[0]


@pytest.mark.parametrize("taken", [0, 1, 2, 3])
def test_a_state_resumes_at_any_world_size(taken):
    def ranks(world_size):
        options = {"shuffle": True, "world_size": world_size}
        return [
            DataLoader(Made(augmented, 36), 12 // world_size, rank=n, **options) for n in range(world_size)
        ]

    (whole,), before, after = ranks(1), ranks(2), ranks(3)
    expected, seen = [by_item(whole) for _ in range(3)], by_item(*before)
    assert seen == expected[0]
    seen = by_item(*(itertools.islice(loader, taken) for loader in before))
    for loader in after:
        loader.load_state_dict(json.loads(json.dumps(before[1].state_dict())))
        loader.sampler.set_epoch(1)
    assert seen | by_item(*after) == expected[1] and by_item(*after) == expected[2]
    with pytest.raises(StateError, match="36 records, not 37"):
        DataLoader(Made(augmented, 37), 4, shuffle=True).load_state_dict(before[0].state_dict())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_change_to_the_dataset_shows_in_the_next_epoch(workers):
    dataset = Made(lambda n: n, 2)
    with DataLoader(dataset, 4, num_workers=workers) as loader:
        assert listed(loader) == [[0, 1]]
        dataset.make, dataset.count = lambda n: -n, 3
        assert listed(loader) == [[0, -1, -2]] and loader.current.epoch == 1
        loader.collate_fn = lambda items: torch.tensor(sum(items))
        assert listed(loader) == [-3]
        loader.batch_sampler.batch_size = 2
        assert listed(loader) == [-1, -2]


def test_a_shared_tensor_tells_persistent_workers_of_a_change():
    dataset = Made(torch.zeros(1).share_memory_(), 1)
    dataset.make = functools.partial(torch.add, dataset.make)
    with DataLoader(dataset, num_workers=1, persistent_workers=True) as loader:
        for epoch in range(3):
            dataset.make.args[0].fill_(epoch)
            assert listed(loader) == [[[epoch]]]
    dataset.make = multiprocessing.Value("i")
    with pytest.raises(ConfigError, match=r"Made\.make is of type multiprocessing.* a plain value"):
        list(DataLoader(dataset, num_workers=1))


def test_the_scripts_settings_of_pillow_and_torch_hold_in_its_workers_alone(monkeypatch):
    def item(index):
        return np.asarray(PIL.Image.open(io.BytesIO(cut))).shape, torch.zeros(1)

    cut = encoded(scene(64, 64))[:-200]
    with monkeypatch.context() as patch:
        patch.setattr(PIL.ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        torch.set_default_dtype(torch.float64)
        try:
            ((shape, zeros),) = DataLoader(Made(item, 1), None, num_workers=1)
        finally:
            torch.set_default_dtype(torch.float32)
    assert (shape, zeros.dtype) == ([64, 64, 3], torch.float64)
    with pytest.raises(DataError, match="truncated"):
        list(DataLoader(Made(item, 1), num_workers=1))


def test_two_shuffled_loaders_side_by_side_are_warned_of_unless_they_have_seeds():
    def pairs(**options):
        return list(zip(*(DataLoader(numbers(), 4, shuffle=True, **options) for _ in range(2)), strict=True))

    with pytest.warns(UserWarning, match="side by side.*its own seed="):
        pairs()
    with warnings.catch_warnings(action="error"):
        pairs(seed=0)
        validation = DataLoader(numbers(), 4, shuffle=True)
        assert [len(list(validation)) for _ in DataLoader(numbers(), 4, shuffle=True)] == [6] * 6


def test_a_subclass_that_swaps_the_batch_sampler_is_refused():
    object.__setattr__(loader := DataLoader(numbers()), "batch_sampler", [[1]])
    with pytest.raises(ConfigError, match=r"has been replaced.*forever"):
        list(loader)


def test_what_a_worker_changes_in_its_dataset_lasts_for_one_epoch():
    class InPlace(Made):
        def __getitem__(self, index):
            self.make[index] -= 1
            return self.make[index].clone()

    with DataLoader(InPlace(torch.zeros(6), 6), 6, num_workers=1) as loader:
        assert [listed(loader) for _ in range(3)] == [[[-1] * 6]] * 3


class Lazy(theirs.Dataset):
    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.file = self.file or open(self.path, "rb")  # noqa: SIM115
        self.file.seek(index)
        return self.file.read(1)[0]


@pytest.mark.filterwarnings("ignore:unclosed file")
def test_a_file_that_is_opened_lazily_is_opened_in_each_worker(tmp_path):
    (path := tmp_path / "bytes").write_bytes(bytes(range(40)))
    with DataLoader(dataset := Lazy(path), 40, num_workers=2) as loader:
        assert listed(loader) == [list(range(40))] and dataset.file is None
        assert dataset[3] == 3
        with pytest.warns(UserWarning, match=r"keep it as it was: Lazy\.file is of type io"):
            assert listed(loader) == [list(range(40))]
    with (
        DataLoader(dataset, 40, num_workers=2) as loader,
        pytest.raises(ConfigError, match=r"Lazy\.file is of type"),
    ):
        list(loader)
    for options in ({}, {"num_workers": 2, "executor": "threads"}):
        assert listed(DataLoader(dataset, 40, **options)) == [list(range(40))]
    dataset.file.close()


@pytest.mark.parametrize("executor", ["ray", "threads"])
def test_worker_init_fn_prepares_each_workers_own_dataset(executor):
    def prepare(number):
        info = theirs.get_worker_info()
        assert (info.id, info.num_workers) == (number, 2)
        info.dataset.make = lambda index: number

    with DataLoader(Made(None, 400), 2, num_workers=2, worker_init_fn=prepare, executor=executor) as loader:
        seen = set()
        for batch in loader.forever():
            if (seen := seen | set(batch.tolist())) == {0, 1}:
                break
    assert theirs.get_worker_info() is None


def test_the_dataset_and_collate_fn_share_their_classes_with_each_other_and_the_trainer():
    class Item:
        pass

    def collate(items):
        return [item for item in items if isinstance(item, Item)]

    with DataLoader(Made(lambda n: Item(), 2), 2, num_workers=1, collate_fn=collate) as loader:
        assert [list(map(type, batch)) for batch in loader] == [[Item, Item]]


def test_a_type_that_was_added_to_the_default_collation_is_collated_in_the_workers(monkeypatch):
    functions = theirs._utils.collate.default_collate_fn_map
    monkeypatch.setitem(functions, type(None), lambda batch, collate_fn_map: "none")
    with DataLoader(Made(lambda n: (n, None), 2), 2, num_workers=1) as loader:
        assert [batch[1] for batch in loader] == ["none"]


def test_one_of_our_datasets_may_be_given(numbered):
    loader = DataLoader(numbered(9), 2, sampler=theirs.SubsetRandomSampler([8, 1, 4]))
    assert sorted(n for batch in loader for n in batch["id"].tolist()) == [1, 4, 8]
    assert listed(each["data"] for each in DataLoader(Dataset.from_arrays([5, 6, 7]), 2)) == [[5, 6], [7]]


def test_a_bad_item_is_named_by_its_index_or_replaced():
    dataset = Made(lambda n: 12 // (n - 7))
    with pytest.raises(DataError, match="record 7: Made raised ZeroDivisionError"):
        list(DataLoader(dataset, 2, sampler=[9, 7]))
    loader = DataLoader(dataset, 2, sampler=[7, 9, 8], on_error="replace")
    assert next(iter(loader)).tolist() == [6, 6] and loader.current.index.tolist() == [9, 9]
    assert loader.stats()["skipped_records"] == 1


def test_with_no_workers_a_batch_may_reuse_its_memory_or_be_unpicklable():
    reused = torch.zeros(1)
    assert listed(list(DataLoader(numbers(9), collate_fn=lambda items: reused.fill_(items[0])))) == [
        [n] for n in range(9)
    ]
    assert [
        list(batch) for batch in DataLoader(numbers(3), 2, collate_fn=lambda items: (n for n in items))
    ] == [[0, 1], [2]]


def test_it_pickles_with_its_position():
    loader = DataLoader(numbers(), 4, shuffle=True)
    list(loader)
    assert listed(pickle.loads(pickle.dumps(loader))) == listed(loader)


def test_an_iterable_dataset_and_wrong_arguments_are_refused():
    class Stream(theirs.IterableDataset):
        def __len__(self):
            return 1

        def __iter__(self):
            yield 1

    with pytest.raises(ConfigError, match=r"Stream is an iterable dataset.*__len__ and __getitem__.*Loader"):
        DataLoader(Stream())
    for options in ({"shuffle": True, "sampler": [1]}, {"seed": "a"}, {"executor": "fork"}, {"workers": 2}):
        with pytest.raises(ConfigError):
            DataLoader(numbers(), **options)


def test_pinning_is_done_on_the_trainers_device(monkeypatch):
    class Pinnable:
        def pin_memory(self):
            return entered.copy()

    entered = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "device", lambda number: entered.append(number) or open(os.devnull))  # noqa: SIM115
    assert list(DataLoader(numbers(1), collate_fn=lambda _: {"x": Pinnable()}, pin_memory=True)) == [
        {"x": [3]}
    ]


@pytest.mark.ray
def test_a_script_is_ported_by_its_import_alone(tmp_path):
    script = """
        import sys
        import loader
        assert "torch" not in sys.modules
        import torch
        from loader import DataLoader

        class Squares(torch.utils.data.Dataset):
            def __len__(self): return 10
            def __getitem__(self, n): return torch.tensor([n]), n * n

        for x, y in DataLoader(Squares(), batch_size=6, num_workers=2, pin_memory=True):
            print(x.flatten().tolist(), y.tolist())
    """
    expected = "[0, 1, 2, 3, 4, 5] [0, 1, 4, 9, 16, 25]\n[6, 7, 8, 9] [36, 49, 64, 81]\n"
    assert run(python_command(script), cwd=tmp_path) == expected
