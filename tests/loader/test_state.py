import itertools
import json
import shutil
from unittest.mock import ANY

import pytest

from loader import DataError, Dataset, Loader, StateError
from tests.helpers import digest, indices, python_command, run
from tests.writers import example, write_tfrecord


@pytest.mark.parametrize("last_batch", ["pad", "discard", "roll_over"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_saved_at_any_step_continues_the_unbroken_run(numbered, last_batch, workers):
    def make():
        return Loader(numbered(23), 5, shuffle=True, last_batch=last_batch, workers=workers)

    loader = make()
    unbroken = [
        (digest(batch), json.dumps(loader.state_dict())) for batch in itertools.islice(loader.forever(), 15)
    ]
    for step, (_, state) in enumerate(unbroken, start=1):
        with make() as resumed:
            resumed.load_state_dict(json.loads(state))
            rest = [digest(batch) for batch in itertools.islice(resumed.forever(), 15 - step)]
        assert rest == [expected for expected, _ in unbroken[step:]]


def test_steps_hold_the_same_records_at_any_world_size(numbered):
    expected = list(map(sorted, indices(Loader(numbered(120), 24, shuffle=True, workers=0))))
    state, found = None, []
    for world_size, steps in ((4, 2), (3, 2), (8, 1)):
        loaders = Loader(numbered(120), 24 // world_size, shuffle=True, workers=0).split(world_size)
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        ranks = [indices(itertools.islice(loader, steps)) for loader in loaders]
        found += [sorted(itertools.chain(*step)) for step in zip(*ranks, strict=True)]
        state = loaders[-1].state_dict()
    assert found == expected


def test_resuming_does_not_read_what_it_skips(tmp_path):
    path = write_tfrecord(tmp_path / "data", [example(id=[i], filler=[bytes(100)]) for i in range(400)])
    loader = Loader(Dataset(path), 100, workers=0)
    list(itertools.islice(loader, 3))
    damaged = bytearray(path.read_bytes())
    damaged[damaged.index(bytes(100), 8000)] = 1
    path.write_bytes(damaged)

    resumed = Loader(Dataset(path), 100, workers=0)
    resumed.load_state_dict(loader.state_dict())
    assert indices(resumed) == [list(range(300, 400))]
    with pytest.raises(DataError, match="CRC"):
        list(resumed)


@pytest.mark.parametrize("own", [{"version": 1}, {"version": 2, "shuffle_window": 10}])
def test_earlier_versions_of_the_state_still_load(numbered, own):
    state = own | {
        "records": 10,
        "data": "25714c02faf4b446c778b12fe058e998",
        "shuffle": True,
        "seed": 0,
        "last_batch": "roll_over",
        "epoch": 1,
        "carry": 2,
        "consumed": 4,
        "ended": False,
    }
    loader = Loader(numbered(10), 4, shuffle=True, last_batch="roll_over", workers=0)
    loader.load_state_dict(state)
    assert loader.state_dict().items() >= (state | {"version": 4, "shuffle_window": 10, "data": ANY}).items()
    assert indices(loader) == [[3, 2, 6, 0], [9, 1, 5, 4]]


def test_state_is_small_and_is_saved_and_loaded_without_ray(mixed_folder, tmp_path):
    script = """
        import json, sys
        from loader import DataError, Dataset, Loader
        loader = Loader(Dataset(sys.argv[1]), 8, seed=2**64 - 1)
        loader.load_state_dict(loader.state_dict())
        print(len(json.dumps(loader.state_dict())) < 1024, "ray" in sys.modules)
    """
    assert run(python_command(script, mixed_folder), SHARDLOADER_CACHE_DIR=tmp_path) == "True False\n"


def test_data_is_known_by_its_bytes_and_not_its_paths(mixed_folder, tmp_path):
    loader = Loader(Dataset(mixed_folder, fields=["id"]), 8, workers=0)
    list(itertools.islice(loader, 2))
    shutil.copytree(mixed_folder, tmp_path / "moved", copy_function=shutil.copyfile)
    moved = Loader(Dataset(tmp_path / "moved", fields=["name"]), 8, workers=0)
    moved.load_state_dict(loader.state_dict())
    assert next(iter(moved)).index[0] == 16

    reordered = Dataset(sorted(mixed_folder.iterdir(), reverse=True))
    with pytest.raises(StateError, match="another order of files"):
        Loader(reordered, 8).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed=1"),
        ({"shuffle": True}, "shuffle=True"),
        ({"last_batch": "discard"}, "last_batch='discard'"),
        ({"records": 11}, "11 records, not 10"),
        ({"version": 7}, "Upgrade"),
        ({"epoch": -1}, "whole numbers"),
        ({"consumed": "4"}, "whole numbers"),
        ({"consumed": 11}, "outside the data"),
        ({"carry": 1}, "outside the data"),
    ],
)
def test_a_state_from_elsewhere_is_refused_and_changes_nothing(numbered, change, message):
    loader = Loader(numbered(10), 4, workers=0)
    state = loader.state_dict()
    with pytest.raises(StateError, match=message):
        loader.load_state_dict(state | change)
    assert loader.state_dict() == state


@pytest.mark.parametrize("state", [None, "{}", {}, {"version": 1}])
def test_something_that_is_no_state_is_refused(numbered, state):
    with pytest.raises(StateError, match="state_dict"):
        Loader(numbered(10), 4).load_state_dict(state)


def test_a_state_is_refused_by_the_same_records_in_another_order(tmp_path):
    path = write_tfrecord(tmp_path / "data", [example(id=[n]) for n in range(50)])

    def loader(is_shared, **options):
        first = Dataset(path)
        data = Dataset.concat(first, first if is_shared else Dataset(path))
        return Loader(data, 10, shuffle=True, workers=0, **options)

    assert indices(loader(True, shuffle_window=20)) != indices(loader(False, shuffle_window=20))
    for is_shared in (True, False):
        before = indices(itertools.islice(saved := loader(is_shared, shuffle_window=20), 3))
        with pytest.raises(StateError, match="same records, but in other shards"):
            loader(not is_shared).load_state_dict(saved.state_dict())
        (resumed := loader(is_shared)).load_state_dict(saved.state_dict())
        assert sorted(itertools.chain(*before, *indices(resumed))) == list(range(100))
    loader(False).load_state_dict(loader(True).state_dict())  # with no window, the orders are the same


@pytest.mark.parametrize(
    ("saved", "other", "difference"),
    [
        (lambda a, b, c: Dataset([a, b]), lambda a, b, c: Dataset([a, c]), "other files or arrays"),
        (lambda a, b, c: Dataset([a, b]), lambda a, b, c: Dataset(a), "8 records, not 4; other files"),
        (
            lambda a, b, c: Dataset([a, b]),
            lambda a, b, c: Dataset([b, a]),
            "the same files, but another order",
        ),
        (lambda a, b, c: Dataset(a).select([0]), lambda a, b, c: Dataset(a).select([1]), "another subset"),
        (
            lambda a, b, c: Dataset.mix([Dataset(a), Dataset(b)]),
            lambda a, b, c: Dataset.mix([Dataset(a), Dataset(b)], [1, 2]),
            "the same records, but other weights",
        ),
        (
            lambda a, b, c: Dataset([a, b]),
            lambda a, b, c: Dataset.concat(Dataset(a), Dataset(b)),
            "put together in another way",
        ),
    ],
)
def test_a_refusal_says_which_thing_differs(tmp_path, saved, other, difference):
    paths = [write_tfrecord(tmp_path / f"{n}", [example(id=[n])] * 4) for n in range(3)]
    state = Loader(saved(*paths), 2, workers=0).state_dict()
    with pytest.raises(StateError, match=difference) as refusal:
        Loader(other(*paths), 2, workers=0).load_state_dict(state)
    causes = ("other files", "another order", "subset", "weights", "put together", "InsightFace")
    assert sum(cause in str(refusal.value) for cause in causes) == 1
