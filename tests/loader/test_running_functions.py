"""How users' functions are run: seeding, concurrency, the epoch, the probe, output and memory."""

import logging
import os
import random
import sys
import threading
import traceback
import warnings

import numpy as np
import pytest

from loader import CenterCrop, ConfigError, DataError, Dataset, Field, Image, Loader
from tests.helpers import eventually

EXECUTORS = ["inline", "threads", "ray"]


def numbers(count):
    return Dataset.from_arrays({"id": np.arange(count), "row": np.zeros((count, 2))})


def values(data, name, size=16, **options):
    with Loader(data, size, **{"workers": 0} | options) as loader:
        return [value for batch in loader for value in batch[name][batch.mask].tolist()]


def seldom(record):
    n = int(record["id"])
    record["row"] += 1  # which must not show when a group is run again
    return {
        "x": record["row"][0] + (n % 97 == 50 and random.random()) + (n % 301 == 300 and np.random.rand())
    }


def restoring(record):
    state = random.getstate()
    drawn = random.random()
    random.setstate(state)
    return {"x": drawn}


@pytest.mark.parametrize("function", [seldom, restoring])
def test_a_function_that_hides_its_draws_gets_those_of_a_record_alone(function):
    alone = [numbers(700).map(function)[n]["x"] for n in (0, 50, 147, 300, 601, 699)]
    found = values(numbers(700).map(function), "x", 700)
    assert [found[n] for n in (0, 50, 147, 300, 601, 699)] == alone and len(set(alone)) >= 5


def test_a_function_may_fill_the_same_memory_again():
    row, tokens = np.zeros(2), []

    def one(record, out={}):  # noqa: B006
        row[:], tokens[:] = record["id"], [int(record["id"])]
        out.update(row=row, tokens=tokens)
        return out

    def many(rows, block=np.zeros((1024, 2))):  # noqa: B008
        block[: len(rows["row"])] = rows["row"]
        return rows | {"row": block[: len(rows["row"])]}

    (batch,) = Loader(numbers(3000).map(one).map_batches(many), 3000, workers=0)
    assert batch["row"][:, 1].tolist() == batch["tokens"][:, 0].tolist() == list(range(3000))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_concurrency_overlaps_calls_and_changes_no_bytes(executor):
    class Waiting:
        """No call returns until eight have overlapped."""

        def __init__(self):
            self.running, self.full = set(), threading.Event()

        def __call__(self, record, rng):
            self.running.add(int(record["id"]))
            if len(self.running) >= 8:
                self.full.set()
            has_overlapped = self.full.wait(20)
            self.running.discard(int(record["id"]))
            return {"x": rng.random() * has_overlapped / (int(record["id"]) != 41)}

    options = {"workers": 1, "executor": executor, "on_error": "skip"}
    expected = values(numbers(99).map(lambda record, rng: {"x": rng.random()}), "x")
    with Loader(numbers(99).map(Waiting, concurrency=8), 2, **options) as loader:
        assert [x for batch in loader for x in batch["x"][batch.mask]] == expected[:41] + expected[42:]


def test_a_concurrent_function_that_draws_globally_gets_the_same_draws_or_is_refused():
    data, expected = numbers(400).map(seldom, concurrency=4), values(numbers(400).map(seldom), "x")
    for workers in (0, 2):
        with pytest.warns(UserWarning, match="seldom drew from a global generator.*one at a time"):
            assert values(data, "x", workers=workers) == expected
    with pytest.raises(ConfigError, match="global generator"):
        values(data, "x", workers=1, executor="threads")


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_function_learns_the_epoch_if_it_asks(executor):
    data = numbers(5).map(lambda record, epoch, rng: {"a": epoch, "drew": rng.random() < 1})
    data = data.map_batches(lambda rows, *, epoch: rows | {"b": rows["a"] * 0 + epoch})
    data = data.map(lambda record, epoch=-1: record | {"own": epoch})
    mix = Dataset.mix([data, data], [1, 3], until="all_exhausted")
    with Loader(mix, 3, last_batch="roll_over", workers=1, executor=executor) as loader:
        for batch in (batch for _ in range(3) for batch in loader):
            assert {*batch["a"], *batch["b"]} == {batch.epoch} and set(batch["own"]) == {-1}


