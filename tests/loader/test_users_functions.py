"""A function does the same with every executor, and is told of what it can't do there."""

import random
import threading
import time
import warnings

import numpy as np
import pytest

from loader import DataError, Dataset, Field, Image, Loader, RandomCrop, WorkerError

EXECUTORS = ["inline", "threads", "ray"]
LABELS = [0] * 5 + [1] * 3 + [2] * 2
WANTED = 0


def values(data, name, **options):
    with Loader(data, 4, **options) as loader:
        return [value for batch in loader for value in batch[name][batch.mask].tolist()]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_function_is_run_as_it_was_when_it_was_given(executor):
    data, parts, scale = Dataset.from_arrays({"label": LABELS}), [], {"by": 10}
    for k in range(3):
        part = data.filter(lambda record: record["label"] == k, version=1)  # noqa: B023
        parts.append(part.map(lambda record: {"x": record["label"] * scale["by"] + k}))  # noqa: B023
    scale["by"] = 0
    assert [values(part, "x", executor=executor) for part in parts] == [[0] * 5, [11] * 3, [22] * 2]
    assert [(len(part), part[0]["x"]) for part in parts] == [(5, 0), (3, 11), (2, 22)]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_snapshots_of_one_class_stay_apart_and_leave_the_users_alone(executor, monkeypatch):
    class Wanted:
        def __call__(self, record):
            return {"x": WANTED}

    data, parts = Dataset.from_arrays([0]), []
    for wanted in (1, 2):
        monkeypatch.setitem(globals(), "WANTED", wanted)
        parts.append(data.map(Wanted))
    assert values(Dataset.concat(parts), "x", executor=executor) == [1, 2]
    monkeypatch.setitem(globals(), "WANTED", 3)
    assert Wanted()({}) == {"x": 3}


@pytest.mark.parametrize("executor", ["inline", "threads"])
def test_a_function_that_cannot_be_pickled_keeps_its_variables_too(executor):
    data, parts, lock = Dataset.from_arrays({"label": LABELS}), [], threading.Lock()
    for k in range(3):
        parts.append(data.filter(lambda record: lock and record["label"] == k))  # noqa: B023
    assert [values(part, "label", executor=executor) for part in parts] == [[0] * 5, [1] * 3, [2] * 2]


@pytest.mark.parametrize(("ids", "dtype"), [([2**63 + 1, 5], "uint64"), ([2**53 + 1, 5.0], "int64")])
def test_a_list_keeps_its_large_integers(ids, dtype):
    data = Dataset.from_arrays([0])
    for fields in (None, {"id": Field(dtype=dtype)}):
        assert data.map(lambda record: {"id": ids}, fields=fields)[0]["id"].tolist() == ids
    assert [int(record["data"]) for record in Dataset.from_arrays(ids)] == ids
    with pytest.raises(DataError, match=f"No one type holds {ids[0]}"):
        data.map(lambda record: {"id": [ids[0], 0.5]})[0]


def test_numbers_in_lists_of_objects_of_one_length_come_as_an_array(tmp_path):
    (path := tmp_path / "data").write_text('{"a": [{"x": 1}, {"x": 2}]}\n' * 9)
    data = Dataset(path).map_batches(lambda rows: {"sum": rows["a.x"].sum(axis=1)})
    assert values(data, "sum", workers=0) == [3] * 9


def test_a_function_that_cannot_be_unpickled_still_runs_here():
    class Odd:
        def __reduce__(self):
            return int, ("no number",)

    odd = Odd()
    assert Dataset.from_arrays([0]).map(lambda record: {"x": bool(odd)})[0] == {"x": True}


def mix_up(rows):
    share = np.random.beta(1, 1)
    return {"x": share * rows["x"] + (1 - share) * np.roll(rows["x"], 1)}


@pytest.mark.parametrize("executor", ["inline", "ray"])
def test_a_batch_function_that_is_given_single_rows_is_warned_of(executor):
    data = Dataset.from_arrays({"x": np.arange(40.0)}).map_batches(mix_up)
    with pytest.warns(UserWarning, match="mix_up with one row at a time.*MixUp.*in the training loop"):
        values(data, "x", executor=executor)


@pytest.mark.parametrize(
    "fn",
    [
        lambda rows, rngs: {"x": rows["x"] + rngs[0].random() * np.roll(rows["x"], 1)},
        lambda rows: {"x": rows["x"] - rows["x"].mean() + rows["x"].max()},
        lambda rows: {"x": [[1] * int(rows["x"].max()) for _ in rows["x"]]},
    ],
)
def test_a_batch_function_whose_rows_depend_on_each_other_is_warned_of(fn):
    with pytest.warns(UserWarning, match="another 'x' alone than among other rows"):
        Dataset.from_arrays({"x": np.arange(40.0)}).map_batches(fn)[0]


