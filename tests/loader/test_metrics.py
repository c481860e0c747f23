"""The counters as Prometheus scrapes them from a real node's agent."""

import json
import re
from dataclasses import asdict

import pytest

from loader.metrics.stats import COUNTERS
from tests.cluster import running_cluster
from tests.helpers import ROOT
from tests.network import loopback_only, needs_network_namespace
from tests.remote import Remote
from workers.protocol.status import Usage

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


# Anything that a name may have, with what would end a label, a line or an element.
ODD_NAME = 'a"} 1\nray_fake{b="\\ <b>é\udc80'
ODD_LABEL = r'a"} 1\nray_fake{b="\ <b>\xe9\udc80'


def queried():
    """The metrics that the dashboard names, and the labels."""
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        labels = ", ".join(re.findall(r"by \((.*?)\)", target["expr"]))
        words = set(re.findall(r"\w+", re.sub(r"by \(.*?\)|\[.*?\]", "", target["expr"])))
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(re.findall(r"\w+", labels))
        metrics = words - {"sum", "max", "avg", "rate"}
        assert metrics
        yield from ((metric, set(re.findall(r"\w+", labels))) for metric in metrics)


def exported():
    """Each metric with its labels. The test below checks this against a real node."""
    trainers = {f"ray_shardloader_trainer_{name}_total": {"loader", "job", "rank"} for name in COUNTERS}
    workers = {f"ray_shardloader_worker_{name}_total": {"worker"} for name in ("calls", *asdict(Usage()))}
    return trainers | workers | {"ray_shardloader_service_workers": {"service", "state"}}


def test_each_of_the_dashboards_queries_names_real_metrics_and_labels():
    assert len(pairs := list(queried())) > 15
    assert [
        (metric, labels)
        for metric, labels in pairs
        if metric not in exported() or labels - exported()[metric]
    ] == []


@pytest.mark.ray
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
        trainer.do(
            "held = {'a': Loader(loader.dataset, 100)}\n"
            "service = serve('main', loaders=held, listen='127.0.0.1:0', token=token)\n"
            "outside = connect(service.url, 'a', token=token, name=name, job=name); list(outside)",
            token="x" * 16,
            name=ODD_NAME,
        )
        wanted = [
            r'ray_shardloader_trainer_records_total\{[^}]*loader="train"[^}]*rank="0"[^}]*\} 1108\.0',
            r'ray_shardloader_trainer_records_total\{.*loader="a\\".* 1108\.0',
            r"ray_shardloader_worker_decode_seconds_total\{[^}]*worker=",
            r'ray_shardloader_service_workers\{.*state="running".* 1\.0',
        ]
        trainer.do("text = eventually(lambda: scrape(*wanted), 60)", wanted=wanted)
        trainer.do("from prometheus_client.parser import text_string_to_metric_families as parse")
        samples = trainer.get(
            "[(each.name, each.labels) for family in parse(text) for each in family.samples]"
        )
    ours = [(name, labels) for name, labels in samples if "shardloader" in name or "fake" in name]
    assert all(exported()[name] <= labels.keys() for name, labels in ours)
    assert {
        "ray_shardloader_trainer_wait_seconds_total",
        "ray_shardloader_trainer_padding_items_total",
    } <= dict(ours).keys()
    assert {labels["loader"] for _, labels in ours if "loader" in labels} == {"train", ODD_LABEL}
