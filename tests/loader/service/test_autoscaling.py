"""A service that sizes itself, under Ray's own autoscaler with its fake provider of nodes."""

import json
import sys
import tempfile
from pathlib import Path

import pytest

from loader import Dataset, Loader
from tests.cluster import QUIET, processes_of_node
from tests.helpers import eventually, run
from tests.loader.outside import held
from tests.loader.service.conftest import command
from tests.loader.service.test_losing_nodes import kill_all
from tests.network import loopback_only, needs_network_namespace
from tests.remote import Remote, take

pytestmark = [pytest.mark.ray, needs_network_namespace]

HEAD = (
    "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"  # which the provider takes its head's id to be
)
SMALL = {"object_store_memory": 100_000_000, "TPU": 0}
CLUSTER = {
    "cluster_name": "fake",
    "max_workers": 4,
    "idle_timeout_minutes": 0.05,
    "provider": {
        # Under its own type it reads a file of defaults that Ray's wheel lacks.
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": HEAD,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "data": {"resources": {"CPU": 2, **SMALL}, "node_config": {}, "min_workers": 0, "max_workers": 3},
        "gpu": {
            "resources": {"CPU": 8, "GPU": 1, **SMALL},
            "node_config": {},
            "min_workers": 0,
            "max_workers": 1,
        },
    },
    **{key: {} for key in ("auth", "file_mounts")},
    "cluster_synced_files": [],
    **{f"{kind}_commands": [] for kind in ("setup", "head_setup", "worker_setup", "initialization")},
}

TRAINER = """
import threading
loader = connect(url, "train", token=token)
seen, pause = [], 0.3
def train():
    for batch in loader.forever():
        seen.append(digest(batch))
        time.sleep(pause)
threading.Thread(target=train, daemon=True).start()
"""


@pytest.fixture
def cluster():
    """Started by hand, since Ray's own helper for this would stop every Ray on the machine."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp", prefix="ray-", ignore_cleanup_errors=True) as folder,
        loopback_only() as network,
    ):
        Path(folder, "ray_bootstrap_config.yaml").write_text(
            "{}"
        )  # so that Ray doesn't ask which cloud it is on
        Path(folder, "cluster.yaml").write_text(json.dumps(CLUSTER))
        variables = QUIET | {"HOME": folder, "RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": "0" * 64}
        variables |= {"RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}
        fake = {"RAY_FAKE_CLUSTER": 1, "RAY_enable_autoscaler_v2": 1, "AUTOSCALER_UPDATE_INTERVAL_S": 1}
        fake |= {
            "RAY_CLOUD_INSTANCE_ID": HEAD,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD,
            "TEST_NODE": f"{folder}/0",
        }
        words = [
            "start",
            "--head",
            f"--autoscaling-config={folder}/cluster.yaml",
            "--num-cpus=0",
            "--num-gpus=0",
        ]
        words += ['--resources={"TPU": 0}', "--include-dashboard=false", "--object-store-memory=100000000"]
        try:
            run([*network, sys.executable, "-m", "ray.scripts.scripts", *words], **variables | fake)
            yield network, variables | {"RAY_ADDRESS": "127.0.0.1:6379"}
        finally:
            eventually(lambda: kill_all(found := processes_of_node(variables, 0)) or not found)


def test_nodes_come_with_the_demand_and_go_after_it_and_none_with_gpus_is_kept(cluster, cleanup):
    network, variables = cluster
    admin, trainer = cleanup(Remote(network, **variables)), cleanup(Remote(network))
    admin.do(
        "import ray; ray.init(logging_level=40, log_to_driver=False)\n"
        "from tests.loader.outside import held\n"
        "gpu_job = ray.remote(num_gpus=1)(type('Job', (), {'__module__': '__main__'})).remote()\n"
        "ray.get(gpu_job.__ray_ready__.remote())\n"
        "data = Dataset.from_arrays({'id': list(range(500))}).map(held.slowly)\n"
        "service = serve('main', loaders={'train': Loader(data, 8, shuffle=True)}, **options)",
        options={
            "workers": {"min": 1, "max": 4, "shrink_after": 6},
            "listen": "127.0.0.1:0",
            "token": held.TOKEN,
            "wait": 90,
        },
    )

    def sizes():
        """The workers that run, and the CPUs of each node but the head."""
        workers, nodes = admin.get("service.status()['workers'], [n for n in ray.nodes() if n['Alive']]")
        cpus = sorted(filter(None, (node["Resources"].get("CPU") for node in nodes)))
        return sum(each["state"] == "running" for each in workers), cpus

    assert sizes() == (1, [2, 8])
    trainer.do(TRAINER, url=admin.get("service.url"), token=held.TOKEN)
    trainer.do("pause = 0.01")
    eventually(lambda: sizes() == (4, [2, 2, 8]), 120)
    in_use = "len(loader._session._receiver._route), loader.stats()['workers']"
    eventually(lambda: trainer.get(in_use) == (2, 4), 120)
    shown = command("status", prefix=network, **variables).stdout
    assert (
        "Sizes itself from 1 to 4 workers" in shown and "Last change: from " in shown and "could use" in shown
    )
    assert "sizes itself" in command("scale", "main", 2, prefix=network, **variables).stderr

    admin.do("ray.kill(gpu_job)")
    trainer.do("pause = 0.6")
    eventually(lambda: sizes() == (1, [2]), 150)
    steps = trainer.get("len(seen)")
    seen = eventually(lambda: trainer.get("len(seen) > steps + 3 and seen", steps=steps))
    alone = Loader(Dataset.from_arrays({"id": list(range(500))}), 8, shuffle=True, workers=0)
    assert seen == take(alone.forever(), len(seen))
