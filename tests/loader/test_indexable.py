"""`Dataset.from_indexable`, and records that hold any value."""

import collections
import dataclasses
import os
import pickle
import random
import threading

import numpy as np
import pytest

from loader import Buckets, ConfigError, DataError, Dataset, Field, Loader, StateError
from tests.helpers import digests, python_command, run
from tests.internals import await_workers

EXECUTORS = ["inline", "threads", "ray"]

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Note:
    text: str


class Made:
    def __init__(self, make, count=50):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def first_batch(data, size=3, **options):
    with Loader(data, size, **{"workers": 0} | options) as loader:
        return next(iter(loader))


@pytest.mark.parametrize(
    ("make", "fields"),
    [
        (lambda n: {"a": n, "b": [n] * n}, {"a": [0, 1, 2], "b": [[0, 0], [1, 0], [2, 2]]}),
        (lambda n: (np.full(2, n), str(n)), {"0": [[0, 0], [1, 1], [2, 2]], "1": ["0", "1", "2"]}),
        (lambda n: Point(n, -n), {"x": [0, 1, 2], "y": [0, -1, -2]}),
        (lambda n: n / 2, {"data": [0, 0.5, 1]}),
        (lambda n: {n: "a"}, {"data": [{0: "a"}, {1: "a"}, {2: "a"}]}),
    ],
)
def test_an_item_comes_as_it_is_and_a_batch_has_its_parts_as_fields(make, fields):
    data = Dataset.from_indexable(Made(make))
    assert repr(data[2]) == repr(make(2)) and repr(data[:2]) == repr([make(0), make(1)])
    assert {name: np.asarray(value).tolist() for name, value in first_batch(data).items()} == fields


@pytest.mark.parametrize("executor", EXECUTORS)
def test_records_may_hold_any_picklable_value_and_classes_come_back_as_themselves(executor):
    class Local:
        def __init__(self, n):
            self.n = n

    def record(n):
        return {
            "pair": ("a", n),
            "tree": {"in": {"n": n}},
            "note": Note(str(n)),
            "local": Local(n),
            "set": {n},
        }

    def check(record):
        assert isinstance(record["local"], Local) and isinstance(record["note"], Note)
        return record

    for data in (
        Dataset.from_indexable(Made(record)),
        Dataset.from_arrays([0, 1]).map(lambda r: record(int(r["data"]))),
    ):
        batch = first_batch(data.map(check).map(dict), 2, workers=2, executor=executor)
        assert (batch["pair"], batch["set"]) == ([("a", 0), ("a", 1)], [{0}, {1}])
        assert (batch["tree"][1], batch["note"][1]) == ({"in": {"n": 1}}, Note("1"))
        assert type(batch["local"][1]) is Local and batch["local"][1].n == 1


def test_a_declared_object_keeps_its_tuples_and_none():
    fields = {"box": Field(dtype=object), "rare": Field(dtype=object, default="none")}
    data = Dataset.from_arrays([0, 1]).map(
        lambda r: {"box": (1, 2) if r["data"] else None, "rare": None}, fields=fields
    )
    assert dict(first_batch(data, 2)) == {"box": [None, (1, 2)], "rare": ["none", "none"]}


