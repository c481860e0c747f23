"""A dataset pickles as versioned plain data, so that our classes are free to move."""

import copy
import io
import operator
import os
import pickle

import numpy as np
import pytest

import loader
from loader import DataError, Dataset, Loader, StateError
from loader.datasets import pickles
from tests.fixtures import record_datasets as recorded
from tests.helpers import digests, python_command, run
from tests.kinds import WRITERS, write_kind
from workers.codecs.images.function import Function
from workers.codecs.images.image import IMAGE_OPS
from workers.functions.code import Code
from workers.io.stores.base import Url
from workers.io.stores.filesystems import ArrowStore, FsspecStore
from workers.io.stores.http import HttpStore
from workers.io.stores.hub import HubStore
from workers.io.stores.s3 import S3Store
from workers.ops import OPS

PUBLIC = {
    getattr(loader, name)
    for name in ("Audio", "Boxes", "Dataset", "Field", "File", "Image", "Video", *IMAGE_OPS)
}
MAY_BE_NAMED = PUBLIC | {
    pickles.rebuild,
    Function,
    Code,
    Url,
    ArrowStore,
    FsspecStore,
    HttpStore,
    HubStore,
    S3Store,
}
STEPS = 3


class Inspector(pickle.Unpickler):
    """Loads a pickle, and notes what of ours it names and what it asks `rebuild` for."""

    def __init__(self, pickled):
        super().__init__(io.BytesIO(pickled))
        self.ours, self.rebuilt = set(), set()
        self.load()

    def find_class(self, module, name):
        found = super().find_class(module, name)
        if module.partition(".")[0] in ("loader", "workers", "_shardloader_native"):
            self.ours.add(found)
        return self._rebuild if found is pickles.rebuild else found

    def _rebuild(self, version, name, arguments):
        self.rebuilt.add(name)
        return pickles.rebuild(version, name, arguments)


def first_batches(data, options):
    return recorded.digests(Loader(data, **options).forever(), STEPS)


def again(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """For each kind of dataset: itself, its loader's options, its first batches, and its two pickles."""
    with recorded.served_copy(tmp_path_factory.mktemp("pickled") / "data") as where:
        found = {}
        for name, (data, options) in recorded.datasets(where).items():
            new, batches = pickle.dumps(data), first_batches(data, options)
            assert next(iter(data))
            found[name] = (data, options, batches, {"new": new, "used": pickle.dumps(data)})
        yield found


@pytest.mark.parametrize("age", ["new", "used"])
def test_a_pickle_names_only_the_classes_that_never_move(kinds, age):
    for name, (*_, pickled) in kinds.items():
        assert Inspector(pickled[age]).ours - MAY_BE_NAMED == set(), name


def test_every_op_is_in_one_of_those_pickles(kinds):
    rebuilt = {
        name for *_, both in kinds.values() for each in both.values() for name in Inspector(each).rebuilt
    }
    assert set(OPS) - rebuilt == set()


@pytest.mark.parametrize("age", ["new", "used"])
def test_an_unpickled_dataset_gives_the_same_batches(kinds, age):
    for name, (_, options, batches, pickled) in kinds.items():
        assert first_batches(pickle.loads(pickled[age]), options) == batches, name


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_gives_the_same_batches(kinds, duplicate):
    for name, (data, options, batches, _) in kinds.items():
        assert first_batches(duplicate(data), options) == batches, name


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, again])
def test_a_copy_of_an_unread_dataset_outlives_the_original(duplicate):
    data = duplicate(Dataset.from_arrays(np.arange(9)).select([4, 2]).map(lambda r: {"x": -r["data"]}))
    assert [record["x"] for record in again(data)] == [-4, -2]


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol_serves(kinds, protocol):
    for name in ("arrays", "selection", "random map", "mix of subsets"):
        data, options, batches, _ = kinds[name]
        assert first_batches(pickle.loads(pickle.dumps(data, protocol)), options) == batches, name


