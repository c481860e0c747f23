"""Real actors, in local mode."""

import gc
import itertools
import os
import signal
import sys
import threading
import time
from collections import Counter

import psutil
import pytest

from loader import DataError, Dataset, Field, Loader, WorkerError
from loader.executors.handles import WorkerHandle
from loader.executors.indexing import _by_owner
from loader.executors.inline import LOCAL_INDEXER
from tests.helpers import assert_is_mixed, digest, digests, eventually, frozen, segments_mapped_by
from tests.internals import rows_requested, worker_pids
from tests.writers import example, write_tfrecord

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="segments need Linux")

OPTIONS = {"batch_size": 37, "shuffle": True, "last_batch": "roll_over"}


@pytest.fixture
def expected(mixed):
    return digests(Loader(mixed, workers=0, **OPTIONS), epochs=5)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("transport", [pytest.param("segment", marks=linux_only), "object_store"])
def test_the_bytes_depend_on_neither_workers_nor_transport(mixed, expected, workers, transport):
    choice = "auto" if transport == "segment" else transport
    with Loader(mixed, workers=workers, transport=choice, **OPTIONS) as loader:
        assert digests(loader, epochs=5) == expected
        stats = loader.stats()
    assert [name for name, count in stats["pieces"].items() if count] == [transport]
    assert (stats["workers"], stats["batches"], stats["records"]) == (
        workers,
        len(expected),
        37 * len(expected),
    )


def test_actors_deliver_the_records_that_were_written(mixed):
    with Loader(mixed, 100, shuffle=True) as loader:
        batches = list(loader)
    assert len(batches) == 12
    for batch in batches:
        assert_is_mixed(batch)


def test_a_step_too_large_for_the_budget_is_shared_among_workers(mixed, expected):
    with Loader(mixed, workers=3, prefetch="50KiB", **OPTIONS) as loader:
        assert digests(loader) == expected[:29]
        assert sum(loader.stats()["pieces"].values()) >= 3 * 29


def test_records_far_larger_than_the_sample_foretold_arrive_whole(tmp_path):
    sizes = [40 << 20 if i == 1500 else 1 for i in range(3000)]
    path = write_tfrecord(tmp_path / "data", [example(blob=[b"x" * size]) for size in sizes])
    with Loader(Dataset(path), 100, workers=2, prefetch="8MiB") as loader:
        assert [blob for batch in loader for blob in batch["blob"]] == [b"x" * size for size in sizes]


def test_the_actors_do_the_indexing(tmp_path):
    for i in range(20):
        write_tfrecord(tmp_path / f"{i}", [example(id=[i])])
    scans = LOCAL_INDEXER.scans
    with Loader(Dataset(tmp_path), 20, workers=3) as loader:
        assert next(iter(loader))["id"].tolist() == list(range(20))
        assert loader.dataset[19] == {"id": 19}
    assert LOCAL_INDEXER.scans == scans


def test_ownership_is_even_and_a_new_worker_only_takes_files():
    def owners(workers):
        paths, peers = [f"/data/{i}" for i in range(4000)], [WorkerHandle(n, "") for n in range(workers)]
        groups = _by_owner(paths, str, peers, len, 1 << 30)
        found = {path: owner.number for owner, group in groups for path in group}
        return [found[path] for path in paths]

    before, after = owners(4), owners(5)
    assert all(900 < count < 1100 for count in Counter(before).values())
    assert all(new in (old, 4) for old, new in zip(before, after, strict=True))


@pytest.mark.parametrize("way", [{"workers": 0}, {"workers": 3}, {"workers": 3, "prefetch": 1}])
def test_a_bad_record_raises_at_its_own_step_and_unwrapped(tmp_path, way):
    records = [example(id=[i, i] if i in (45, 47, 60) else [i]) for i in range(99)]
    path = write_tfrecord(tmp_path / "data", records)
    with Loader(Dataset(path, fields={"id": Field(shape=())}), 5, rank=1, world_size=2, **way) as loader:
        batches = iter(loader)
        assert len(list(itertools.islice(batches, 4))) == 4
        for _ in range(2):
            with pytest.raises(DataError) as caught:
                next(batches)
            error = caught.value
            assert type(error) is DataError and error.__cause__ is None
            assert (error.path, error.record, error.field, error.rank) == (str(path), 45, "id", 1)
        assert loader.state_dict()["consumed"] == 40


