"""Distributed runs that other loaders get wrong."""

import json
import resource
import threading

import numpy as np
import pytest

from loader import ConfigError, DataError, Dataset, Loader
from loader.sessions import tree as session
from tests.helpers import digests, eventually, python_command, run
from tests.internals import rows_requested
from tests.network import needs_network_namespace
from tests.writers import example, write_tfrecord


def global_batches(loaders, steps=None):
    """Each step's records in the stream's order, for that many steps or else to the epoch's end."""
    rows = []
    for step in zip(*loaders, strict=True):
        ids, mask = (np.stack([part(batch) for batch in step], 1).ravel() for part in (ids_of, mask_of))
        rows.append(ids[mask].tolist())
        if len(rows) == steps:
            break
    return rows


def ids_of(batch):
    return batch["id"]


def mask_of(batch):
    return batch.mask


def resumed(data, state, ranks, batch_size, workers):
    loaders = Loader(data, batch_size, shuffle=True, workers=workers).split(ranks)
    for loader in loaders:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


@pytest.mark.parametrize("sizes", [[50], [2, 0]])
def test_more_ranks_and_workers_than_files_all_finish(tmp_path, sizes):
    paths = [write_tfrecord(tmp_path / f"{n}", [example(id=[i]) for i in range(n)]) for n in sizes]
    steps = global_batches(Loader(Dataset(paths), 3, workers=8).split(4))
    assert [i for step in steps for i in step] == list(range(sizes[0]))


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_masked_totals_equal_those_of_one_process(numbered, ranks):
    batches = [b for loader in Loader(numbered(1003), 8, shuffle=True).split(ranks) for b in loader]
    assert sum(int((batch["id"] ** 2 * batch.mask).sum()) for batch in batches) == sum(
        i**2 for i in range(1003)
    )
    assert sum(batch.global_count for batch in batches) == ranks * 1003


def test_resizing_at_an_equal_global_batch_keeps_every_step(numbered):
    data = numbered(1003)
    whole = Loader(data, 24, shuffle=True, workers=0)
    state, seen = whole.state_dict(), []
    for ranks, workers, steps in [(4, 2, 10), (3, 5, 10), (8, 1, None)]:
        loaders = resumed(data, state, ranks, 24 // ranks, workers)
        seen += global_batches(loaders, steps)
        states = [loader.state_dict() for loader in loaders]
        state = states[-1]
        assert not steps or states == [state] * ranks
    assert seen == global_batches([whole])


def test_resizing_at_another_global_batch_repeats_and_loses_nothing(numbered):
    first = Loader(numbered(1003), 6, shuffle=True, workers=2).split(4)
    steps = global_batches(first, 17)
    steps += global_batches(resumed(numbered(1003), first[2].state_dict(), 3, 7, workers=3))
    assert sorted(i for step in steps for i in step) == list(range(1003))


def test_a_rank_that_never_joins_or_leaves_blocks_no_other(numbered):
    stays, leaves, _ = Loader(numbered(1003), 8, job="partial").split(3)
    with leaves:
        assert len(global_batches([leaves], 3)) == 3
    assert [len(list(stays)) for _ in range(2)] == [42, 42]


def test_epochs_follow_each_other_on_the_same_workers_with_no_restart(numbered, monkeypatch):
    data = numbered(1003)
    asked = rows_requested(monkeypatch)
    with Loader(data, 59, shuffle=True, workers=2) as loader:
        for epoch in range(1, 21):
            assert len(list(loader)) == 17
            assert sum(asked) > epoch * 1003  # the next epoch was asked for before this one ended
        assert loader.stats()["replaced"] == []
    assert sum(asked) < 28 * 1003


@pytest.mark.parametrize("workers", [0, 2])
def test_a_file_that_is_away_for_a_while_is_waited_for_and_never_skipped(tmp_path, workers):
    paths = [write_tfrecord(tmp_path / f"{n}", [example(id=[i]) for i in range(50)]) for n in range(2)]
    options = {"batch_size": 10, "on_error": "skip", "workers": workers}
    expected = digests(Loader(Dataset(paths), **options), epochs=30)

    def put_back_once_missed():
        eventually(lambda: loader.stats()["retries"] >= 3)
        (tmp_path / "away").rename(paths[1])

    with Loader(Dataset(paths), **options) as loader:
        seen = digests(loader)
        paths[1].rename(tmp_path / "away")
        threading.Thread(target=put_back_once_missed).start()
        assert seen + digests(loader, epochs=29) == expected
        assert loader.stats()["skipped"] == []

    with (
        Loader(Dataset(paths), timeout=6, **options) as loader,
        pytest.raises(DataError, match="No such file"),
    ):
        digests(loader)
        paths[1].unlink()
        digests(loader, epochs=30)


def test_batches_that_memory_cannot_hold_are_refused_with_the_bytes_needed(tmp_path, monkeypatch):
    data = Dataset(write_tfrecord(tmp_path / "data", [example(x=[bytes(1 << 20)])] * 2))
    monkeypatch.setattr(session, "memory_limit", lambda: 64 << 20)
    with pytest.raises(ConfigError, match=r"about 20,9\d\d,\d+ bytes, or 83,8\d\d,\d+ .* has 67,108,864"):
        next(iter(Loader(data, 20)))
    assert len(next(iter(Loader(data, 20, workers=0)))["x"]) == 20


def test_where_segments_are_forbidden_the_object_store_serves(mixed):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Loader(mixed, 100) as loader:
        expected = digests(Loader(mixed, 100, workers=0))
        list(Loader(mixed, 554))  # so that Ray is not started under the limit
        resource.setrlimit(resource.RLIMIT_FSIZE, (16 << 20, limits[1]))
        try:
            assert digests(loader) == expected
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert loader.stats()["pieces"]["object_store"] > 0


@needs_network_namespace
@pytest.mark.ray
def test_batches_larger_than_dev_shm_arrive_by_either_transport(tmp_path):
    path = write_tfrecord(tmp_path / "data", [example(x=[bytes([i]) * (1 << 20)]) for i in range(8)])
    script = """
        import sys
        from loader import Dataset, Field, Loader
        from tests.internals import await_workers
        data = Dataset([sys.argv[1]] * 25, fields={"x": Field(dtype="uint8")})
        for transport in ("auto", "object_store"):
            with Loader(data, 100, workers=1, transport=transport) as loader:
                await_workers(loader)
                print([bool((batch["x"].T == batch.index % 8).all()) for batch in loader])
    """
    as_in_docker = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"',
        "sh",
    ]
    output = run([*as_in_docker, *python_command(script, path)], SHARDLOADER_CACHE_DIR=tmp_path / "cache")
    assert output == "[True, True]\n" * 2