def test_a_pickle_loads_in_a_process_that_has_imported_nothing(kinds, tmp_path):
    (path := tmp_path / "all.pickle").write_bytes(pickle.dumps([data for data, *_ in kinds.values()]))
    script = "import operator, pickle, sys; loaded = pickle.load(open(sys.argv[1], 'rb')); "
    script += "print(list(map(operator.length_hint, loaded)))"  # which is len, or 0 for a stream
    expected = [operator.length_hint(data) for data, *_ in kinds.values()]
    assert run(python_command(script, path)).strip() == str(expected)


def test_a_later_version_is_refused_with_advice(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(pickles, "VERSION", pickles.VERSION + 1)
        pickled = pickle.dumps(Dataset.from_arrays(np.arange(3)))
    with pytest.raises(StateError, match=r"later release.*Upgrade"):
        pickle.loads(pickled)


def test_an_op_of_a_later_release_is_refused_with_advice():
    pickled = pickle.dumps(Dataset.from_arrays(np.arange(3)).select([0]))
    with pytest.raises(StateError, match=r"later release.*Upgrade"):
        pickle.loads(pickled.replace(b"select", b"sample"))


@pytest.mark.parametrize("use", [repr, len, lambda data: data[0]], ids=["new", "counted", "read"])
def test_subsets_that_are_pickled_together_mix_as_the_originals_do(use, tmp_path):
    def mixed(subsets):
        loader = Loader(Dataset.mix(subsets, [3, 2, 1]), 8, shuffle=True, shuffle_window=30, workers=0)
        return digests(loader), loader.state_dict()

    data = Dataset(write_kind(tmp_path, "parquet", counts=[20] * 6))
    subsets = [data.select(slice(0, None, 2)), data.split([0.5, 0.5])[1], data.filter(lambda r: r["id"] % 3)]
    use(subsets[0])
    assert mixed(again(subsets)) == mixed(subsets)


def counted_filter(data, log):
    def is_odd(record):
        with open(log, "a") as file:
            file.write(".")
        return record["id"] % 2

    log.write_text("")
    return data.filter(is_odd)


def test_datasets_that_are_pickled_together_run_a_filter_that_they_share_once(tmp_path):
    def calls(duplicate):
        odd = counted_filter(Dataset.from_arrays({"id": np.arange(100)}), tmp_path / "log")
        assert list(map(len, duplicate(odd.split([0.8, 0.2])))) == [40, 10]
        return len((tmp_path / "log").read_text())

    assert 100 <= calls(again) == calls(list) < 200


def test_arrays_that_datasets_share_are_pickled_once():
    data = Dataset.from_arrays(values := np.arange(100_000))
    assert len(pickle.dumps([data.select([n]) for n in range(5)])) < 1.1 * values.nbytes


@pytest.mark.parametrize("duplicate", [again, copy.copy, copy.deepcopy])
def test_a_filter_that_has_been_counted_is_not_run_again(duplicate, tmp_path):
    odd = counted_filter(Dataset(write_kind(tmp_path / "data", "jsonl")), log := tmp_path / "log")
    made_before = Dataset.mix([odd.map(lambda record: record)])
    assert len(odd) == 150 and log.read_text()
    log.write_text("")
    for data in (duplicate(odd), duplicate(duplicate(made_before))):
        assert [record["id"] for record in data] == list(range(1, 300, 2))
    assert log.read_text() == ""


@pytest.mark.parametrize("kind", ["tfrecord", "tfrecord.gz", "parquet", "jsonl", "npy"])
def test_a_used_dataset_notices_that_its_file_has_changed(kind, tmp_path):
    (path := tmp_path / f"part.{kind}").write_bytes(WRITERS[kind](range(20)))
    data = Dataset(path)
    assert data[0]
    pickled = pickle.dumps(data)
    (new := tmp_path / "new").write_bytes(WRITERS[kind](range(30, 55)))
    os.replace(new, path)
    with pytest.raises(DataError, match=f"part.{kind}.*changed"):
        list(Loader(pickle.loads(pickled), 4, workers=0))


def test_an_unread_dataset_reads_its_files_as_they_are_when_it_is_used(tmp_path):
    (path := tmp_path / "part.jsonl").write_bytes(WRITERS["jsonl"](range(20)))
    pickled = pickle.dumps(Dataset(path))
    path.write_bytes(WRITERS["jsonl"](range(30, 33)))
    assert [record["id"] for record in pickle.loads(pickled)] == [30, 31, 32]
