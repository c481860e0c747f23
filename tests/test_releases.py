"""What each release stored, as its own code wrote it. fixtures/record.py says how."""

import json
import pickle
import shutil

import pytest

from loader.datasets import scan
from loader.executors.inline import LOCAL_INDEXER
from tests.fixtures.record import FOLDER_MARK, HERE, cache_name, copy_data, loaders, replaced, steps

RELEASES = sorted((HERE / "releases").iterdir())
CASES = [path for release in RELEASES for path in sorted(release.glob("*.json"))]

each_case = pytest.mark.parametrize("case", CASES, ids=lambda path: f"{path.parent.name}-{path.stem}")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / "cache"))
    return copy_data(tmp_path / "data")


def test_every_version_of_every_format_has_a_fixture():
    assert {json.loads(case.read_text())["state"]["version"] for case in CASES} == {1, 2, 3, 4, 5, 6}
    caches = {path.name for release in RELEASES for path in release.glob("cache/*")}
    assert caches == {"index-v1", "index-v2", "lengths-v1", "lengths-v2"}


@each_case
def test_the_order_is_the_same(case, folder):
    before = json.loads(case.read_text())["before"]
    assert steps(dict(loaders(folder))[case.stem].forever(), len(before)) == before


@each_case
def test_a_saved_state_continues_as_it_did(case, folder):
    kept, loader = json.loads(case.read_text()), dict(loaders(folder))[case.stem]
    loader.load_state_dict(kept["state"])
    assert steps(loader.forever()) == kept["after"]


@each_case
def test_a_pickled_loader_continues_as_it_did(case, folder):
    pickled = replaced(case.with_suffix(".pickle").read_bytes(), FOLDER_MARK, str(folder))
    assert steps(pickle.loads(pickled).forever()) == json.loads(case.read_text())["after"]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_the_caches_are_used_without_reading_the_files_again(release, folder, monkeypatch):
    cache = shutil.copytree(release / "cache", folder.with_name("cache"))
    for entry in list(cache.glob("index-*/*")):
        entry.rename(entry.with_name(cache_name(folder / entry.name)))
    monkeypatch.setattr(scan._Reader, "read", lambda *_: pytest.fail("the lengths were gathered again"))
    scans, made = LOCAL_INDEXER.scans, loaders(folder)
    for _, (name, loader) in zip(release.glob("*.json"), made, strict=False):
        assert steps(loader.forever(), 9) == json.loads((release / f"{name}.json").read_text())["before"]
    assert LOCAL_INDEXER.scans == scans
