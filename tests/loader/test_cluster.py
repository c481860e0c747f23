"""A cluster of two real nodes, each with one CPU."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from loader import Dataset, Loader
from tests.cluster import running_cluster
from tests.helpers import digests, python_command, run, start
from tests.kinds import write_kind
from tests.stores import Front, files_in

pytestmark = pytest.mark.ray

PREAMBLE = """
        import json, sys
        from loader import Dataset, Loader, LoaderError
        from tests.helpers import MIXED_FIELDS, digests, eventually
        from tests.internals import dispatcher_of, in_workers
"""


@pytest.fixture(scope="module")
def cluster():
    with running_cluster(1, 1) as variables:
        yield variables


def test_both_transports_together_give_the_same_bytes(cluster, mixed, mixed_folder):
    script = f"""{PREAMBLE}
        loader = Loader(Dataset(sys.argv[1], fields=MIXED_FIELDS), 37, shuffle=True, workers=2)

        def epochs_over_both():
            before = loader.stats()["pieces"]
            loader.set_epoch(0)
            seen = digests(loader, epochs=3)
            after = loader.stats()["pieces"]
            return all(after[way] > before[way] for way in ("segment", "object_store")) and seen

        print(json.dumps(eventually(epochs_over_both, seconds=60)))
    """
    seen = json.loads(run(python_command(script, mixed_folder), **cluster))
    assert seen == digests(Loader(mixed, 37, shuffle=True, workers=0), epochs=3)


@pytest.mark.parametrize("ending", ["", "loader.close(); ray.shutdown()"])
def test_ray_is_not_shut_down_while_another_node_has_yet_to_reply(cluster, mixed_folder, ending):
    """A reply that lands during the shutdown makes Ray abort the trainer."""
    script = f"""{PREAMBLE}
        import ray, time
        from workers.protocol.messages import Caller

        loader = Loader(Dataset(sys.argv[1], fields=MIXED_FIELDS), 100, workers=2)
        batches = loader.forever()
        while not all(loader.stats()["pieces"][way] for way in ("segment", "object_store")):
            next(batches)
        dispatcher = dispatcher_of(loader)
        (far,) = [peer for peer in dispatcher.handles.workers if not dispatcher.handles.is_near(peer)]
        far.actor.__ray_call__.remote(
            lambda actor: actor._scheduler.take(Caller("other", "other"), "nap", lambda: time.sleep(2))
        )

        def due():
            return [a for a in list(dispatcher._attempts) if a.worker is far and not a.future.done()]

        while not any(attempt.seconds > 0.2 for attempt in due()):
            next(batches)
        shutdown = ray.shutdown
        ray.shutdown = lambda: (print(len(due())), shutdown())
        {ending}
    """
    assert run(python_command(script, mixed_folder), **cluster) == "0\n"


def test_ranks_with_no_service_share_workers_so_that_each_shard_is_fetched_once(cluster, tmp_path):
    script = f"""{PREAMBLE}
        loader = Loader(Dataset(sys.argv[1]), 400, shuffle=True, rank=int(sys.argv[2]), world_size=2)
        print(json.dumps(digests(loader)), flush=True)
        input()
        print(json.dumps([digest for _ in range(20) for digest in digests(loader)]))
    """
    folder = write_kind(tmp_path, "tfrecord", counts=[2000] * 8)
    with Front(files_in(folder)) as web:
        files = f"http://{web.address}/part-{{0..7}}.tfrecord"
        run(python_command("import loader, sys; len(loader.Dataset(sys.argv[1]))", files), **cluster)
        web.sent.clear()
        ranks = [start(python_command(script, files, rank), **cluster) for rank in (0, 1)]
        seen = [json.loads(rank.stdout.readline()) for rank in ranks]
        assert web.sent.total() < 1.25 * sum(path.stat().st_size for path in folder.iterdir())
        # The workers end with the rank that started them, and the other goes on.
        seen = [
            first + json.loads(rank.communicate("\n")[0]) for first, rank in zip(seen, ranks, strict=True)
        ]
    for rank in (0, 1):
        expected = Loader(Dataset(folder), 400, shuffle=True, rank=rank, world_size=2, workers=0)
        assert seen[rank] == digests(expected, epochs=21)


def test_each_file_is_scanned_once_and_its_index_reaches_the_other_node(cluster, mixed_folder, tmp_path):
    for number in range(16):
        shutil.copyfile(mixed_folder / "3.tfrecord", tmp_path / f"{number}")
    script = f"""{PREAMBLE}
        from loader.executors.inline import LOCAL_INDEXER

        loader = Loader(Dataset(sys.argv[1], fields=["id"]), 100, workers=2)
        ways = ("segment", "object_store")
        eventually(lambda: list(loader) and all(loader.stats()["pieces"][way] for way in ways), 90)
        scans = in_workers(loader, lambda actor: actor._worker.indexer.scans)
        print(json.dumps([LOCAL_INDEXER.scans, sum(scans)]))
    """
    caches = [Path(cluster["RAY_TMPDIR"], f"cache-{node}", "index-v2") for node in (0, 1)]
    before = [len(list(cache.glob("*"))) for cache in caches]
    assert json.loads(run(python_command(script, tmp_path), **cluster)) == [0, 16]
    assert [len(list(cache.glob("*"))) for cache in caches] == [count + 16 for count in before]


def test_the_users_own_connection_is_used_and_earlier_trainers_left_no_workers(cluster, mixed_folder):
    script = f"""{PREAMBLE}
        import os, ray
        ray.init(os.environ.pop("RAY_ADDRESS"), logging_level="error")

        def living():
            return [a for a in ray._private.state.actors().values() if a["State"] != "DEAD"]

        eventually(lambda: not living())
        with Loader(Dataset(sys.argv[1], fields=["id"]), 100) as loader:
            print(len(list(loader)), loader.stats()["workers"], len(living()))
    """
    assert run(python_command(script, mixed_folder), **cluster) == "12 1 1\n"


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"RAY_ADDRESS": "ray://127.0.0.1:10001"}, "ray start --address"),
        ({"RAY_AUTH_TOKEN": "wrong"}, "token"),
    ],
)
def test_a_cluster_that_cannot_be_used_is_explained(cluster, mixed_folder, variables, advice):
    script = f"""{PREAMBLE}
        try:
            next(iter(Loader(Dataset(sys.argv[1], fields=["id"]), 100)))
        except LoaderError as error:
            print(error)
    """
    assert advice in run(python_command(script, mixed_folder), **cluster | variables)


def test_ranks_share_workers_even_if_only_a_later_file_is_compressed(cluster, tmp_path):
    script = f"""{PREAMBLE}
        from tests.internals import worker_pids
        loader = Loader(Dataset(sys.argv[1]), 7, rank=int(sys.argv[2]), world_size=2, workers=1)
        print(json.dumps([digests(loader), worker_pids(loader)]), flush=True)
        input()
    """
    folder = write_kind(tmp_path, "tfrecord", counts=[20, 30])
    last = max(folder.iterdir())
    last.write_bytes(gzip.compress(last.read_bytes()))
    ranks = [start(python_command(script, folder, rank), **cluster) for rank in (0, 1)]
    try:
        seen, pids = zip(*(json.loads(rank.stdout.readline()) for rank in ranks), strict=True)
    finally:
        for rank in ranks:
            rank.communicate("\n")
    assert pids[0] == pids[1]
    assert list(seen) == [digests(each) for each in Loader(Dataset(folder), 7, workers=0).split(2)]