def test_the_first_damaged_file_is_the_one_named(tmp_path):
    for i in range(12):
        path = write_tfrecord(tmp_path / f"{i}", [example(id=[i])] * 2)
        if i >= 4:
            os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(DataError, match="/4, record 1"):
        len(Loader(Dataset(tmp_path), 2, workers=3))


def test_nothing_prefetched_survives_a_hard_reset(numbered):
    for rank, loader in enumerate(Loader(numbered(10), 2, last_batch="roll_over", workers=2).split(2)):
        with loader:
            list(loader)
            loader.hard_reset()
            assert [batch["id"].tolist() for batch in loader] == [[rank, rank + 2], [rank + 4, rank + 6]]


def test_loaders_of_one_process_interleave_on_the_same_workers(mixed, expected):
    with Loader(mixed, workers=2, **OPTIONS) as first, Loader(mixed, workers=2, **OPTIONS) as second:
        assert worker_pids(first) == worker_pids(second)
        pairs = [(digest(a), digest(b)) for a, b in zip(first, second, strict=True)]
    assert pairs == [(each, each) for each in expected[:29]]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_killed_worker_changes_nothing(mixed, expected, workers):
    with Loader(mixed, workers=workers, prefetch="1MiB", **OPTIONS) as loader:
        victim = worker_pids(loader)[0]
        seen = digests(loader)
        os.kill(victim, signal.SIGKILL)
        assert seen + digests(loader, epochs=4) == expected
        assert loader.stats()["retries"] > 0
        eventually(lambda: worker_pids(loader)[0] != victim)


def test_a_frozen_worker_changes_nothing_even_when_it_wakes(mixed, expected):
    with Loader(mixed, workers=2, prefetch="2MiB", **OPTIONS) as loader:
        with frozen(worker_pids(loader)[0]):
            kept = [batch for _ in range(2) for batch in loader]
        later = digests(loader, epochs=3)
        assert [digest(batch) for batch in kept] + later == expected
        assert loader.stats()["retries"] > 0


def test_a_wait_ends_at_its_deadline_with_a_diagnosis_and_can_be_taken_up_again(mixed, expected):
    with Loader(mixed, workers=1, **OPTIONS) as warm:
        (pid,) = worker_pids(warm)
    with Loader(mixed, workers=1, timeout=2, **OPTIONS) as loader:
        worker_pids(loader)
        batches = iter(loader)
        with (
            frozen(pid),
            pytest.raises(WorkerError, match=rf"(?s)timeout=.*worker0 \(pid {pid} .*has not answered"),
        ):
            next(batches)
        assert [digest(batch) for batch in batches] == expected[:29]


@linux_only
def test_segments_are_reused_and_then_released_everywhere(mixed):
    gc.collect()
    before, seen, others = segments_mapped_by(os.getpid()), set(), set(threading.enumerate())
    loader = Loader(mixed, 200, workers=2)
    pids = worker_pids(loader)
    for _ in range(60):
        list(map(len, loader))
        seen |= segments_mapped_by(os.getpid()) - before
    assert 0 < len(seen) < loader.stats()["pieces"]["segment"] / 3
    label = next(iter(loader))["id"]
    own = [thread for thread in set(threading.enumerate()) - others if thread.name == "shardloader"]
    assert own

    del loader
    eventually(lambda: not any(segments_mapped_by(pid) & seen for pid in (os.getpid(), *pids)))
    assert label.tolist() == list(range(200))
    assert not any(thread.is_alive() for thread in own)


@linux_only
def test_keeping_every_batch_does_not_run_out_of_descriptors(mixed):
    with Loader(mixed, 554, workers=2) as loader:
        worker_pids(loader)
        before = psutil.Process().num_fds()
        kept = list(itertools.islice(loader.forever(), 200))
        assert psutil.Process().num_fds() - before < 40
    assert_is_mixed(kept[0])


def test_fetching_runs_ahead_of_a_slow_trainer_but_within_the_budget(mixed, monkeypatch):
    asked = rows_requested(monkeypatch)
    ahead = []
    with Loader(mixed, 20, workers=2, prefetch="2MiB") as loader:
        for step, _ in enumerate(itertools.islice(loader.forever(), 150), start=1):
            time.sleep(0.005)
            ahead.append((sum(asked) - 20 * step) * 2048)
    assert 1 << 19 < max(ahead) <= 2 << 20
