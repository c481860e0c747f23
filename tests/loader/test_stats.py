"""Where the time goes. The delays here are many times the work, so that the verdict is beyond doubt."""

import itertools
import logging
import time

import numpy as np
import pytest

from loader import Buckets, Dataset, Image, Loader, Packed
from loader.metrics import bottleneck
from loader.metrics.stats import Stats
from loader.prefetch import requests
from tests.images import encoded
from tests.internals import await_workers
from tests.kinds import write_kind
from tests.stores import Front, files_in
from workers.protocol.status import Usage


def stats_after(loader, steps, pause=0.0):
    with loader:
        for _ in itertools.islice(loader.forever(), steps):
            time.sleep(pause)
    return loader.stats()


def slowly(record):
    time.sleep(0.005)
    return record


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_transform_is_named(numbered, workers):
    stats = stats_after(Loader(numbered(120).map(slowly), 4, workers=workers), 60)
    assert (stats["bottleneck"], stats["wait_share"] > 0.5) == ("transform", True)
    assert "busy in your map" in stats["verdict"] and "workers=" in stats["verdict"]
    assert sum(each["transform_seconds"] for each in stats["by_worker"].values()) >= 240 * 0.005
    assert stats["by_worker"].keys() <= {*stats["worker_names"], "trainer"}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_store_is_named(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(requests, "_LEAST_PINNED_BYTES", 0)
    with Front(files_in(write_kind(tmp_path, "tfrecord.gz", [20] * 16))) as web:
        data = Dataset(f"http://{web.address}/part-{{0..15}}.tfrecord.gz")
        assert data.schema
        web.fault = lambda request: "delay"
        stats = stats_after(Loader(data, 10, shuffle=True, shuffle_window=20, workers=workers), 30)
    assert stats["bottleneck"] == "read"
    assert "waiting for storage" in stats["verdict"]
    assert sum(each["shard_misses"] for each in stats["by_worker"].values()) > 0


def test_a_slow_trainer_is_told_that_the_loader_keeps_up(numbered):
    with Loader(numbered(120), 4) as loader:
        await_workers(loader)
        assert loader.stats()["verdict"] is None
        stats = stats_after(loader, 30, pause=0.05)
    assert (stats["bottleneck"], stats["wait_share"] < 0.05) == ("trainer", True)


def test_a_starved_trainer_is_warned_once(numbered, monkeypatch, caplog):
    monkeypatch.setattr(bottleneck, "_PERIOD_SECONDS", 0.05)
    with caplog.at_level(logging.WARNING, "shardloader"):
        stats_after(Loader(numbered(120).map(slowly), 4, workers=0, name="train"), 30)
    (message,) = caplog.messages
    assert message.startswith("train: The trainer waits for batches")


@pytest.mark.parametrize(
    ("usage", "assembly", "is_over_budget", "expected"),
    [
        (Usage(decode_seconds=15, pictures_seconds=4), 1, False, "decode"),
        (Usage(decode_seconds=1, pictures_seconds=18), 1, False, "pictures"),
        (Usage(decode_seconds=3), 9, False, "assembly"),
        (Usage(decode_seconds=3, queued_seconds=15), 1, False, "sharing"),
        (Usage(decode_seconds=9), 1, True, "prefetch"),
        (Usage(decode_seconds=1), 1, False, "transport"),
    ],
)
def test_each_other_cause_is_told_by_how_ten_seconds_of_two_workers_were_spent(
    usage, assembly, is_over_budget, expected
):
    watch = bottleneck.BottleneckFinder(stats := Stats("train", workers=2))
    watch.is_over_budget = lambda: is_over_budget
    watch.note_batch(100.0)
    stats.wait_seconds, stats.assembly_seconds, stats.by_worker = 5.0, assembly, {"worker0": usage}
    watch.note_batch(110.0)
    assert watch.verdict()[:2] == (0.5, expected)
    stats.retries = 3
    assert watch.verdict().bottleneck == ("retries" if expected in ("prefetch", "transport") else expected)


@pytest.mark.parametrize(
    ("usage", "needs_workers"),
    [
        (Usage(transform_seconds=18), True),
        (Usage(decode_seconds=3, queued_seconds=15), True),
        (Usage(decode_seconds=1), False),
    ],
)
@pytest.mark.parametrize("has_service", [False, True])
def test_only_a_trainer_of_a_service_is_told_to_scale_it(usage, needs_workers, has_service):
    watch = bottleneck.BottleneckFinder(stats := Stats("train", workers=2), has_service=has_service)
    watch.note_batch(100.0)
    stats.wait_seconds, stats.by_worker = 5.0, {"worker0": usage}
    watch.note_batch(110.0)
    assert ("loader scale" in watch.verdict().verdict) == (needs_workers and has_service)


@pytest.mark.parametrize(("batching", "items"), [(None, 16), (Buckets("x"), 12), (Packed("x", 7), 14)])
def test_padding_is_counted(batching, items):
    data = Dataset.from_arrays({"x": [[1] * n for n in (1, 4, 2, 4)]})
    loader = Loader(data, 2, batching=batching, workers=0)
    stats = stats_after(loader, len(loader))
    assert (stats["padded_items"], stats["padding_share"]) == (items, (items - 11) / items)


def test_hits_of_the_image_cache_are_counted():
    data = Dataset.from_arrays(
        {"x": [encoded(np.zeros((8, 8, 3), np.uint8), "PNG")] * 6}, fields={"x": Image()}
    )
    (usage,) = stats_after(Loader(data, 6, cache="1MiB", workers=0), 3)["by_worker"].values()
    assert (usage["cache_misses"], usage["cache_hits"], usage["pictures_seconds"] > 0) == (6, 12, True)
