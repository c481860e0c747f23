"""The counters as Prometheus scrapes them from a real node's agent."""

import re

import pytest

from tests.cluster import running_cluster
from tests.helpers import ROOT
from tests.network import loopback_only, needs_network_namespace
from tests.remote import Remote

pytestmark = pytest.mark.ray

# Apart from .venv, since with them every Ray that the tests start would be slower.
EXTRAS = ROOT / ".peers/ray-metrics"

SCRAPE = """
import ray, re, urllib.request
def scrape(*wanted):
    (node,) = ray.nodes()
    token = open(os.path.expanduser("~/.ray/auth_token")).read().strip()
    url = f"http://127.0.0.1:{node['MetricsExportPort']}/metrics"
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    try:
        text = urllib.request.urlopen(request).read().decode()
    except OSError:
        return None
    return all(re.search(each, text) for each in wanted) and text
"""


@needs_network_namespace
@pytest.mark.skipif(not EXTRAS.exists(), reason="needs ray[default]'s packages, which .ci/run installs")
def test_the_counters_reach_prometheus(mixed_folder):
    settings = {"PYTHONPATH": f"{ROOT}:{EXTRAS}", "RAY_metrics_report_interval_ms": "500"}
    with (
        loopback_only() as network,
        running_cluster(1, network=network, **settings) as cluster,
        Remote(network, **cluster) as trainer,
    ):
        trainer.do(SCRAPE)
        trainer.do(
            "loader = Loader(Dataset(folder, fields=['tokens']), 100, name='train')", folder=mixed_folder
        )
        trainer.do("list(loader)")
        wanted = [
            r'ray_shardloader_trainer_records_total\{[^}]*loader="train"[^}]*rank="0"[^}]*\} 1108\.0',
            r"ray_shardloader_worker_decode_seconds_total\{[^}]*worker=",
        ]
        text = trainer.get("eventually(lambda: scrape(*wanted), 60)", wanted=wanted)
    assert {"wait_seconds", "padding_items"} <= set(
        re.findall(r"ray_shardloader_trainer_(\w+)_total\{", text)
    )
