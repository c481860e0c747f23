"""Threads serve a loader while local mode's Ray starts. Each test has a Ray of its own."""

import json

import pytest

from loader import Dataset, Loader
from tests.helpers import digests, eventually, is_gone, python_command, run, start, supervised
from tests.kinds import write_kind

pytestmark = pytest.mark.ray

PREAMBLE = """
        import json, sys
        from loader import Dataset, Loader, LoaderError
        from tests.helpers import digest, digests

        def from_ray(loader):
            return loader.stats()["pieces"]["segment"]
"""


@pytest.mark.parametrize("kind", ["tfrecord", "parquet"])
def test_threads_give_the_first_batches_and_ray_the_rest_with_the_same_bytes(kind, tmp_path):
    script = f"""{PREAMBLE}
        import threading, time
        loader = Loader(Dataset(sys.argv[1]), 7, shuffle=True, shuffle_window=50, last_batch="roll_over")
        batches = loader.forever()
        seen, first_workers = [digest(next(batches))], loader.stats()["worker_names"]
        while from_ray(loader) < 20:
            seen.append(digest(next(batches)))
            time.sleep(0.001)
        threads = [each for each in threading.enumerate() if each.name == "shardloader-io"]
        print(json.dumps([seen, first_workers[0], loader.stats()["worker_names"][0], len(threads)]))
    """
    folder = write_kind(tmp_path / "data", kind)
    seen, *rest = json.loads(run(python_command(script, folder), SHARDLOADER_CACHE_DIR=tmp_path))
    assert rest == ["thread0", "worker0", 0]
    inline = Loader(Dataset(folder), 7, shuffle=True, shuffle_window=50, last_batch="roll_over", workers=0)
    assert seen == digests(inline, epochs=len(seen) // 42 + 1)[: len(seen)]


@pytest.mark.parametrize(
    "data",
    [
        'Dataset.from_arrays([1, 2]).map(lambda record: {"x": random.random()})',
        "Dataset.from_arrays(pixels).decode(data=Image(None, lambda x: x ^ random.randrange(9)))",
    ],
)
def test_a_users_function_waits_for_ray(tmp_path, data):
    script = f"""{PREAMBLE}
        import random, numpy
        from loader import Image
        pixels = numpy.zeros((2, 5, 5, 3), "uint8")
        data = {data}
        loader = Loader(data, 2, workers=1)
        next(iter(loader))
        print(loader.stats()["pieces"]["inline"], from_ray(loader) > 0)
    """
    assert run(python_command(script), SHARDLOADER_CACHE_DIR=tmp_path) == "0 True\n"


@pytest.mark.parametrize("moment", ["at once", "importing", "attaching"])
def test_a_script_that_ends_while_ray_starts_ends_quietly_and_leaves_nothing(moment, tmp_path):
    script = f"""{PREAMBLE}
        import threading, time
        loader = Loader(Dataset.from_arrays([1, 2]), 2)
        print(next(iter(loader))["data"].tolist())
        has_come = {{
            "at once": lambda: True,
            "importing": lambda: "ray" in sys.modules,
            "attaching": lambda: any(each.name == "shardloader-attach" for each in threading.enumerate()),
        }}[sys.argv[1]]
        while not has_come():
            time.sleep(0.001)
    """
    trainer = start(python_command(script, moment), SHARDLOADER_CACHE_DIR=tmp_path)
    assert (*trainer.communicate(timeout=100), trainer.returncode) == ("[1, 2]\n", "", 0)
    eventually(lambda: all(map(is_gone, supervised(tmp_path))))


def test_a_ray_that_cannot_start_is_reported_at_a_later_batch(tmp_path):
    script = f"""{PREAMBLE}
        from loader.cluster.local import runtime_folder
        runtime_folder().write_text("in the way")
        delivered = 0
        try:
            for batch in Loader(Dataset.from_arrays([1, 2]), 2).forever():
                delivered += 1
        except LoaderError as error:
            print(delivered > 0, error)
        finally:
            runtime_folder().unlink()
    """
    assert run(python_command(script), SHARDLOADER_CACHE_DIR=tmp_path).startswith("True Local mode can't use")


def test_ranks_that_disagree_are_told_by_the_end_of_their_first_epoch(tmp_path):
    script = f"""{PREAMBLE}
        import time
        rank = int(sys.argv[1])
        data = Dataset.from_arrays(list(range(40)))
        loader = Loader(data, 2, shuffle=True, seed=rank, rank=rank, world_size=2, job="a", workers=1)
        try:
            list(loader)
            print("finished", flush=True)
            for batch in loader.forever():  # the first to arrive hears of it when the other does
                time.sleep(0.01)
        except LoaderError as error:
            print(error, flush=True)
            input()
    """
    ranks = [start(python_command(script, rank), SHARDLOADER_CACHE_DIR=tmp_path) for rank in (0, 1)]
    try:
        firsts = [rank.stdout.readline() for rank in ranks]
        assert any("disagree" in line for line in firsts), firsts
        lasts = [
            line if "disagree" in line else rank.stdout.readline()
            for line, rank in zip(firsts, ranks, strict=True)
        ]
        assert all("seed=0" in line and "seed=1" in line for line in lasts)
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