@pytest.mark.parametrize(
    ("fields", "trials"),
    [
        ({"x": Field(dtype="int8", shape=(2,)), "y": Field(dtype=str)}, 2),
        ({"x": Field(dtype="int8"), "y": Field(dtype=str)}, 32),
        ({"x": Field(dtype="int8", shape=(2,))}, 32),
    ],
)
def test_with_every_field_declared_it_is_tried_on_two_records(tmp_path, fields, trials):
    def noted(record):
        (tmp_path / str(record["id"])).touch()
        return {"x": np.ones(2), "y": "a"}

    assert list(numbers(1000).map(noted, fields=fields).schema) == ["x", "y"]
    assert len(list(tmp_path.iterdir())) == trials


@pytest.mark.parametrize("executor", ["inline", "threads"])
def test_in_this_process_a_failure_keeps_the_users_exception_and_frame(executor):
    def failing(record):
        local = int(record["id"])
        return {"x": 1 // (local - 500)}

    with pytest.raises(DataError) as caught:
        values(numbers(1000).map(failing), "x", workers=1, executor=executor)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    *_, (frame, _) = traceback.walk_tb(caught.value.__traceback__)  # where pdb.pm() stops
    assert frame.f_locals["local"] == 500


def test_prints_logs_and_warnings_reach_the_trainer_from_the_workers(capsys):
    class OwnWarning(FutureWarning):
        pass

    def talking(record):
        if record["id"] == 500:
            print("to stdout é")
            print("to stderr", file=sys.stderr)
            logging.getLogger("user").warning("to a log")
            warnings.warn("a warning", OwnWarning, stacklevel=1)
        return record

    with pytest.warns(FutureWarning, match="a warning") as caught:
        values(numbers(1000).map(talking), "id", workers=2)
    printed = capsys.readouterr()
    assert (
        set(printed.out.splitlines()) == {"to stdout é"}
        and "to stderr\n" in printed.err
        and "to a log" in printed.err
    )
    assert caught[0].filename == __file__


def test_a_worker_whose_memory_keeps_growing_is_replaced(monkeypatch):
    def leaking(record, kept=[]):  # noqa: B006
        kept.append(np.ones(1 << 17))
        threading.Event().wait(0.01)
        return record | {"pid": os.getpid()}

    def hungry(record, kept=[]):  # noqa: B006
        kept[:] = kept or [np.ones(1 << 25)]
        threading.Event().wait(0.01)
        return record

    monkeypatch.setenv("SHARDLOADER_MAX_WORKER_GROWTH", "100MB")
    with Loader(numbers(300).map(hungry), 10, workers=1) as loader:
        list(loader)
        assert loader.stats()["replaced"] == []
    with Loader(numbers(500).map(leaking), 10, workers=1) as loader:
        batches = list(loader)
        assert "kept growing" in eventually(lambda: loader.stats()["replaced"])[0]["reason"]
    assert np.concatenate([batch["id"] for batch in batches]).tolist() == list(range(500))
    assert len({batch["pid"][0] for batch in batches}) > 1


def test_slices_and_columns_are_read_here(mixed):
    assert [record["id"] for record in mixed[:3]] == [0, 1, 2] and mixed[5:5] == []
    assert [record["id"] for record in mixed[:-8:-3]] == [1107, 1104, 1101]
    assert mixed.column("id").tolist() == list(range(1108)) and mixed.column("image").shape == (
        1108,
        16,
        16,
        8,
    )
    assert mixed.column("name") == [record["name"] for record in mixed]
    assert numbers(3).map(lambda record: {"x": record["id"] or None}).column("x") == [None, 1, 2]
    with pytest.raises(ConfigError, match=r"data.column\('id'\)"):
        mixed["id"]
    with pytest.raises(ConfigError, match="Did you mean 'name'"):
        mixed.column("names")


def test_a_column_is_read_without_the_other_fields():
    data = Dataset.from_arrays(
        {"image": [b"no image"] * 2, "label": [4, 5]},
        fields={"image": Image("image", CenterCrop(2)), "label": "label"},
    )
    assert data.column("label").tolist() == [4, 5]