def test_functions_that_treat_rows_apart_are_not_warned_of():
    data = Dataset.from_arrays({"x": np.random.default_rng(0).random((40, 300), np.float32)})
    weights = np.random.default_rng(1).normal(size=(300, 300)).astype(np.float32)
    with warnings.catch_warnings(action="error"):
        data.map_batches(lambda rows: {"x": rows["x"] @ weights, "name": ["a"] * len(rows["x"])})[0]
        data.map_batches(lambda rows, rngs: {"x": [rng.random() for rng in rngs]})[0]
        data.map(lambda record: {"x": random.random()})[0]
        assert 0 < len(data.filter(lambda record: random.random() < 0.5)) < 40


def with_image(change):
    pixels = np.random.default_rng(0).integers(256, size=(8, 20, 20, 3), dtype=np.uint8)
    data = Dataset.from_arrays({"image": pixels}, fields={"image": Image("image", RandomCrop(12))})
    mapped = data.map(lambda record, rng: {"image": change(record["image"], rng)})
    return (next(iter(Loader(each, 8, workers=0))) for each in (data, mapped))


@pytest.mark.parametrize(
    "change",
    [
        lambda image, rng: image,
        lambda image, rng: image * rng.uniform(0.8, 1.2) + rng.normal(size=image.shape),
        lambda image, rng: image.transpose(2, 0, 1) / 255,
        lambda image, rng: 255 - image.mean(axis=2),
        lambda image, rng: np.where(np.pad(np.ones((6, 6)), (0, 6))[..., None], -9999.0, image),
    ],
)
def test_an_images_geometry_outlasts_a_map_that_moves_no_pixels(change):
    plain, mapped = with_image(change)
    assert np.array_equal(mapped.crop["image"], plain.crop["image"])


@pytest.mark.parametrize(
    "change",
    [
        lambda image, rng: image[:, ::-1] if rng.random() < 0.4 else image,
        lambda image, rng: np.rot90(image),
        lambda image, rng: image[2:, 2:],
        lambda image, rng: np.roll(image, 3, axis=0),
        lambda image, rng: np.zeros_like(image),
        lambda image, rng: "a name",
    ],
)
def test_an_images_geometry_is_dropped_by_a_map_that_moves_or_replaces_it(change):
    _, mapped = with_image(change)
    assert not (mapped.crop or mapped.scale or mapped.flip)


def sleeping(seconds, *slow):
    def wait(record):
        time.sleep(seconds * (record["id"] in slow))
        return record

    return wait


def test_slow_code_costs_no_workers(numbered):
    class Slow:
        def __init__(self):
            time.sleep(8)  # and a worker that is blocked for 5 s is replaced

        def __call__(self, record):
            return sleeping(8, 99)(record)

    with Loader(numbered(100).map(Slow), 50, workers=1, timeout=30) as loader:
        assert [batch["id"][-1] for batch in loader] == [49, 99]
        assert loader.stats()["replaced"] == []


@pytest.fixture(params=["threads", "ray"])
def executor_at_hand(request, numbered):
    """With its worker started, which a short timeout leaves no time for."""
    values(numbered(4), "id", executor=request.param, workers=1)
    return request.param


def test_each_call_has_all_of_the_timeout(numbered, executor_at_hand):
    data = numbered(4).map(sleeping(1.5, *range(4)))
    assert values(data, "id", executor=executor_at_hand, workers=1, timeout=4) == [0, 1, 2, 3]


def test_a_call_that_outlasts_the_timeout_is_named(numbered, executor_at_hand):
    data, executor = numbered(100).map(sleeping(7, 99)), executor_at_hand
    with pytest.raises(
        WorkerError, match=r"wait is still working on .*part-2, record 66.* timeout is 3. .*raise timeout="
    ):
        values(data, "id", executor=executor, workers=1, timeout=3)
    assert values(data, "id", executor=executor, workers=1, timeout=30)[-1] == 99


def test_a_set_up_that_outlasts_the_timeout_is_named(numbered):
    class Slow:
        def __init__(self):
            time.sleep(2)

        def __call__(self, record):
            return record

    with pytest.raises(WorkerError, match=r"Slow is still being set up after \d s, and timeout is 0.8"):
        values(numbered(4).map(Slow), "id", executor="threads", timeout=0.8)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_each_of_many_classes_is_set_up_once(numbered, tmp_path, executor):
    def counted(number):
        class Counted:
            def __init__(self):
                with open(tmp_path / "made", "a") as log:
                    print(number, file=log)

            def __call__(self, record):
                return record

        return Counted

    mix = Dataset.mix([numbered(40).map(counted(number)) for number in range(20)])
    assert len(values(mix, "id", executor=executor, workers=int(executor != "inline"))) == 800
    assert sorted(map(int, (tmp_path / "made").read_text().split())) == list(range(20))
