import pickle
import shutil

import pytest
import yaml

from loader import ConfigError, Loader
from loader.cluster.placement import selects
from loader.cluster.spec import WorkerSpec
from loader.serving.config import read_service
from tests.helpers import ROOT
from tests.loader.outside.conftest import make_certificate
from tests.writers import example, write_tfrecord

CONFIG = """\
name: 007
workers:
  count: 3
  cpus: 0.5
  labels: {spot: no}
loaders:
  train:
    dataset: {files: data}
    batch_size: 2
"""


@pytest.fixture
def read(tmp_path):
    write_tfrecord(tmp_path / "data", [example(id=[i]) for i in range(4)])

    def read_text(text):
        (tmp_path / "service.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_service(tmp_path / "service.yaml")

    return read_text


def first_batch(held):
    return next(iter(Loader(**pickle.loads(held), workers=0)))


@pytest.mark.parametrize("text", [CONFIG, CONFIG.replace("\n", " \r\n\r\n").encode("utf-8-sig")])
def test_names_and_labels_stay_text(read, text):
    spec = read(text)
    assert (spec.name, spec.workers) == ("007", WorkerSpec(3, 0.5, {"spot": "no"}))
    assert first_batch(spec.loaders["train"])["id"].tolist() == [0, 1]
    assert spec == read(CONFIG)


def test_only_a_name_is_needed_and_workers_may_be_a_count(read):
    assert (read("name: a").workers, read("name: a").loaders) == (WorkerSpec(), {})
    assert read("name: a\nworkers: 5").workers == WorkerSpec(5, cpus=0)
    assert read("name: a\nworkers: {max: 5}").workers == WorkerSpec(cpus=1, min=1, max=5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("name: 007", "", "has no 'name'"),
        ("007", "a/b", "line 1: name is 'a/b'"),
        ("count: 3", "count: 0", "line 3: count is 0"),
        ("count: 3", "min: 3", "line 3: min is for a service that sizes itself"),
        ("count: 3", "min: 3\n  max: 2", "line 4: max is 2"),
        ("count: 3", "count: 3\n  max: 4", "line 3: count is a fixed number"),
        ("name: 007", "name: a\nlisten: 8815", "line 2: listen is '8815'"),
        ("cpus:", "cpu:", "line 4: .* Did you mean 'cpus'"),
        ("0.5", "1.5", "line 4: cpus is 1.5"),
        ("0.5", "nan", "line 4: cpus is nan"),
        ("spot: no", "spot: a b", "line 5: labels is not a selector .* `a b`"),
        ("loaders:", "loader:", "line 6: .* Did you mean 'loaders'"),
        ("batch_size: 2", "batch_size: 0", "line 9: batch_size is 0"),
        ("batch_size: 2", "rank: 2", "line 9: a service doesn't hold 'rank'"),
        ("batch_size: 2", "", "line 7: 'train' has no 'batch_size'"),
        (CONFIG, "dataset: {files: data}", "is one loader's config"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_reported_with_its_line(read, old, new, message):
    with pytest.raises(ConfigError, match=f"service.yaml.*{message}"):
        read(CONFIG.replace(old, new))


def test_a_label_selector_chooses_nodes_as_ray_does():
    nodes = [{"zone": "a"}, {"zone": "b"}, {"zone": "c"}, {}]
    chosen = {"a": [0], "!a": [1, 2, 3], "in(a, c)": [0, 2], "!in(a,b)": [2, 3]}
    for condition, numbers in chosen.items():
        assert [n for n, labels in enumerate(nodes) if selects({"zone": condition}, labels)] == numbers


def test_a_services_config_is_not_taken_for_a_loaders():
    with pytest.raises(ConfigError, match="is a service's config"):
        Loader.from_config(ROOT / "configs/service-local.yaml")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_the_example_configs_work(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "configs", tmp_path / "configs")
    (folder / "data").mkdir()
    for name in ("images", "validation"):
        write_tfrecord(
            folder / f"data/{name}-0.tfrecord", [example(image=[bytes(3072)], **{"class": [1]})] * 256
        )
    for number in range(4):
        write_tfrecord(folder / f"data/tokens-{number}.tfrecord", [example(tokens=[5] * number)])
    config_map, cluster, _, job = yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text())
    make_certificate(folder / "tls")
    monkeypatch.setenv("SHARDLOADER_SERVICE_TOKEN", "x" * 16)
    text = config_map["data"]["service.yaml"].replace("/data/", "data/").replace("/tls/", "tls/")
    (folder / "in-kuberay.yaml").write_text(text)

    local = read_service(folder / "service-local.yaml")
    assert [len(first_batch(held)["image"]) for held in local.loaders.values()] == [256, 512]
    for name in ("service-cluster.yaml", "in-kuberay.yaml"):
        spec = read_service(folder / name)
        assert first_batch(spec.loaders["train"])["tokens"].shape == (64, 3)
        assert spec.workers.labels == cluster["spec"]["workerGroupSpecs"][0]["labels"]
    (trainer,) = job["spec"]["template"]["spec"]["containers"]
    assert trainer["command"][-1].endswith(f":{spec.listen.port}/{spec.name}") and spec.listen.tls
