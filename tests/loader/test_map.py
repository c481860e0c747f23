"""The user's own code in the workers."""

import os
import pickle
import random
import threading
import time

import numpy as np
import pytest

from loader import ConfigError, DataError, Field, Loader
from tests.helpers import digests, python_command, run
from tests.internals import paths_of
from tests.kinds import open_kind, write_kind


def joined(loader, name):
    """Each record's value, by its number."""
    pairs = (pair for batch in loader for pair in zip(batch.index[batch.mask], batch[name], strict=False))
    return [np.asarray(value).tolist() for _, value in sorted(pairs, key=lambda pair: pair[0])]


def test_results_take_the_records_place_with_the_declared_shapes_and_padding(numbered):
    def spell(record):
        n = int(record["id"])
        return {"ids": list(range(n)), "grid": np.ones((n, n + 1), np.float32), "word": "é" * n} | (
            {"odd": n} if n % 2 else {}
        )

    fields = {"ids": Field(dtype="int16", pad=-1), "odd": Field(default=-1)}
    data = (
        numbered(3)
        .map(spell, fields=fields)
        .map(lambda record: record | {"size": len(record["word"])}, fields=fields)
    )
    (batch,) = Loader(pickle.loads(pickle.dumps(data)), 3, workers=0)
    assert (batch["ids"].dtype, batch["ids"].tolist()) == (np.int16, [[-1, -1], [0, -1], [0, 1]])
    assert (batch["grid"].shape, batch.lengths["grid"].tolist()) == ((3, 2, 3), [[0, 1], [1, 2], [2, 3]])
    assert (batch["word"], batch["odd"].tolist(), batch["size"].tolist()) == (
        ["", "é", "éé"],
        [-1, 1, -1],
        [0, 1, 2],
    )
    assert "id" not in batch and data[2]["word"] == "éé"


def draw(record, rng):
    return {"draws": [rng.random(), random.random(), np.random.random()]}


def draw_many(rows, rngs):
    count = len(rows["id"])
    return {
        "draws": np.stack(
            [[r.random() for r in rngs], [random.random() for _ in rngs], np.random.random(count)], 1
        )
    }


@pytest.mark.parametrize("mapped", [lambda data: data.map(draw), lambda data: data.map_batches(draw_many)])
@pytest.mark.filterwarnings("ignore:map_batches calls draw_many with one row")
def test_draws_differ_by_record_and_epoch_and_not_by_workers(numbered, mapped):
    data = mapped(numbered(60))
    random.seed(1), np.random.seed(1)
    alone = Loader(data, 60, workers=0)
    expected = [joined(alone, "draws") for _ in range(2)]
    assert len(np.unique(expected)) == 2 * 60 * 3
    assert (random.random(), np.random.random()) == (
        random.Random(1).random(),
        np.random.RandomState(1).random(),
    )
    for workers, batch_size in ((1, 7), (3, 16)):
        with Loader(data, batch_size, shuffle=True, workers=workers) as loader:
            assert [joined(loader, "draws") for _ in range(2)] == expected


def test_a_global_generator_is_seeded_however_the_function_holds_it(numbered):
    draws = (random.random, np.random.random_sample)  # as `from random import random` gives them
    data = numbered(5).map(lambda record: {"x": [draw() for draw in draws]})
    sent = pickle.loads(pickle.dumps(data))
    assert joined(Loader(sent, 2, workers=0), "x") == joined(Loader(data, 2, workers=0), "x")


def test_torchs_generator_is_seeded_even_if_the_function_is_the_first_to_import_it(numbered):
    torch = pytest.importorskip("torch")

    def noise(record):
        import torch

        return {"x": torch.rand(2)}

    data, state = numbered(9).map(noise), torch.get_rng_state()
    expected = joined(Loader(data, 9, workers=0), "x")
    assert len(np.unique(expected)) == 18 and torch.equal(torch.get_rng_state(), state)
    with Loader(data, 2, workers=2) as loader:
        assert joined(loader, "x") == expected


def test_a_batch_function_gets_many_rows_unpadded(tmp_path):
    def count(rows):
        (tmp_path / "size").write_text(str(len(rows["id"])))
        return {"double": rows["id"] * 2, "ends": [tokens[-2:] for tokens in rows["tokens"]]}

    plain = open_kind(write_kind(tmp_path / "data", "parquet"), "parquet")
    data = plain.map_batches(count)
    (batch,) = Loader(data, 300, workers=0)
    assert (tmp_path / "size").read_text() == "300" and batch["double"].tolist() == list(range(0, 600, 2))
    assert batch.lengths["ends"].tolist() == [min(len(record["tokens"]), 2) for record in plain]
    options = {"shuffle": True, "shuffle_window": 50}
    with Loader(data, 16, workers=2, **options) as loader:
        assert digests(loader) == digests(Loader(data, 16, workers=0, **options))


def test_a_class_is_set_up_once_in_each_worker(numbered, tmp_path):
    class Costly:
        def __init__(self):
            self.lock = threading.Lock()
            with open(tmp_path / "made", "a") as log:
                print(os.getpid(), file=log)

        def __call__(self, record):
            return {"next": record["id"] + 1}

    with Loader(numbered(200).map(Costly), 5, workers=2) as loader:
        assert joined(loader, "next") == joined(loader, "next") == list(range(1, 201))
    pids = (tmp_path / "made").read_text().split()
    assert len(set(pids)) == len(pids) <= 2 and str(os.getpid()) not in pids


