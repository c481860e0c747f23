"""A real Ray cluster of several nodes on loopback, as a process: python -m tests.cluster FOLDER CPUS...

It prints its address, and runs until its input closes. Each node has a cache folder of its own, and
the label number=N. The first is the head.
"""

import os
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from tests.helpers import start

QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


@contextmanager
def running_cluster(*cpus, network=(), **settings):
    """Gives the environment of a trainer on the first node. `settings` are further variables."""
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="ray-", ignore_cleanup_errors=True) as folder:
        variables = QUIET | {"RAY_TMPDIR": folder} | settings
        process = start(
            [*network, sys.executable, "-m", "tests.cluster", folder, *map(str, cpus)], **variables
        )
        try:
            address = process.stdout.readline().strip()
            assert address, process.stderr.read()
            yield variables | {"RAY_ADDRESS": address, "SHARDLOADER_CACHE_DIR": f"{folder}/cache-0"}
        finally:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.Error):
                    member.kill()
            process.communicate()


@contextmanager
def join(cluster, host, address, number):
    """Adds a node with one CPU, in the network that the words `host` lead to."""
    words = ["start", "--block", "--address", cluster["RAY_ADDRESS"], f"--node-ip-address={address}"]
    words += ["--num-cpus=1", "--num-gpus=0", '--resources={"TPU": 0}', "--object-store-memory=200000000"]
    folder = cluster["RAY_TMPDIR"]
    variables = cluster | {
        "TEST_NODE": f"{folder}/{number}",
        "SHARDLOADER_CACHE_DIR": f"{folder}/cache-{number}",
    }
    node = start([*host, sys.executable, "-m", "ray.scripts.scripts", *words], **variables)
    try:
        assert any("Ray runtime started" in line for line in node.stdout), node.stderr.read()
        yield
    finally:
        for process in processes_of_node(cluster, number):
            with suppress(psutil.Error):
                process.kill()
        node.communicate()


def processes_of_node(cluster, number):
    """All that Ray runs on a node, known by a variable that they inherit."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_NODE") == f"{cluster['RAY_TMPDIR']}/{number}":
                found.append(process)
    return found


def main():
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    folder, *cpus = sys.argv[1:]
    # The API server is what asks cloud metadata addresses and reports usage.
    with mock.patch.multiple(Node, **dict.fromkeys(("start_api_server", "start_log_monitor"), mock.DEFAULT)):
        cluster = Cluster()
        for number, count in enumerate(cpus):
            os.environ["SHARDLOADER_CACHE_DIR"] = str(Path(folder, f"cache-{number}"))
            os.environ["TEST_NODE"] = f"{folder}/{number}"
            cluster.add_node(
                num_cpus=int(count),
                num_gpus=0,
                resources={"TPU": 0},
                labels={"number": str(number)},
                node_ip_address=os.environ.get("TEST_HEAD_IP"),
                include_dashboard=False,
            )
    print(cluster.address, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
