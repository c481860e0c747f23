"""Eight trainers on four nodes, each in a network of its own. `scripts/bench nodes` prints the figures."""

import numpy as np
import pytest

from loader import Dataset, Loader
from tests.cluster import join, processes_of_node, running_cluster
from tests.helpers import digests
from tests.loader.service.test_losing_nodes import QUICK_TO_NOTICE, kill_all, serve
from tests.network import needs_network_namespace, switched_hosts
from tests.remote import Remote
from tests.stores import Front, files_in
from tests.writers import example, write_tfrecord

pytestmark = [pytest.mark.ray, needs_network_namespace]

ADDRESSES = [f"10.99.1.{number}" for number in range(1, 5)]
RANKS, GLOBAL_SIZE, FILES, EACH, RECORD_BYTES = 8, 96, 320, 96, 8192
OPTIONS = {"shuffle": True, "shuffle_window": 2 * EACH, "lanes": RANKS}
STEPS_BEFORE_LOSS = 50


def trainer_on(cluster, hosts, number):
    """All the nodes' processes are visible from here, so Ray has to be told which node this is."""
    trainer = Remote(hosts[number], **cluster)
    trainer.do("import ray; ray.init(_node_ip_address=address, logging_level=40)", address=ADDRESSES[number])
    return trainer


def on_all(remotes, code, **names):
    for remote in remotes:
        remote.begin(code, **names)
    return [remote.result() for remote in remotes]


def global_indices(ranks):
    return [np.stack([each.index for each in step], 1).ravel().tolist() for step in zip(*ranks, strict=True)]


def test_a_lane_stays_on_its_readers_node_and_outlasts_the_loss_of_one(tmp_path, cleanup):
    rng, folder = np.random.default_rng(0), tmp_path / "data"
    folder.mkdir()
    for part in range(FILES):
        write_tfrecord(folder / f"{part}", [example(x=[rng.bytes(RECORD_BYTES)]) for _ in range(EACH)])
    size = sum(path.stat().st_size for path in folder.iterdir())
    here = cleanup(Front(files_in(folder)))
    data = Dataset(files := f"http://{here.address}/{{0..{FILES - 1}}}")
    alone = Loader(data, GLOBAL_SIZE // RANKS, workers=0, **OPTIONS).split(RANKS)
    expected = [digests(rank, 2) for rank in alone]
    steps = len(expected[0]) // 2

    hosts = cleanup(switched_hosts(*ADDRESSES))
    # Each node has the store on its own loopback, so that only Ray's traffic is on the wire.
    stores = [cleanup(Remote(host)) for host in hosts]
    for store in stores:
        store.do(
            "import psutil; from tests.stores import *; web = Front(files_in(folder), port).__enter__()",
            folder=folder,
            port=here.server_port,
        )

    def counts():
        each = "web.sent.total(), psutil.net_io_counters(pernic=True)['wire'].bytes_sent"
        return np.sum(on_all(stores, each), axis=0)

    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "TEST_HEAD_IP": ADDRESSES[0]}
    settings |= QUICK_TO_NOTICE | {"RAY_health_check_timeout_ms": "10000"}
    cluster = cleanup(running_cluster(1, network=hosts[0], **settings))
    for number in (1, 2, 3):
        cleanup(join(cluster, hosts[number], ADDRESSES[number], number))
    service = serve(cluster, tmp_path, cleanup, hosts[0], count=4)
    service.pids(4)
    trainers = [cleanup(trainer_on(cluster, hosts, rank // 2)) for rank in range(RANKS)]
    for rank, trainer in enumerate(trainers):
        options = OPTIONS | {"rank": rank, "world_size": RANKS, "service": "main", "prefetch": "2MiB"}
        trainer.do("from tests.internals import await_workers", files=files, options=options)
        trainer.do("loader = Loader(Dataset(files), size, **options)", size=GLOBAL_SIZE // RANKS)
    on_all(trainers, "bool((loader.describe(), await_workers(loader)))")

    before = counts()
    assert on_all(trainers, "digests(loader)") == [each[:steps] for each in expected]
    fetched, crossed = (counts() - before) / size
    print(f"\nThe data was fetched {fetched:.2f} times, and {crossed:.1%} of it crossed between nodes.")
    assert 1 <= fetched <= 1.15 and crossed < 0.1

    seen = on_all(trainers, "take(batches := iter(loader), steps)", steps=STEPS_BEFORE_LOSS)
    state = trainers[7].get("loader.state_dict()")
    kill_all([*processes_of_node(cluster, 3), *(trainer.process for trainer in trainers[6:])])
    for trainer in trainers[6:]:
        trainer.process.wait()
    rest = on_all(trainers[:6], "take(batches, steps)", steps=steps)
    assert [a + b for a, b in zip(seen, rest, strict=False)] == [each[steps:] for each in expected[:6]]

    # The lost ranks come back on another node, whose worker has none of their shards.
    moved = cleanup(trainer_on(cluster, hosts, 1))
    moved.do("loader = Loader(Dataset(files), size, **options)", files=files, options=options, size=12)
    moved.do("loader.load_state_dict(state)", state=state)
    assert moved.get("digests(loader)") == expected[7][steps + STEPS_BEFORE_LOSS :]

    for rank in alone:
        rank.set_epoch(1)
    wanted = global_indices(alone)[STEPS_BEFORE_LOSS:]
    for world_size in (4, 16, 3):
        ranks = Loader(data, GLOBAL_SIZE // world_size, shuffle=True, workers=0).split(world_size)
        for rank in ranks:
            rank.load_state_dict(state)
        assert global_indices(ranks) == wanted