def test_functions_from_modules_that_the_workers_cannot_import_work(numbered, tmp_path):
    with Loader(numbered(5), 5, workers=2) as running:  # so that the workers predate the modules
        next(iter(running))
        (tmp_path / "mine").mkdir()
        (tmp_path / "mine/__init__.py").write_text("")
        (tmp_path / "mine/scale.py").write_text("FACTOR = 3\ndef times(n): return n * FACTOR")
        (tmp_path / "steps.py").write_text(
            "from mine import scale\ndef step(r): return {'n': scale.times(r['id'])}"
        )
        script = """
            import shutil, sys, steps
            from loader import Dataset, Loader

            shutil.rmtree("mine")
            extra = 1
            data = Dataset(sys.argv[1:]).map(steps.step).map(lambda record: {"n": record["n"] + extra})
            print(next(iter(Loader(data, 5, workers=2)))["n"].tolist())
        """
        assert run(python_command(script, *paths_of(numbered(5))), cwd=tmp_path) == "[1, 4, 7, 10, 13]\n"


def fail_on_7(record):
    return {"inverse": 1 / (int(record["id"]) - 7)}


@pytest.mark.parametrize(
    "mapped",
    [
        lambda data: data.map(fail_on_7),
        lambda data: data.map_batches(
            lambda rows: {"inverse": [fail_on_7({"id": n})["inverse"] for n in rows["id"]]}
        ),
    ],
)
def test_an_exception_shows_the_record_and_the_users_traceback(numbered, mapped):
    data, seen = mapped(numbered(12)), []
    with Loader(data, 3, workers=2) as loader, pytest.raises(DataError) as caught:
        seen.extend(loader)
    assert len(seen) == 2 and "part-2, record 3" in str(caught.value)
    assert 'in fail_on_7\n    return {"inverse": 1 /' in str(caught.value) and "workers/" not in str(
        caught.value
    )
    assert str(caught.value).endswith("ZeroDivisionError: division by zero")
    (batch,) = Loader(data, 12, workers=0, on_error="skip")
    assert np.flatnonzero(~batch.mask).tolist() == [7] and batch["inverse"][8] == 1


def test_a_failure_of_the_network_is_retried_and_never_skipped(numbered, tmp_path):
    (failures := tmp_path / "failures").write_text("2")

    def fetch(record):
        if record["id"] == 2 and (left := int(failures.read_text())):
            failures.write_text(str(left - 1))
            raise ConnectionResetError
        return record

    data = numbered(1000).map(fetch)
    assert joined(Loader(data, 100, workers=0, on_error="skip"), "id") == list(range(1000))
    assert failures.read_text() == "0"
    failures.write_text("1000000")
    with pytest.raises(DataError, match=r"record 1, .*ConnectionResetError"):
        list(Loader(data, 100, workers=0, on_error="skip", timeout=1))


def test_a_record_that_aborts_the_process_is_named_and_its_neighbours_arrive(numbered):
    """Record 0 is also among those that the schema is found from."""
    data = numbered(40).map(lambda record: os.abort() if record["id"] == 0 else record)
    with Loader(data, 8, workers=2, on_error="skip") as loader:
        assert joined(loader, "id")[7:] == list(range(8, 40))
        (skipped,) = loader.stats()["skipped"]
    assert skipped["index"] == 0 and "SIGABRT" in skipped["problem"]


def test_results_a_hundred_times_their_records_stay_within_the_budget(numbered, tmp_path):
    def enlarge(record):
        (tmp_path / str(record["id"])).touch()
        return {"big": np.zeros(1 << 20, np.uint8)}

    with Loader(numbered(2000).map(enlarge), 2, workers=2, prefetch="32MiB") as loader:
        loader._session.prepare()
        probed, batches = set(os.listdir(tmp_path)), iter(loader)
        for _ in range(30):
            next(batches)
        time.sleep(2)  # for prefetching to go as far as it will
        assert len(set(os.listdir(tmp_path)) - probed) - 60 <= 32


@pytest.mark.parametrize(
    ("fn", "problem"),
    [
        (lambda record: None, "gave None. Return a dict"),
        (
            lambda record: {"a": {"b": 1} if record["id"] == 2 else 1},
            r"field 'a': from <lambda>, it is {'b': 1}. Give a number.*Field\(dtype=object\)",
        ),
        (lambda record: {"a": threading.Lock()}, "field 'a': .* can't be pickled"),
        (lambda record: {"a": 1} | ({"b": 1} if record["id"] == 2 else {}), "record 1, .*'b': wasn't among"),
        (lambda record: {"a": 0.5 if record["id"] == 2 else 1}, "0.5 does not fit in int64"),
        (
            lambda record: {"a": np.ones(1 + (record["id"] == 2))},
            r"has shape \(2,\), not \(1,\).*shape=\(None,\)",
        ),
        (lambda record: {"a": "x" if record["id"] == 2 else 1}, "is str, but the schema has int64"),
    ],
)
def test_a_result_that_does_not_fit_is_explained(numbered, fn, problem):
    with pytest.raises(DataError, match=problem):
        list(Loader(numbered(1000).map(fn), 10, workers=0))


def test_what_cannot_reach_the_workers_is_explained_and_still_runs_here(numbered):
    lock = threading.Lock()
    data = numbered(3).map(lambda record: {"is_locked": lock.locked()})
    assert data[0] == {"is_locked": False}
    with (
        Loader(data, 3, workers=2) as loader,
        pytest.raises(ConfigError, match=r"can't be sent.*Give a class"),
    ):
        list(loader)
    with pytest.raises(DataError, match="Give a value for each row"):
        numbered(3).map_batches(lambda rows: {"mean": rows["id"].mean()})[0]
