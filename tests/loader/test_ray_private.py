"""A Ray that lacks one of the private names. `ray.init` is a stub throughout, so none is ever started."""

import tomllib

import pytest
import ray
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private import ray_constants
from ray._private.node import Node

from loader import WorkerError
from loader.cluster import ray_private
from tests.helpers import ROOT, eventually, python_command, run, supervised

ADVICE = f'Install "ray{ray_private.RAY_VERSIONS}", or use executor="threads", which needs no Ray.'


@pytest.fixture(autouse=True)
def no_ray_starts(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray would have started"))


def test_the_versions_in_the_message_are_those_that_may_be_installed():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"ray{ray_private.RAY_VERSIONS}" in dependencies


def test_the_head_has_the_resource_that_we_ask_for():
    assert ray_private.HEAD_RESOURCE == HEAD_NODE_RESOURCE_NAME


@pytest.mark.parametrize("name", ["start_api_server", "start_monitor", "start_log_monitor"])
def test_no_head_starts_unless_all_its_unwanted_parts_can_be_stopped(monkeypatch, tmp_path, name):
    monkeypatch.delattr(Node, name)
    before = dict(vars(Node))
    with pytest.raises(WorkerError, match=f"{name}.*{ADVICE}"):
        ray_private.start_head(tmp_path)
    assert vars(Node) == before


def test_a_refused_temp_dir_is_explained_and_ray_is_left_as_it_was(monkeypatch, tmp_path):
    def init(**options):
        assert Node.start_api_server is not before["start_api_server"]
        raise RuntimeError("Unknown keyword argument(s): _temp_dir")

    before = dict(vars(Node))
    monkeypatch.setattr(ray, "init", init)
    with pytest.raises(WorkerError, match=f"_temp_dir.*{ADVICE}"):
        ray_private.start_head(tmp_path)
    assert vars(Node) == before


def test_attaching_without_a_switch_is_explained(monkeypatch):
    monkeypatch.delattr(ray_constants, "ENABLE_RAY_CLUSTER")
    with pytest.raises(WorkerError, match=f"ENABLE_RAY_CLUSTER.*{ADVICE}"):
        ray_private.init_quietly("127.0.0.1:1", is_local=True)


@pytest.mark.ray
def test_the_supervisors_error_reaches_the_trainer(mixed_folder, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import ray, ray._private.node\nray.init = None\ndel ray._private.node.Node.start_api_server\n"
    )
    script = """
        import sys
        from loader import Dataset, Loader, WorkerError
        try:
            all(Loader(Dataset(sys.argv[1], fields=["id"]), 100, workers=1).forever())
        except WorkerError as error:
            print(error)
    """
    said = run(
        python_command(script, mixed_folder),
        PYTHONPATH=f"{tmp_path / 'site'}:{ROOT}",
        SHARDLOADER_CACHE_DIR=tmp_path,
    )
    assert "start_api_server" in said and ADVICE in said and "Traceback" not in said
    eventually(lambda: not supervised(tmp_path))
