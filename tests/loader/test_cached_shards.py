"""What remote shards cost: how often they are fetched, and how many are cached."""

import itertools
import os
import shutil
import signal
import weakref
from collections import Counter

import numpy as np
import pyarrow.parquet
import pytest

from loader import Buckets, DataError, Dataset, Loader, Packed, TokenBudget
from loader.cluster import channel
from loader.executors import pins
from loader.executors.handles import WorkerHandle
from loader.executors.inline import InlineExecutor
from loader.iterator import session_of
from loader.prefetch import requests
from tests.helpers import digest, digests, eventually, frozen
from tests.internals import await_workers, dispatcher_of, in_workers, resolved
from tests.kinds import write_kind
from tests.stores import Front, files_in
from workers.common.cache_dir import cache_folder
from workers.protocol.messages import Request
from workers.readers import shard_cache

FILES, EACH, WINDOW = 40, 400, 1600


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_kind(tmp_path_factory.mktemp("held"), "tfrecord.gz", counts=[EACH] * FILES)


@pytest.fixture
def web(folder, monkeypatch):
    monkeypatch.setattr(requests, "_LEAST_PINNED_BYTES", 0)
    with Front(files_in(folder)) as front:
        yield front


@pytest.fixture
def data(web):
    data = Dataset(f"http://{web.address}/part-{{0..{FILES - 1}}}.tfrecord.gz")
    assert data.schema
    with Loader(data, 1, workers=2) as probe:  # a worker that is still restarting would have a stand-in
        await_workers(probe)
    web.sent.clear()
    return data