def test_maps_and_filters_get_items_as_they_are_through_subsets_and_concatenations():
    notes, points = (
        Dataset.from_indexable(Made(make, 6)) for make in (lambda n: Note("x" * n), lambda n: Point(n, n))
    )
    data = Dataset.concat(notes.filter(lambda note: len(note.text) > 3), points.select([5]))
    assert list(data) == [Note("xxxx"), Note("xxxxx"), Point(5, 5)]
    assert len(data.filter(lambda item: isinstance(item, Note))) == 2
    names = data.map(lambda item: {"kind": type(item).__name__})
    assert first_batch(names)["kind"] == ["Note", "Note", "Point"]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_getitems_is_used_and_a_bad_item_among_them_is_named(executor):
    class Many(Made):
        def __getitems__(self, indices):
            return [{"n": 1 // (index - 40), "among": len(indices)} for index in indices]

    data, seen = Dataset.from_indexable(Many(None, 1000), fields={"among": Field(dtype="int64")}), []
    with Loader(data, 10, workers=1, executor=executor) as loader, pytest.raises(DataError) as caught:
        seen.extend(loader)
    assert len(seen) == 4 and seen[0]["among"].min() >= 10
    assert str(caught.value).startswith("record 40: Many raised ZeroDivisionError")


@pytest.mark.parametrize("has_many", [False, True])
def test_draws_from_any_generator_differ_by_item_and_epoch_and_not_by_workers(has_many):
    class Noisy:
        def __init__(self):
            self.transforms = [{"rng": np.random.default_rng()}, random.Random(), np.random.RandomState()]

        def __len__(self):
            return 40

        def __getitem__(self, index):
            own, python, old = self.transforms
            return np.array(
                [random.random(), np.random.rand(), own["rng"].random(), python.random(), old.rand()]
            )

        __getitems__ = (lambda self, indices: [self[index] for index in indices]) if has_many else None

    data = Dataset.from_indexable(Noisy())
    alone = Loader(data, 40, workers=0)
    expected = np.stack([batch["data"] for _ in range(2) for batch in alone])
    assert len(np.unique(expected)) == expected.size
    with Loader(data, 8, shuffle=True, workers=3) as loader:
        for epoch in range(2):
            assert all((batch["data"] == expected[epoch, batch.index]).all() for batch in loader)


def test_large_arrays_reach_a_node_once_and_a_workers_writes_stay_its_own():
    values = np.arange(8 << 20, dtype=np.float32).reshape(64, -1)

    def item(index):
        values[index, 1] = -1
        mapped = next(line for line in open("/proc/self/maps") if "shardloader-arrays" in line)  # noqa: SIM115
        return {
            "first": values[index, 0],
            "inode": int(mapped.split()[4]),
            "mode": mapped.split()[1],
            "pid": os.getpid(),
        }

    with Loader(Dataset.from_indexable(Made(item, 64)), 1, workers=2) as loader:
        await_workers(loader)
        batches = [batch for _ in range(20) for batch in loader]
    assert [batch["first"][0] for batch in batches[:64]] == values[:, 0].tolist()
    assert len({int(batch["pid"][0]) for batch in batches}) == 2
    assert len({(int(batch["inode"][0]), batch["mode"][0]) for batch in batches}) == 1
    assert batches[0]["mode"] == ["rw-p"] and (values[:, 1] > 0).all()


def test_a_mapped_array_goes_by_its_path(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(1 << 20).reshape(-1, 8))
    view = np.load(tmp_path / "x.npy", mmap_mode="r")[100::-3, 2:]
    pickled = pickle.dumps(Dataset.from_indexable(view))
    assert len(pickled) < 10_000
    assert np.array_equal(pickle.loads(pickled)[:], view)


def test_what_cannot_be_pickled_is_named_and_still_runs_here(tmp_path):
    class Lines:
        def __init__(self):
            self.files = {"main": open(tmp_path / "bytes", "rb", buffering=0)}  # noqa: SIM115

        def __len__(self):
            return 256

        def __getitem__(self, index):
            self.files["main"].seek(index)
            threading.Event().wait(0.0002)
            return self.files["main"].read(1)[0]

    (tmp_path / "bytes").write_bytes(bytes(range(256)))
    data = Dataset.from_indexable(lines := Lines())
    with lines.files["main"], Loader(data, 4, executor="threads", workers=4) as loader:
        assert [value for batch in loader for value in batch["data"]] == list(range(256))
    with pytest.raises(ConfigError, match=r"Lines.files\['main'\] is of type io.FileIO.*__getstate__"):
        first_batch(data, workers=1)


def test_a_version_guards_states_and_lets_lengths_be_cached():
    def loader(make, version, **options):
        return Loader(Dataset.from_indexable(Made(make), version=version), 5, workers=0, **options)

    state = loader(int, 1).state_dict()
    loader(int, 1).load_state_dict(state)
    with pytest.raises(StateError, match="another version"):
        loader(int, 2).load_state_dict(state)
    with pytest.raises(ConfigError, match="from_indexable"):
        len(loader(lambda n: [1] * n, None, batching=Buckets("data")))
    for make, longest in ((lambda n: [1] * n, 49), (lambda n: [1] * (n // 2), 24)):
        assert loader(make, 1, batching=Buckets("data")).default_bucket_key == longest


@pytest.mark.parametrize("given", [iter([1]), {1}, "data/*.tfrecord", 3])
def test_what_cannot_be_indexed_is_refused(given):
    with pytest.raises(ConfigError, match=r"__len__ and __getitem__.*Dataset\(files\)"):
        Dataset.from_indexable(given)


def test_a_live_hugging_face_dataset_is_read_with_its_transform(tmp_path):
    datasets = pytest.importorskip("datasets")
    table = {"ids": [[n] * (n % 5) for n in range(90)], "meta": [{"n": n} for n in range(90)]}
    datasets.Dataset.from_dict(table).save_to_disk(tmp_path)
    live = datasets.load_from_disk(str(tmp_path)).shuffle(seed=1).select(range(70))
    live = live.with_transform(lambda rows: rows | {"size": list(map(len, rows["ids"]))})
    data = Dataset.from_indexable(live)
    assert list(data) == list(live)
    with Loader(data, 16, shuffle=True, workers=2) as loader:
        assert digests(loader) == digests(Loader(data, 16, shuffle=True, workers=0))
    assert first_batch(data)["meta"] == live[:3]["meta"]


def test_cached_lengths_are_found_whichever_libraries_are_imported(tmp_path):
    pytest.importorskip("torch")
    script = """
        from loader import Buckets, Dataset, Loader
        data = Dataset.from_indexable([{"tokens": [1] * n} for n in range(1, 9)], version=1)
        list(Loader(data, 2, batching=Buckets("tokens"), workers=0))
    """
    for imports in ("pass", "import torch, PIL.PngImagePlugin"):
        run(python_command(f"\n        {imports}{script}"), SHARDLOADER_CACHE_DIR=str(tmp_path))
    assert sorted(path.parent.name for path in tmp_path.glob("lengths-*/*")) == ["lengths-v1", "lengths-v2"]
