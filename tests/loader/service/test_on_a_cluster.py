"""A service on the second of three real nodes. Trainers are on the first, and the third lacks the package."""

import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

from loader import ConfigError, DataError, Dataset, Loader, WorkerError
from tests.cluster import running_cluster
from tests.helpers import digests, eventually, frozen, is_gone
from tests.loader.service.conftest import WITH_FAULTS, Service, command, write_config
from tests.writers import example, write_tfrecord

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def cluster():
    with running_cluster(0, 3, 0, **WITH_FAULTS) as variables:
        yield variables


@pytest.fixture(scope="module")
def config(tmp_path_factory, mixed_folder):
    dataset = {"files": str(mixed_folder), "fields": ["id", "tokens"]}
    return write_config(
        tmp_path_factory.mktemp("config"),
        name="main",
        workers={"count": 2, "cpus": 1, "labels": {"number": "1"}},
        loaders={
            "train": {"dataset": dataset, "batch_size": 50, "shuffle": True, "seed": 7},
            "validation": {"dataset": dataset, "batch_size": 300},
        },
    )


@pytest.fixture(scope="module")
def service(cluster, config):
    variables = dict(cluster)
    address = variables.pop("RAY_ADDRESS")
    served = command("serve", config, "--address", address, **variables)
    assert served.stdout.splitlines() == [
        "train: 1,108 records; id, tokens",
        "validation: 1,108 records; id, tokens",
        "Service 'main' is running with 2 workers.",
    ], served.stderr
    service = Service("main", cluster)
    with service.admin:
        yield service


def test_connect_gives_the_held_settings_with_overrides(service, mixed_folder, cleanup):
    trainer = cleanup(service.remote())
    trainer.do("train = connect('main', 'train', rank=1, world_size=2); val = connect('main', 'validation')")
    data = Dataset(mixed_folder, fields=["id", "tokens"])
    train = Loader(data, 50, shuffle=True, seed=7, rank=1, world_size=2, workers=0)
    validation = Loader(data, 300, workers=0)
    for _ in range(2):
        assert trainer.get("digests(train)") == digests(train)
        assert trainer.get("digests(val)") == digests(validation)
    stats = trainer.get("train.stats()")
    assert stats["workers"] == 2 and stats["pieces"]["object_store"] and not stats["pieces"]["segment"]

    eventually(lambda: [t["batches"] for t in service.status()["trainers"]] == [24, 8])
    shown = service.command("status").stdout
    assert "2 of 2 workers running" in shown and "train, validation" in shown
    assert all(str(pid) in shown for pid in [*service.pids(2), trainer.pid])
    listed = json.loads(service.command("status", "main", "--json").stdout)["trainers"]
    assert [(t["pid"], t["rank"], t["world_size"]) for t in listed] == [
        (trainer.pid, 1, 2),
        (trainer.pid, 0, 1),
    ]

    with pytest.raises(ConfigError, match=r"no loader 'valid'. Did you mean 'validation'"):
        trainer.get("connect('main', 'valid')")
    with pytest.raises(ConfigError, match=r"no service 'mian' .* Did you mean 'main'"):
        trainer.get("len(list(Loader(train.dataset, 5, service='mian')))")


def test_serving_again_changes_nothing_and_other_settings_are_refused(service, config, tmp_path):
    pids = service.pids(2)
    assert service.command("serve", config).returncode == 0
    refused = service.command("serve", write_config(tmp_path, name="main", workers=1))
    assert refused.returncode == 1 and "already running, with other settings" in refused.stderr
    assert service.pids(2) == pids


def test_workers_join_and_leave_while_training_runs(service, stream):
    training = stream(service)
    training.use_all(2)
    assert service.command("scale", "main", 3).stdout == "Service 'main' has 3 workers.\n"
    training.use_all(3)
    training.go_on()
    assert training.stats()["workers"] == 3
    leaving = [psutil.Process(pid) for pid in service.pids(3)]

    service.scale(1)
    training.use_all(1)
    service.scale(0)
    training.trainer.begin("take(batches, 100)")
    eventually(lambda: all(map(is_gone, leaving)))
    service.scale(2)
    training.check(training.trainer.result())


def test_training_needs_no_manager_and_a_restarted_one_keeps_the_workers(service, stream):
    service.scale(3)
    pids, manager = service.pids(3), service.manager_pid()
    training = stream(service)
    training.use_all(3)
    with frozen(manager):
        training.go_on(300)
        os.kill(manager, signal.SIGKILL)
    training.go_on()
    assert service.pids(3) == pids and service.manager_pid() != manager
    eventually(lambda: [trainer["pid"] for trainer in service.status()["trainers"]] == [training.trainer.pid])
    service.scale(2)
    training.use_all(2)


def test_a_frozen_manager_is_restarted_by_a_trainer(service, stream):
    pids, manager = service.pids(2), psutil.Process(service.manager_pid())
    training = stream(service)
    training.trainer.do(
        "from loader.cluster import client, heartbeat; heartbeat._ANSWER_SECONDS = client._FROZEN_SECONDS = 3"
    )
    training.go_on()
    with frozen(manager.pid):
        eventually(lambda: is_gone(manager))
    training.go_on()
    assert service.pids(2) == pids


