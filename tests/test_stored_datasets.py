"""Every kind of dataset and value, as releases stored it. fixtures/record_datasets.py says how."""

import json
import pickle
import shutil
import sys

import pytest

from loader import Loader
from tests.fixtures import record_datasets as recorded
from tests.fixtures.record import HERE
from tests.fixtures.record_datasets import STEPS_AFTER, STEPS_BEFORE, datasets, digest, digests
from tests.helpers import python_command, run

RELEASES = sorted(HERE.glob("releases/*/datasets"))
FACTS = {release: json.loads((release / "batches.json").read_text()) for release in RELEASES}
PICKLES = {release: pickle.loads((release / "pickles.pickle").read_bytes()) for release in RELEASES}

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)
each_dataset = pytest.mark.parametrize(
    ("release", "name"),
    [pytest.param(each, name, id=f"{each.parent.name}-{name}") for each in RELEASES for name in FACTS[each]],
)


@pytest.fixture(scope="module")
def where(tmp_path_factory):
    with recorded.served_copy(tmp_path_factory.mktemp("stored") / "data") as site:
        yield site


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def stored(where, release, name, kind):
    if name in recorded.NEED_PYTHON_3_11 and sys.version_info[:2] != (3, 11):
        pytest.skip("it holds another Python's bytecode")
    return where.loads(PICKLES[release][name][kind])


def rest_of_loop(loader):
    """An unpickled loader goes on from its state, since a new loop would start the next epoch."""
    loader.load_state_dict(loader.state_dict())
    return digests(loader.forever(), STEPS_AFTER)


@each_dataset
def test_the_batches_and_the_state_are_the_same(release, name, where):
    (data, options), facts = datasets(where)[name], FACTS[release][name]
    loader = Loader(data, **options)
    assert digests(loader.forever(), STEPS_BEFORE) == facts["before"]
    state = loader.state_dict()
    if facts["state"]["version"] == 3:
        state |= {"version": 3, "data": state["data"].split()[0]}
    assert state == facts["state"]
    resumed = Loader(data, **options)
    resumed.load_state_dict(facts["state"])
    assert digests(resumed.forever(), STEPS_AFTER) == facts["after"]


@each_dataset
def test_a_dataset_that_was_pickled_unread_gives_the_same_batches(release, name, where):
    loader = Loader(stored(where, release, name, "new dataset"), **datasets(where)[name][1])
    assert digests(loader.forever(), STEPS_BEFORE) == FACTS[release][name]["before"]


@each_dataset
def test_a_loader_that_was_pickled_in_a_loop_goes_on_and_pickles_again(release, name, where):
    loader = stored(where, release, name, "loader")
    again = pickle.loads(pickle.dumps(loader))
    assert rest_of_loop(loader) == rest_of_loop(again) == FACTS[release][name]["after"]


@each_release
def test_values_that_were_pickled_alone_are_whole(release, where):
    found = {name: where.loads(pickled) for name, pickled in PICKLES[release]["values"].items()}
    made = recorded.values(where)
    assert [found[name] == made[name] for name in ("field", "image", "batchings")] == [True] * 3
    assert digest(found["batch"]) == digest(made["batch"])
    assert (type(found["error"]), str(found["error"])) == (type(made["error"]), str(made["error"]))
    assert repr(found["description"]) == repr(made["description"])
    assert recorded.rest_of(found["array iterator"]) == recorded.rest_of(recorded.array_iterator())


@pytest.mark.parametrize("release", [each for each in RELEASES if "collating" in PICKLES[each]])
def test_loaders_that_collate_go_on_from_their_pickles_and_states(release):
    pytest.importorskip("torch")
    for name, made in recorded.collating_loaders().items():
        pickled, state = PICKLES[release]["collating"][name]
        assert made.state_dict() == state
        loaded = pickle.loads(pickled)
        for each in (loaded, made):
            each.load_state_dict(state)
        assert [list(loaded), list(loaded)] == [list(made), list(made)]


@each_release
@pytest.mark.parametrize("name", ["field", "image", "error", "batch"])
def test_a_value_loads_in_a_process_that_has_imported_nothing(release, name):
    script = "import pickle, sys; print(type(pickle.loads(bytes.fromhex(sys.argv[1]))).__name__)"
    assert name in run(python_command(script, PICKLES[release]["values"][name].hex())).lower()


@each_release
def test_the_cached_indexes_lengths_and_verdicts_are_found(release, where, cache):
    def entries():
        names = where.cache_names()
        found = [*cache.glob("lengths-*/*/*"), *(p for p in cache.glob("index-*/*") if p.name in names)]
        return {path: path.stat().st_ino for path in found if path.suffix != ".lock"}

    shutil.copytree(release / "cache", cache)
    hashed = {name: key for key, name in where.cache_names().items()}
    for entry in list(cache.glob("index-*/*")):
        entry.rename(entry.with_name(hashed[entry.name]))
    made, before = datasets(where), entries()
    for name, (data, options) in made.items():
        if name in FACTS[release] and "filesystem" not in name:  # whose files are indexed as another store's
            assert digests(Loader(data, **options).forever(), 1) == FACTS[release][name]["before"][:1]
    after = entries()
    if release.parent.name == "b43a76d":  # whose indexes of tar and xz files could lack records
        (tar,) = cache.glob(f"index-*/{hashed['records.tar.xz']}")
        assert after.pop(tar) != before.pop(tar)
    assert after == before
