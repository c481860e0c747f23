"""`Dataset.cache`, and the lengths, verdicts and plans that are kept on disk."""

import itertools
import os

import numpy as np
import pytest

from loader import ConfigError, DataError, Dataset, Field, Loader, Packed, TokenBudget
from loader.datasets import plan_cache
from tests.helpers import digests
from tests.kinds import WRITERS, write_kind

FILES, EACH = 8, 600
PROBES = 600  # at most, of the records that are tried to learn a map's fields and to check a cache


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return write_kind(tmp_path / "data", "jsonl.zst", [EACH] * FILES)


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Counts the calls since it was last asked."""
    monkeypatch.setenv("TEST_CALLS", str(path := tmp_path / "calls"))

    def count():
        made = path.stat().st_size if path.exists() else 0
        path.write_bytes(b"")
        return made

    return count


def counted():
    with open(os.environ["TEST_CALLS"], "ab") as file:
        file.write(b".")


def tokenize(record):
    counted()
    return {"id": record["id"], "name": f"é{record['id']}", "ids": np.array([1, *record["tokens"]], np.int32)}


def is_even(record):
    counted()
    return record["id"] % 2 == 0


def epoch(data, **options):
    return digests(Loader(data, 32, shuffle=True, **{"workers": 0} | options))


def change_one_file(folder):
    (folder / "part-2.jsonl.zst").write_bytes(WRITERS["jsonl.zst"](range(9000, 9000 + EACH + 3)))


def test_text_is_tokenised_once_for_lengths_and_training_and_again_only_where_it_changed(folder, calls):
    def run(cached=True):
        data = Dataset(folder).map(tokenize, version=1)
        return epoch(data.cache() if cached else data, batching=Packed("ids", 64))

    first = run()
    assert FILES * EACH <= calls() < FILES * EACH + PROBES
    assert run() == first and calls() < PROBES
    assert run(cached=False) == first and calls() >= FILES * EACH
    change_one_file(folder)
    changed = run()
    assert EACH <= calls() < EACH + PROBES
    assert changed == run(cached=False) != first


@pytest.mark.parametrize("what", ["lengths", "lengths of a mix", "filter"])
def test_lengths_and_verdicts_are_found_again_only_for_a_changed_file(folder, calls, what):
    def steps():
        data = Dataset(folder)
        if what == "filter":
            return len(data.filter(is_even, version=1))
        if what == "lengths of a mix":
            data = Dataset.mix([Dataset(folder / "part-[0-3]*"), Dataset(folder / "part-[4-7]*")], [1, 1])
        return len(Loader(data.map(tokenize, version=1), 8, batching=TokenBudget("ids", 64), workers=0))

    steps()
    assert calls() >= FILES * EACH
    change_one_file(folder)
    found = steps()
    assert EACH <= calls() < EACH + PROBES
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDLOADER_CACHE_DIR", str(folder.with_name("other")))
        assert steps() == found


def test_workers_fill_it_side_by_side(folder, calls):
    data = Dataset(folder).map(lambda record: {"twice": 2 * np.array(record["tokens"], "i8")}, version=1)
    assert epoch(data.cache(), workers=2) == epoch(data.cache(), executor="threads", workers=2) == epoch(data)


def test_another_version_or_other_code_has_results_of_its_own(folder):
    def first(function, version):
        return Dataset(folder).map(function, version=version).cache()[5]["x"]

    assert first(lambda record: {"x": record["id"]}, 1) == 5
    assert first(lambda record: {"x": -record["id"]}, 1) == -5
    for added in (1, 2):
        assert first(lambda record, added=added: {"x": record["id"] + added}, added) == 5 + added


def test_a_damaged_or_unwritable_cache_changes_no_byte(folder, cache, calls):
    data = Dataset(folder).map(tokenize, version=1).cache()
    expected = epoch(data)
    (path,) = cache.glob("results-v1/*.sqlite")
    for start in (len(content := path.read_bytes()) // 2, 0):
        path.write_bytes(content[:start] + b"\xff" * 20_000 + content[start + 20_000 :])
        assert epoch(data) == expected
    path.unlink(missing_ok=True)
    path.mkdir()
    assert epoch(data) == expected


def test_a_bad_record_is_bad_each_time(folder):
    data = Dataset(folder).map(
        lambda r: {"x": 1 // (int(r["id"]) - 977)}, version=1, fields={"x": Field(dtype="int64")}
    )
    for _ in range(2):
        with pytest.raises(DataError, match="record 377"):
            epoch(data.cache())
        assert epoch(data.cache(), on_error="skip") == epoch(data, on_error="skip")


@pytest.mark.parametrize(
    ("function", "version", "remedy"),
    [
        (lambda record: {"x": 1}, None, "Give a version"),
        (lambda record, rng: {"x": rng.random()}, 1, "Call cache before"),
        (lambda record, epoch: {"x": epoch}, 1, "Call cache before"),
    ],
)
def test_what_could_go_stale_is_refused(folder, function, version, remedy):
    with pytest.raises(ConfigError, match=remedy):
        epoch(Dataset(folder).map(function, version=version).cache())


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("batching", [Packed("tokens", 64, window=50), Packed("tokens", 64, method="concat")])
def test_a_plan_from_the_cache_resumes_alike_even_if_it_is_damaged(
    folder, cache, monkeypatch, batching, lanes
):
    def loader():
        return Loader(Dataset(folder), 4, shuffle=True, batching=batching, lanes=lanes, workers=0)

    expected = digests(loader())
    monkeypatch.setattr(plan_cache, "LEAST_RECORDS", 0)
    list(itertools.islice(first := loader(), 100))
    entries = list(cache.glob("plans-v1/*"))
    assert entries
    for _ in range(2):
        (resumed := loader()).load_state_dict(first.state_dict())
        assert digests(resumed) == expected[100:]
        for path in entries:
            path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