def test_a_manager_and_a_worker_that_were_removed_come_back(service, config, stream):
    pids = service.pids(2)
    training = stream(service)
    training.use_all(2)
    service.admin.do("import ray\nfor n in (None, 0): ray.kill(names.find(names.actor_name(name, n)))")
    training.go_on()
    with pytest.raises(ConfigError, match="its own actor was removed"):
        service.status()
    assert service.command("serve", config).returncode == 0
    assert service.pids(2, without=pids[:1])[1] == pids[1]

    service.admin.do("ray.kill(names.find(names.actor_name(name, 1)))")
    service.pids(2, without=pids)
    training.go_on()
    training.use_all(2)


def test_resuming_on_a_node_with_no_index_scans_nothing_there(service, tmp_path, cleanup):
    path = write_tfrecord(tmp_path / "data", [example(id=[i]) for i in range(30)])
    before = Loader(Dataset(path), 10, workers=0)
    next(iter(before))
    trainer = cleanup(service.remote())
    trainer.do("loader = Loader(Dataset(path), 10, service='main')", path=path)
    trainer.do("loader.load_state_dict(state)", state=before.state_dict())
    assert trainer.get("[int(batch['id'][0]) for batch in loader]") == [10, 20]
    assert trainer.get("__import__('loader.executors.inline').executors.inline.LOCAL_INDEXER.scans") == 0


def test_arrays_in_memory_reach_workers_on_another_node(service, cleanup):
    arrays = {"x": np.arange(300_000).reshape(-1, 300), "name": [str(i) for i in range(1000)]}
    trainer = cleanup(service.remote())
    trainer.do(
        "loader = Loader(Dataset.from_arrays(arrays), 64, shuffle=True, service='main')", arrays=arrays
    )
    assert trainer.get("digests(loader)") == digests(
        Loader(Dataset.from_arrays(arrays), 64, shuffle=True, workers=0)
    )


def test_another_version_or_token_is_refused(service, cleanup):
    trainer = cleanup(service.remote())
    trainer.do("import loader.cluster.client; loader.cluster.client.__version__ = '0.0.1'")
    trainer.do("import sys; sys.modules['loader.cluster.manager'] = None")  # as if its class had moved
    with pytest.raises(WorkerError, match=r"caller has shardloader 0.0.1, but host .* Install the same"):
        trainer.get("connect('main', 'train')")
    for variables in ({"RAY_AUTH_TOKEN": "wrong"}, {"RAY_AUTH_MODE": "disabled"}):
        refused = command("stop", "main", **service.variables | variables)
        assert refused.returncode == 1 and "token" in refused.stderr and "Traceback" not in refused.stderr
    service.pids(2)


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="needs /proc")
def test_files_that_the_workers_cannot_see_are_named(service, tmp_path, cleanup):
    write_tfrecord(tmp_path / "data", [example(id=[1])])
    # Each process finds something else at this path, as nodes do at a path on their own disks.
    path = "/proc/self/cwd/data"
    trainer = cleanup(service.remote())
    trainer.do("os.chdir(folder); data = Dataset(path)", folder=tmp_path, path=path)
    for is_indexed_by_trainer in (False, True):
        if is_indexed_by_trainer:
            assert trainer.get("len(data)") == 1
        with pytest.raises(DataError, match=f"{path}: can't be read on host .* on every node"):
            trainer.get("len(list(Loader(data, 1, service='main', timeout=20)))")


@pytest.mark.parametrize(
    ("workers", "wait", "problem"),
    [
        ({"count": 2, "cpus": 1}, 10, r"no room for 1 of the 2 workers.*3 CPUs, labels {'number': '1'}"),
        ({"count": 1, "labels": {"number": "7"}}, 1, "no room .* on a node labelled {'number': '7'}"),
        (
            {"count": 1, "labels": {"number": "2"}},
            60,
            "every node has shardloader.*No module named 'workers'",
        ),
    ],
)
def test_workers_that_cannot_start_are_explained_and_leave_nothing(service, tmp_path, workers, wait, problem):
    service.pids(2)
    refused = service.command("serve", write_config(tmp_path, name="large", workers=workers), "--wait", wait)
    assert refused.returncode == 1 and re.search(problem, refused.stderr, re.DOTALL), refused.stderr
    assert service.admin.get("admin.running()") == ["main"]


def test_a_trainer_is_told_when_its_service_has_no_room_or_is_stopped(service, tmp_path, stream, cleanup):
    config = write_config(tmp_path, name="other", workers={"count": 1, "cpus": 2})
    assert service.command("serve", config, "--wait=0").returncode == 0
    other = Service("other", service.variables)
    cleanup(other.admin)
    training = stream(other, timeout=6)
    with pytest.raises(WorkerError, match=r"'other' has no running workers.* no room"):
        training.go_on()

    service.scale(1)
    (worker,) = map(psutil.Process, other.pids(1))
    training.go_on()
    assert other.command("stop", "other").stdout == "Service 'other' has stopped.\n"
    with pytest.raises(WorkerError, match="as when a service is stopped"):
        training.trainer.do("seen = []\nwhile True: seen += take(batches, 1)")
    assert is_gone(worker)

    assert service.command("serve", config).returncode == 0
    training.check(training.trainer.get("seen + take(batches, 100)"))
    service.admin.do("admin.stop('other')")
    service.scale(2)
