"""The supervisor. Each test has a cache folder of its own, and so a Ray of its own."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.helpers import ROOT, eventually, is_gone, python_command, run, start, supervised
from tests.network import counting_way_out, needs_network_namespace

pytestmark = pytest.mark.ray

TRAINER = """
    import sys
    from loader import Dataset, Loader
    from tests.internals import await_workers
    loader = Loader(Dataset(sys.argv[1], fields=["id", "image"]), 100, workers=1)
    for line in sys.stdin:
        await_workers(loader)
        print(sum(batch.global_count for _ in range(20) for batch in loader), flush=True)
"""


def feed(trainer):
    trainer.stdin.write("\n")
    trainer.stdin.flush()


def runtime_folder(supervisor):
    return Path(supervisor.cmdline()[-4])


def assert_all_ends(processes, folder):
    eventually(lambda: all(map(is_gone, processes)) and not folder.exists())


@pytest.fixture
def launch(tmp_path):
    started = []

    def launch_one(command, **variables):
        started.append(start(command, SHARDLOADER_CACHE_DIR=tmp_path, **variables))
        return started[-1]

    yield launch_one
    for process in started:
        process.kill()
        process.communicate() if not process.stdin.closed else process.wait()


def test_trainers_share_one_ray_that_outlives_any_and_ends_with_the_last(launch, mixed_folder, tmp_path):
    trainers = [launch(python_command(TRAINER, mixed_folder)) for _ in range(3)]
    for trainer in trainers:
        feed(trainer)
    assert [trainer.stdout.readline() for trainer in trainers] == ["22160\n"] * 3
    processes = supervised(tmp_path)
    folder = runtime_folder(processes[0])
    assert len(list(folder.glob("r/session_2*"))) == 1
    assert sum(process.name().startswith("ray::Actor") for process in processes) == 1

    os.killpg(trainers[0].pid, signal.SIGKILL)
    assert trainers[1].communicate() == ("", "")
    assert trainers[1].returncode == 0
    feed(trainers[2])
    assert trainers[2].stdout.readline() == "22160\n"

    trainers[2].kill()
    assert_all_ends(processes, folder)


def test_a_killed_supervisor_takes_ray_with_it_and_the_next_run_starts_clean(launch, mixed_folder, tmp_path):
    trainer = launch(python_command(TRAINER, mixed_folder))
    feed(trainer)
    trainer.stdout.readline()
    processes = supervised(tmp_path)
    folder = runtime_folder(processes[0])
    processes[0].children()[0].kill()
    assert_all_ends(processes, folder)

    successor = launch(python_command(TRAINER, mixed_folder))
    assert successor.communicate("\n") == ("22160\n", "")
    eventually(lambda: not folder.exists())


@pytest.mark.parametrize("moment", ["starting", "running"])
def test_ctrl_c_ends_everything_quietly(launch, mixed_folder, tmp_path, moment):
    arguments = ["run", str(mixed_folder), "--field=id", "--trainers=2", "--epochs=1000000"]
    command = launch([sys.executable, "-m", "loader", *arguments])
    sign = "gcs_server" if moment == "starting" else "ray::Actor"
    eventually(lambda: any(not is_gone(p) and p.name().startswith(sign) for p in supervised(tmp_path)), 60)
    if moment == "running":
        eventually(lambda: list(tmp_path.glob("index-v2/*")))
    processes = supervised(tmp_path)
    folder = runtime_folder(processes[0])
    processes += psutil.Process(command.pid).children(recursive=True)

    os.killpg(command.pid, signal.SIGINT)
    assert command.communicate(timeout=30) == ("", "")
    assert command.returncode == 130
    assert_all_ends(processes, folder)


def test_the_trainers_process_is_left_as_it_was(launch, mixed_folder):
    script = """
        import faulthandler, os, signal, sys, time
        import ray  # before the loader, so it is too late for Ray's environment switches
        from loader import Dataset, Loader

        def snapshot():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            return handlers, dict(os.environ), faulthandler.is_enabled(), os.getcwd()

        loader = Loader(Dataset(sys.argv[1], fields=["id"]), 100)
        signal.signal(signal.SIGTERM, lambda *_: print("saved at", loader.state_dict()["consumed"]))
        before = snapshot()
        while not loader.stats()["pieces"]["segment"]:  # Ray starts in the background
            list(loader)
        for batch in loader:
            if batch.step == 2:
                os.killpg(0, signal.SIGTERM)
        print(snapshot() == before, len(list(loader)))
    """
    trainer = launch(python_command(script, mixed_folder))
    assert trainer.communicate() == ("saved at 300\nTrue 12\n", "")


def test_a_home_folder_that_cannot_be_written_is_no_obstacle(launch, mixed_folder, tmp_path):
    (tmp_path / "file").touch()
    trainer = launch(python_command(TRAINER, mixed_folder), HOME=tmp_path / "file" / "home")
    assert trainer.communicate("\n") == ("22160\n", "")


def test_a_fork_or_a_shutdown_of_ray_gives_an_error_and_no_hang(launch, mixed_folder):
    script = """
        import os, sys
        from loader import Dataset, Loader, LoaderError
        from tests.internals import await_workers

        def outcome(batches):
            try:
                return len(list(batches))
            except LoaderError as error:
                return type(error).__name__

        data = Dataset(sys.argv[1], fields=["id"])
        loader = Loader(data, 554, workers=1)
        await_workers(loader)
        print(outcome(loader), flush=True)
        if os.fork() == 0:
            print(*map(outcome, [loader, Loader(data, 554), Loader(data, 554, workers=0)]), flush=True)
            os._exit(0)
        os.wait()
        sys.modules["ray"].shutdown()
        later = Loader(data, 554, workers=1)
        print(outcome(loader.forever()), await_workers(later) and outcome(later))
    """
    output, errors = launch(python_command(script, mixed_folder)).communicate()
    assert output.splitlines() == ["2", "StateError StateError 2", "WorkerError 2"], errors


@needs_network_namespace
def test_it_listens_on_loopback_only_and_sends_nothing_out(mixed_folder, tmp_path):
    script = """
        import json, sys
        import psutil, ray
        from loader import Dataset, Loader
        from tests.network import packets_out, the_way_out_counts

        loader = Loader(Dataset(sys.argv[1], fields=["id"]), 100)
        while not loader.stats()["pieces"]["segment"]:
            steps = len(list(loader))
        listening = {c.laddr.ip.removeprefix("::ffff:") for c in psutil.net_connections() if not c.raddr}
        print(json.dumps([steps, sorted(listening), packets_out(), the_way_out_counts()]))
    """
    command = ["env", "-u", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "-u", "RAY_USAGE_STATS_ENABLED"]
    command += [*counting_way_out(), *python_command(script, mixed_folder)]
    assert json.loads(run(command, SHARDLOADER_CACHE_DIR=tmp_path)) == [12, ["127.0.0.1"], 0, True]


@pytest.mark.parametrize(
    ("raylet", "starts"),
    [("sleep 2; exec {program}", 1), ("[ $(wc -l < {log}) -gt 1 ] && exec {program}", 2)],
    ids=["slower than Ray allows", "failing once"],
)
def test_a_raylet_that_is_slow_or_fails_to_start_only_delays_training(
    launch, mixed_folder, tmp_path, raylet, starts
):
    from ray._private.services import RAYLET_EXECUTABLE

    log, stand_in = tmp_path / "starts", tmp_path / "raylet"
    stand_in.write_text(f'#!/bin/sh\necho >> {log}\n{raylet.format(program=RAYLET_EXECUTABLE, log=log)} "$@"')
    stand_in.chmod(0o755)
    # For the wait for the raylet, Ray's 30 s pass in 0.3 s.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\n"
        "from types import SimpleNamespace\n"
        "if 'loader.cluster.supervisor' in ' '.join(sys.orig_argv):\n"
        "    from ray._private import node, services\n"
        f"    services.RAYLET_EXECUTABLE = {str(stand_in)!r}\n"
        "    node.time = SimpleNamespace(**vars(time) | {'monotonic': lambda: 100 * time.monotonic()})\n"
    )
    trainer = launch(python_command(TRAINER, mixed_folder), PYTHONPATH=f"{tmp_path}:{ROOT}")
    assert trainer.communicate("\n") == ("22160\n", "")
    assert len(log.read_text()) == starts


def test_one_jobs_indexing_does_not_hold_up_anothers(launch, mixed_folder, tmp_path):
    script = """
        import pathlib, sys, threading, time
        from loader import Dataset, Loader
        from tests.helpers import eventually
        from tests.internals import await_workers, in_workers

        folder, held = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2], "held")

        def slow_down(actor):
            summarise = actor._worker.indexer.summarise

            def slowly(path, opening):
                if path.endswith("4.tfrecord"):
                    held.touch()
                    while held.exists():
                        time.sleep(0.01)
                return summarise(path, opening)

            actor._worker.indexer.summarise = slowly

        def job(name):
            return Loader(Dataset(folder / name, fields=["id"]).map(lambda r: r), 50, workers=1, job=name)

        await_workers(first := job("1.tfrecord"))
        in_workers(first, slow_down)
        indexing = threading.Thread(target=lambda: print(len(job("4.tfrecord"))), daemon=True)
        indexing.start()
        eventually(held.exists)
        print(len(list(job("3.tfrecord"))), indexing.is_alive(), flush=True)
        held.unlink()
        indexing.join()
    """
    output, errors = launch(python_command(script, mixed_folder, tmp_path)).communicate(timeout=120)
    assert output == "2 True\n20\n", errors