def fetches(web, folder):
    """How many times each file has been sent."""
    return Counter(
        {name: size // (folder / name[1:]).stat().st_size for name, size in web.sent.copy().items()}
    )


def shards_cached(loader):
    """By all its workers."""
    key = resolved(loader.dataset).catalog.key
    return sum(in_workers(loader, lambda actor: len(actor._worker._shared[key]._current[1]._shards._entries)))


@pytest.mark.parametrize("shuffle", [True, False])
def test_ranks_in_step_fetch_each_shard_once_an_epoch_and_hold_a_few_windows(data, web, folder, shuffle):
    # 16,000 isn't a multiple of 3 x 41, so the last step has filler from the first window.
    ranks = Loader(data, 41, shuffle=shuffle, shuffle_window=WINDOW, workers=2).split(3)
    seen, most_cached = [], 0
    for step, batches in enumerate(zip(*ranks, strict=True)):
        seen += [record for batch in batches for record in batch["id"][batch.mask].tolist()]
        if step % 5 == 4:
            most_cached = max(most_cached, shards_cached(ranks[0]))
    assert sorted(seen) == list(range(FILES * EACH))
    assert most_cached <= 3 * WINDOW // EACH + 2
    # What is fetched twice is the start of the next epoch.
    assert FILES <= fetches(web, folder).total() <= FILES + 2 * WINDOW // EACH
    with Loader(data, 1, workers=2) as probe:
        await_workers(probe)
        for rank in ranks:
            rank.close()
        eventually(lambda: shards_cached(probe) == 0)


def test_a_call_that_was_overtaken_fetches_nothing_ahead(data, web, folder, monkeypatch):
    monkeypatch.setattr(shard_cache.ShardCache, "_load_ahead", lambda _, slots: shard_cache._finish(slots))
    tree = InlineExecutor().open(resolved(data))
    for serial, upcoming in ((2, [1, 2]), (1, [0, 2])):
        tree.prepare(Request(np.array([EACH]), upcoming=EACH * np.array([upcoming]), serial=serial))
    assert fetches(web, folder) == {"/part-1.tfrecord.gz": 1}


@pytest.mark.parametrize(
    "batching",
    [
        None,
        Buckets("tokens", window_steps=8),
        TokenBudget("tokens", 600, window=800),
        Packed("tokens", 22, window=800),
        Packed("tokens", 11, method="concat", window=800),
    ],
    ids=lambda batching: type(batching).__name__,
)
def test_so_do_a_mix_of_subsets_and_batching_by_length(data, web, folder, batching):
    halves = (Dataset(f"http://{web.address}/part-{{{n}..{n + 19}}}.tfrecord.gz") for n in (0, 20))
    mix = Dataset.mix([half.select(np.arange(20 * EACH)[::-2]) for half in halves])
    assert mix.schema
    for lengths in cache_folder().glob("lengths-*"):
        shutil.rmtree(lengths)
    options = {"shuffle": True, "shuffle_window": WINDOW // 2, "batching": batching, "workers": 2}
    first, second = Loader(mix, 41, **options).split(2)
    with first, second:
        web.sent.clear()
        await_workers(first)
        assert len(first) == len(second)
        assert list(fetches(web, folder).values()) == [1] * FILES * bool(batching)
        web.sent.clear()
        steps = zip(first, second, strict=True)
        for _ in range(len(first) // 2):
            next(steps)
        assert fetches(web, folder).total() < 0.9 * FILES
        assert all(steps)
    assert FILES <= fetches(web, folder).total() <= 1.4 * FILES


def test_a_rank_that_lags_fetches_again_but_only_once(data, web, folder):
    first, second = Loader(data, 50, shuffle=True, shuffle_window=WINDOW, workers=2).split(2)
    with first, second:
        ahead = iter(first)
        for _ in range(80):
            next(ahead)
        assert len(list(zip(ahead, second, strict=False))) == 80
    assert max(fetches(web, folder).values()) <= 3  # once for each rank, and once for the next epoch


def test_resuming_fetches_nothing_that_it_skips(data, web, folder):
    options = {"shuffle": True, "shuffle_window": WINDOW, "workers": 0}
    local = Loader(Dataset(folder), 100, **options)
    batches = iter(local)
    skipped = {record // EACH for batch in itertools.islice(batches, 112) for record in batch.index.tolist()}
    resumed = Loader(data, 100, **options)
    resumed.load_state_dict(local.state_dict())
    assert digest(next(iter(resumed))) == digest(next(batches))
    assert not {f"/part-{number}.tfrecord.gz" for number in skipped} & set(web.sent)


def test_shards_are_fetched_ahead_of_need(data, web, folder):
    loader = Loader(data, 100, shuffle=True, shuffle_window=WINDOW, workers=0)
    needed = {record // EACH for batch in itertools.islice(loader, 14) for record in batch.index.tolist()}
    assert len(needed) == 4
    eventually(lambda: fetches(web, folder).total() >= 8)


def test_the_pins_are_renewed_while_the_trainer_is_busy(data, monkeypatch):
    monkeypatch.setattr(channel, "_RENEWAL_SECONDS", 0.0)
    with Loader(data, 100, shuffle=True, shuffle_window=WINDOW, workers=1) as loader:
        next(iter(loader))
        key = session_of(loader)._registration.key

        def last_heard():
            return in_workers(loader, lambda actor: actor._heard_at[key])[0]

        started = last_heard()
        eventually(lambda: last_heard() > started + 2.5)


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_the_stream_outlasts_an_owner(data, folder, fault):
    options = {"shuffle": True, "shuffle_window": WINDOW}
    with Loader(data, 100, workers=2, **options) as loader:
        batches = iter(loader)
        seen = [digest(next(batches)) for _ in range(20)]
        pid = dispatcher_of(loader).handles.workers[0].where.pid
        if fault == "killed":
            os.kill(pid, signal.SIGKILL)
        with frozen(*[pid] * (fault == "frozen")):
            seen += map(digest, batches)
        assert loader.stats()["retries"] > 0 or fault == "killed"  # which may be back before its next call
    assert seen == digests(Loader(Dataset(folder), 100, workers=0, **options))


def test_a_worker_that_joins_takes_its_share_and_moves_no_other_shards():
    peers, shards = [WorkerHandle(number, "") for number in (0, 1, 5, 6)], np.arange(4000)
    before, after = pins.owners_of(shards, peers[:3]), pins.owners_of(shards, peers)
    assert set(after[before != after]) == {3}
    assert 900 < min(np.bincount(after)) <= max(np.bincount(after)) < 1100


def test_a_window_too_large_for_the_machine_is_refused(data, monkeypatch):
    monkeypatch.setattr(shard_cache, "memory_limit", lambda: 200_000)
    with pytest.raises(DataError, match=r"over half the memory there.*Lower shuffle_window"):
        list(Loader(data, 100, shuffle=True, workers=0))


def test_the_shards_of_all_of_a_workers_datasets_count_together(tmp_path, monkeypatch):
    def source(number):
        paths = [tmp_path / f"{number}-{n}.parquet" for n in range(4)]
        for path in paths:
            pyarrow.parquet.write_table(pyarrow.table({"x": np.arange(1 << 17) + number}), path)
        return Dataset(paths)

    monkeypatch.setattr(shard_cache, "_CACHES", weakref.WeakValueDictionary())  # without other tests' shards
    monkeypatch.setattr(shard_cache, "memory_limit", lambda: 12 << 20)
    sources = list(map(source, range(8)))
    next(iter(Loader(sources[0], 1000, shuffle=True, workers=0)))
    with pytest.raises(DataError, match="over half the memory there"):
        next(iter(Loader(Dataset.mix(sources), 1000, shuffle=True, workers=0)))


def test_shards_are_refused_when_the_node_is_out_of_memory(data, monkeypatch):
    monkeypatch.setattr(shard_cache, "memory_available", lambda: 1000)
    monkeypatch.setattr(shard_cache, "_NOTABLE_SHARE", 0)
    with pytest.raises(DataError, match=r"only 1,000 of the .* still available.*Lower shuffle_window"):
        list(Loader(data, 100, shuffle=True, workers=0))
