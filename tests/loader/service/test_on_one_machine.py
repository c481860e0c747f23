"""A service in the foreground with no cluster, and the faults that its workers and trainers can have."""

import os
import shutil
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from loader import ConfigError, DataError, Dataset
from tests.helpers import eventually, frozen, is_gone, segments_mapped_by, start, supervised
from tests.loader.service.conftest import WITH_FAULTS, Service, command, write_config
from tests.remote import Remote

pytestmark = [pytest.mark.ray, pytest.mark.skipif(sys.platform != "linux", reason="these look into /proc")]

NAME = f"tests-{os.getpid()}"


@contextmanager
def serving(folder, name, workers):
    config = write_config(folder, name=name, workers=workers)
    server = start(
        [sys.executable, "-m", "loader", "serve", config], SHARDLOADER_CACHE_DIR=folder, **WITH_FAULTS
    )
    try:
        assert any("Ctrl-C stops it" in line for line in server.stdout), server.stderr.read()
        yield server
    finally:
        server.kill()
        server.communicate()


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """Its trainers have another cache folder, so only the name leads them to its Ray."""
    with serving(tmp_path_factory.mktemp("served"), NAME, 2):
        service = Service(NAME, {})
        with service.admin:
            yield service


@pytest.fixture
def folder(mixed_folder, tmp_path):
    """A copy of the data, to put faults beside."""
    return shutil.copytree(mixed_folder, tmp_path / "data")


def test_killed_frozen_and_hung_workers_are_replaced_and_their_places_reported(service, stream, folder):
    service.scale(3)
    killed, stopped, hung = pids = service.pids(3)
    processes = list(map(psutil.Process, pids))
    training = stream(service, folder, timeout=40)
    training.use_all(3)
    os.mkfifo(folder / f".hang-{hung}")
    with frozen(stopped):
        os.kill(killed, signal.SIGKILL)
        training.go_on(300)
        service.pids(3, without=pids)
        assert all(map(is_gone, processes))
    training.use_all(3)
    training.go_on()

    replaced = {entry["pid"]: entry for entry in training.stats()["replaced"]}
    assert replaced.keys() == set(pids)
    assert "died" in replaced[killed]["reason"] and "frozen" in replaced[stopped]["reason"]
    assert "no progress" in replaced[hung]["reason"] and "pipe.read_bytes()" in replaced[hung]["stack"]
    assert "pipe.read_bytes()" in service.command("status", NAME).stdout
    service.scale(2)


def test_status_keeps_showing_where_the_time_goes_until_it_is_interrupted(service, cleanup):
    trainer = cleanup(service.remote())
    trainer.do("data = Dataset.from_arrays(range(99)).map(lambda record: time.sleep(0.01) or record)")
    trainer.do("loader = Loader(data, 4, service=name, name='slow'); list(loader)", name=NAME)
    eventually(lambda: any(each["bottleneck"] == "transform" for each in service.status()["trainers"]))
    eventually(lambda: sum(each["transform_seconds"] for each in service.status()["workers"]) > 0.99)
    watcher = start([sys.executable, "-m", "loader", "status", NAME, "--watch"])
    try:
        verdicts = (line for line in watcher.stdout if line.startswith("slow, rank 0: The trainer waits"))
        assert all("busy in your map" in next(verdicts) for _ in range(2))
    finally:
        watcher.send_signal(signal.SIGINT)
        errors = watcher.communicate(timeout=30)[1]
    assert "Traceback" not in errors


def test_a_straggler_is_given_little_of_the_work_until_it_recovers(service, stream, folder):
    def calls():
        return [worker["calls"] for worker in service.status()["workers"]]

    def shares():
        before, pieces = calls(), training.stats()["pieces"]["segment"]
        training.go_on(600)
        pieces = training.stats()["pieces"]["segment"] - pieces
        eventually(lambda: sum(calls()) - sum(before) > 0.9 * pieces)
        return [(now - then) / pieces for now, then in zip(calls(), before, strict=True)]

    pids = service.pids(2)
    training = stream(service, folder)
    training.use_all(2)
    (slow := folder / f".slow-{pids[0]}").write_text("0.5")
    assert shares()[0] < 0.1
    slow.unlink()
    eventually(lambda: shares()[0] > 0.25, 60)
    assert service.pids(2) == pids


def test_a_record_that_crashes_its_worker_is_named_or_skipped(service, stream, folder, cleanup):
    (folder / ".crash").write_text("500 508")
    bystander = stream(service)
    bystander.use_all(2)
    trainer = cleanup(service.remote())
    trainer.do("data = Dataset(folder, fields=['id', 'tokens']); seen = []", folder=folder)

    trainer.begin("[seen.append(batch.step) for batch in Loader(data, 100, service=name)]", name=NAME)
    bystander.go_on(500)
    with pytest.raises(DataError, match=r"4.tfrecord, record 392, byte \d+: crashes .* \(SIGABRT\)"):
        trainer.result()
    assert trainer.get("seen") == [0, 1, 2, 3, 4]

    trainer.do("loader = Loader(data, 100, service=name, shuffle=True, on_error='skip')")
    one_epoch = "sorted(i for batch in loader for i in batch['id'][batch.mask].tolist())"
    for _ in range(4):
        assert trainer.get(one_epoch) == [i for i in range(1108) if i not in (500, 508)]
    stats = trainer.get("loader.stats()")
    assert sorted(entry["index"] for entry in stats["skipped"]) == [500] * 4 + [508] * 4

    # Once known, they cost no more workers.
    trainer.do("for _ in range(40): list(loader)")
    pids = eventually(lambda: all(map(psutil.pid_exists, found := service.pids(2))) and found)  # status lags
    trainer.do("for _ in range(40): list(loader)")
    bystander.go_on()
    assert service.pids(2) == pids


