"""Whole nodes that die or are cut off. Each test has a cluster of its own."""

import sys
from contextlib import suppress

import psutil
import pytest

from tests.cluster import processes_of_node, running_cluster
from tests.helpers import eventually, is_gone, run, start
from tests.loader.service.conftest import Service, command, write_config
from tests.network import needs_network_namespace, two_hosts

pytestmark = pytest.mark.ray

# By default Ray takes up to a minute to give a node up.
QUICK_TO_NOTICE = {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}


def serve(cluster, folder, cleanup, prefix=(), **workers):
    served = command("serve", write_config(folder, name="main", workers=workers), prefix=prefix, **cluster)
    assert served.returncode == 0, served.stderr
    service = Service("main", cluster, prefix)
    cleanup(service.admin)
    return service


def kill_all(processes):
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def test_a_lost_nodes_workers_move_to_another_with_or_without_a_service(tmp_path, cleanup, stream):
    cluster = cleanup(running_cluster(1, 1, **QUICK_TO_NOTICE))
    service = serve(cluster, tmp_path, cleanup, count=2)
    served, unserved = stream(service), stream(service, service=None, workers=2)
    for training in (served, unserved):
        training.use_all(2)
    doomed = processes_of_node(cluster, 1)
    assert sum(process.name().startswith("ray::Actor") for process in doomed) == 2

    kill_all(doomed)
    for training in (served, unserved):
        training.go_on(300)
    service.pids(2, without=[process.pid for process in doomed])
    for training in (served, unserved):
        training.use_all(2)
        training.go_on()

    # Its own workers end with a trainer, however it ends. The service's stay.
    workers = [p for p in processes_of_node(cluster, 0) if p.name().startswith("ray::Actor")]
    assert len(workers) == 4
    unserved.trainer.end()
    eventually(lambda: {p.pid for p in workers if not is_gone(p)} == set(service.pids(2)))


@needs_network_namespace
def test_a_partition_changes_nothing_whether_it_heals_or_lasts(tmp_path, cleanup, stream):
    here, there = cleanup(two_hosts("10.99.0.1", "10.99.0.2"))
    settings = QUICK_TO_NOTICE | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "TEST_HEAD_IP": "10.99.0.1"}
    cluster = cleanup(running_cluster(1, network=here, RAY_health_check_timeout_ms="3000", **settings))
    joining = ["start", "--block", "--address", cluster["RAY_ADDRESS"], "--node-ip-address=10.99.0.2"]
    joining += ["--num-cpus=1", "--num-gpus=0", '--resources={"TPU": 0}', "--object-store-memory=100000000"]
    variables = cluster | {"TEST_NODE": f"{cluster['RAY_TMPDIR']}/1", "SHARDLOADER_CACHE_DIR": tmp_path}
    node = start([*there, sys.executable, "-m", "ray.scripts.scripts", *joining], **variables)
    try:
        assert any("Ray runtime started" in line for line in node.stdout), node.stderr.read()
        service = serve(cluster, tmp_path, cleanup, here, count=2)
        far = [p.pid for p in processes_of_node(cluster, 1) if p.pid in service.pids(2)]
        assert len(far) == 1
        training = stream(service)
        training.use_all(2)

        def is_served_from_afar():
            before = training.stats()["pieces"]["object_store"]
            training.go_on()
            return training.stats()["pieces"]["object_store"] > before + 5

        def lose_every_packet(is_lost):
            # Frames to a wrong address vanish. A downed link would give errors at once, which is easier.
            change = (
                ["replace", "10.99.0.2", "lladdr", "02:00:00:00:00:01"] if is_lost else ["del", "10.99.0.2"]
            )
            run([*here, "ip", "neighbour", *change, "dev", "wire"])

        eventually(is_served_from_afar)
        lose_every_packet(True)
        training.go_on(200)
        assert not is_served_from_afar() and training.stats()["retries"] > 0
        lose_every_packet(False)
        eventually(is_served_from_afar, 60)

        lose_every_packet(True)
        training.go_on(200)
        service.pids(2, without=far)
        training.use_all(2)
        training.go_on()
    finally:
        kill_all(processes_of_node(cluster, 1))
        node.communicate()
