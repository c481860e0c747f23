"""`Loader(collate=)`."""

import itertools
import os
import pickle
import random

import numpy as np
import pytest

from loader import ConfigError, DataError, Dataset, Loader, Packed, TokenBudget
from tests.helpers import ROOT
from tests.kinds import open_kind, tokens_of, write_kind

EXECUTORS = ["inline", "threads", "ray"]


def ids_of(records):
    return [int(record["id"]) for record in records]


@pytest.fixture(params=["tfrecord", "parquet"])
def stored(request, tmp_path):
    """Parquet's shards are cached, each by one worker."""
    return open_kind(write_kind(tmp_path / "data", request.param), request.param)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("batching", [None, TokenBudget("tokens", 100)])
def test_it_gets_the_real_records_of_each_step_in_the_workers(stored, executor, batching):
    def collate(records):
        return ids_of(records), [record["tokens"].tolist() for record in records], os.getpid()

    options = {"shuffle": True, "shuffle_window": 90, "batching": batching, "rank": 1, "world_size": 2}
    with Loader(stored, 7, collate=collate, workers=2, executor=executor, **options) as loader:
        plain = Loader(stored, 7, workers=0, **options)
        for _ in range(2):
            for (ids, tokens, pid), batch in zip(loader, plain, strict=True):
                real, step = batch.index[batch.mask].tolist(), loader.current
                assert step.index.tolist() == ids == (real or batch.index[:1].tolist())
                assert step.mask.tolist() == [bool(real)] * len(ids) and tokens == list(map(tokens_of, ids))
                assert (step.epoch, step.step, step.global_count) == (
                    batch.epoch,
                    batch.step,
                    batch.global_count,
                )
                assert (pid != os.getpid()) == (executor == "ray")
        assert loader.state_dict() == plain.state_dict()


def test_a_rank_with_nothing_left_gets_one_filler_record(numbered):
    ranks = Loader(numbered(13), 4, collate=ids_of, workers=0).split(3)
    assert [list(rank)[-1] for rank in ranks] == [[12], [0], [1]]
    assert [(r.current.mask.tolist(), r.current.pad, r.current.global_count) for r in ranks] == [
        ([True], 0, 1),
        *[([False], 1, 1)] * 2,
    ]


def test_large_arrays_come_through_shared_memory_and_stay_the_callers(numbered):
    reused = np.zeros((300, 1000), np.int32)

    def collate(records):
        reused[:] = records[0]["id"]
        return {"large": [reused, reused.T], "small": reused[0]}

    with Loader(numbered(60), 2, collate=collate, workers=2) as loader:
        batches = list(loader)
    with open("/proc/self/maps") as maps:
        spans = [
            [int(end, 16) for end in line.split()[0].split("-")] for line in maps if "memfd:shardl" in line
        ]
    for number, batch in enumerate(batches):
        for array in (*batch["large"], batch["small"]):
            assert array.flags.writeable and (array == 2 * number).all()
        assert all(any(start <= each.ctypes.data < end for start, end in spans) for each in batch["large"])


def test_its_results_also_come_through_the_object_store(numbered):
    options = {"workers": 2, "transport": "object_store"}
    with Loader(
        numbered(9), 2, collate=lambda records: np.full(1 << 16, records[0]["id"]), **options
    ) as loader:
        assert [(set(each.tolist()), each.flags.writeable) for each in loader] == [
            ({n}, True) for n in range(0, 9, 2)
        ]


def test_its_draws_differ_by_step_and_not_by_workers(numbered):
    def collate(records, rng, epoch):
        return random.random(), np.random.random(), rng.random(), epoch

    def run(**options):
        with Loader(numbered(40), 4, collate=collate, **options) as loader:
            return list(itertools.islice(loader.forever(), 20))

    expected = run(workers=0)
    assert len(np.unique(np.array(expected)[:, :3])) == 60 and run(workers=3) == expected
    assert [each[3] for each in expected] == [0] * 10 + [1] * 10


@pytest.mark.parametrize("executor", EXECUTORS)
def test_its_exception_comes_at_its_step_and_is_never_skipped(stored, executor):
    seen = []
    options = {"workers": 2, "executor": executor, "on_error": "skip"}
    with Loader(stored, 10, collate=lambda records: 1 // (ids_of(records)[0] - 70), **options) as loader:
        with pytest.raises(DataError, match=r"(?s)batch that starts with this record.*ZeroDivisionError"):
            seen.extend(loader)
        assert len(seen) == 7 and loader.state_dict()["consumed"] == 70


@pytest.mark.parametrize("executor", ["inline", "ray"])
@pytest.mark.parametrize(
    ("options", "expected", "masks"),
    [
        ({"on_error": "skip"}, [[0, 2], [6], [6, 7, 8]], [[True] * 2, [False], [True] * 3]),
        ({"on_error": "replace"}, [[0, 2, 2], [6, 6, 6], [6, 7, 8]], [[True] * 3] * 3),
    ],
)
def test_bad_records_are_left_out_or_replaced(stored, executor, options, expected, masks):
    data = stored.map(lambda record: record | {"x": 1 // (int(record["id"]) not in (1, 3, 4, 5))})
    with Loader(data, 3, collate=ids_of, workers=2, executor=executor, **options) as loader:
        found = [(ids, loader.current) for ids in itertools.islice(loader, 3)]
        assert [entry["index"] for entry in loader.stats()["skipped"]] == [1, 3, 4, 5]
    assert [ids for ids, _ in found] == [step.index.tolist() for _, step in found] == expected
    assert [step.mask.tolist() for _, step in found] == masks


def test_a_bad_record_raises_at_its_step(stored):
    data, seen = stored.map(lambda record: record | {"x": 1 // (int(record["id"]) != 47)}), []
    with Loader(data, 5, collate=ids_of, workers=2) as loader, pytest.raises(DataError, match="ZeroDivision"):
        seen.extend(loader)
    assert len(seen) == 9


def test_an_item_that_crashes_its_worker_is_skipped():
    class Crashing:
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return os.abort() if index == 5 else index

    with Loader(Dataset.from_indexable(Crashing()), 4, collate=list, workers=2, on_error="skip") as loader:
        assert list(loader) == [[0, 1, 2, 3], [4, 6, 7], [8, 9, 10, 11]]


def test_a_pickled_loader_keeps_its_function(numbered):
    assert list(pickle.loads(pickle.dumps(Loader(numbered(3), 2, collate=ids_of, workers=0)))) == [
        [0, 1],
        [2],
    ]


@pytest.mark.parametrize(
    "options", [{"output": "torch"}, {"batching": Packed("tokens", 8)}, {"collate": ROOT}]
)
def test_what_does_not_go_with_it_is_refused(numbered, options):
    with pytest.raises(ConfigError, match="collate"):
        Loader(numbered(3), 2, **{"collate": list} | options)