def test_a_stalled_or_killed_trainer_holds_up_no_other_and_leaves_nothing(service, stream):
    pids = service.pids(2)
    victim, neighbour = stream(service), stream(service, seed=1)
    for training in (victim, neighbour):
        training.use_all(2)
        training.go_on()
    segments = segments_mapped_by(victim.trainer.pid)
    assert segments & set.union(*map(segments_mapped_by, pids))

    victim.trainer.begin("take(batches, 10**9)")
    with frozen(victim.trainer.pid):
        neighbour.go_on(300)
        assert not psutil.Process(victim.trainer.pid).children()
        os.killpg(victim.trainer.pid, signal.SIGKILL)
    eventually(lambda: not segments & set.union(*map(segments_mapped_by, pids)))
    eventually(
        lambda: [trainer["pid"] for trainer in service.status()["trainers"]] == [neighbour.trainer.pid]
    )
    stream(service).go_on()
    neighbour.go_on()
    assert service.pids(2) == pids and neighbour.stats()["replaced"] == []


def test_ranks_that_disagree_are_both_told_and_other_jobs_are_not(service, mixed_folder, numbered, cleanup):
    launcher = {"WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": 29500}
    ranks = [cleanup(service.remote(RANK=rank, **launcher)) for rank in range(2)]
    data = Dataset(mixed_folder, fields=["id"])

    def begin(trainer, steps=2, dataset=data, **options):
        options = {"batch_size": 10, "service": NAME} | options
        trainer.do("batches = Loader(dataset, **options).forever()", dataset=dataset, options=options)
        trainer.get("take(batches, steps)", steps=steps)

    # A peek at a loader of one's own, a rank that is ahead, and a group with data of its own are no fault.
    begin(ranks[0], steps=1, batch_size=3)
    ranks[0].do("peeked = batches")
    begin(ranks[1])
    ranks[1].do("train = batches")
    begin(ranks[1], batch_size=20)
    begin(ranks[0])
    for rank, trainer in enumerate(ranks):
        begin(trainer, seed=rank, rank=rank, world_size=3)
        begin(trainer, seed=rank, job=f"job-{rank}")
    begin(ranks[0], batch_size=20)

    for job, difference, told in [
        (None, {"seed": 5}, r"job '.*:29500' disagree.* Rank 0 \(pid .* has seed=0. Rank 1 .* has seed=5"),
        ("a", {"batch_size": 11}, "has batch_size=10.* has batch_size=11"),
        ("b", {"dataset": numbered(50)}, "has the data of .*mixed.* has the data of .*numbered-50"),
    ]:
        begin(ranks[0], job=job, shuffle=True)
        with pytest.raises(ConfigError, match=told):
            begin(ranks[1], job=job, shuffle=True, **difference)
        with pytest.raises(ConfigError, match="disagree"):
            ranks[0].get("eventually(lambda: not next(batches))")


def test_a_job_restarted_with_other_settings_is_not_held_to_its_old_ones(service, stream, cleanup):
    successor = cleanup(service.remote())
    successor.do("import ray")
    first = stream(service, job="again", rank=1, world_size=2)
    first.go_on()
    first.trainer.end()
    stream(service, trainer=successor, job="again", rank=0, world_size=3, batch_size=5).go_on()


@pytest.mark.parametrize("way", ["Ctrl-C", "loader stop"])
def test_a_foreground_service_ends_and_leaves_nothing(tmp_path, way):
    name = f"brief-{os.getpid()}"
    with serving(tmp_path, name, 1) as server:
        processes = supervised(tmp_path)
        runtime_folder = Path(processes[0].cmdline()[-4])
        if way == "Ctrl-C":
            assert "already running on this machine" in command("serve", tmp_path / f"{name}.yaml").stderr
            os.killpg(server.pid, signal.SIGINT)
        else:
            assert command("stop", name).returncode == 0
        assert server.wait(30) == 0 and server.stderr.read() == ""
    eventually(lambda: all(map(is_gone, processes)) and not runtime_folder.exists())
    assert f"no service {name!r} on this machine" in command("status", name).stderr


def test_a_wrong_name_is_refused_without_starting_ray(service, cleanup):
    trainer = cleanup(service.remote())
    with pytest.raises(ConfigError, match=f"no service '{NAME}x' on this machine. Did you mean '{NAME}'"):
        trainer.get("connect(name, 'train')", name=f"{NAME}x")
    assert not trainer.get("'ray' in os.sys.modules")


def test_of_two_scripts_that_serve_one_name_at_once_the_second_is_told_so(cleanup, tmp_path):
    first, second, name = cleanup(Remote()), cleanup(Remote()), f"twice-{os.getpid()}"
    second.do(
        "from loader.cluster.connect import CONNECTION\n"
        "def late(*arguments, attach=CONNECTION.attach):\n"
        "    flag.touch(); eventually(lambda: not flag.exists(), 100); attach(*arguments)\n"
        "CONNECTION.attach = late",
        flag=(flag := tmp_path / "starting"),
    )
    second.begin("serve(name, workers=1)", name=name)
    eventually(flag.exists, 100)
    first.do("service = serve(name, workers=1)", name=name)
    flag.unlink()
    with pytest.raises(ConfigError, match="already running on this machine"):
        second.result()
    assert len(first.get("service.status()")["workers"]) == 1
