"""On local mode's Ray, a job's work runs with the job's own folder, environment and cores."""

import os
import sys
from contextlib import ExitStack

import psutil
import pytest

from loader import Dataset, Loader
from loader.cluster import sharing
from loader.cluster.local import runtime_folder
from tests.helpers import eventually, python_command, run, start
from tests.remote import Remote
from workers.common.machine import core_count

needs_two_cores = pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or core_count() < 2, reason="needs two cores to bind to"
)

REPORTING = """
class Report:
    def __init__(self):
        self.key = os.environ["STORE_KEY"]

    def __call__(self, record):
        with open("name") as file:
            seen = self.key, file.read(), os.environ.get("RANK"), sorted(os.sched_getaffinity(0))
        return {"seen": repr((seen, os.getpid()))}

os.chdir(folder)
os.sched_setaffinity(0, [core])

def seen(**options):
    with Loader(Dataset.from_arrays([1, 2]).map(Report), 1, workers=1, **options) as loader:
        return eval(list(loader)[0]["seen"][0])
"""


@pytest.fixture
def trainer(tmp_path):
    """trainer(folder, core, **variables): a function that gives what its map sees, and the worker's pid."""

    def begin(name, core, **variables):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "name").write_text(name)
        remote = stack.enter_context(Remote(SHARDLOADER_CACHE_DIR=tmp_path / "cache", **variables))
        remote.do(REPORTING, folder=tmp_path / name, core=core)
        return lambda **options: remote.get("seen(**options)", options=options)

    with ExitStack() as stack:
        yield begin


@needs_two_cores
@pytest.mark.ray
def test_two_jobs_each_have_their_own(trainer):
    cores = sorted(os.sched_getaffinity(0))
    first, second = trainer("a", cores[0], STORE_KEY="A"), trainer("b", cores[1], STORE_KEY="B")
    assert first()[0] == ("A", "a", None, cores[:1])
    assert second()[0] == ("B", "b", None, cores[1:2])


@needs_two_cores
@pytest.mark.ray
def test_ranks_share_a_worker_that_takes_on_the_variables_and_cores_of_each(trainer):
    cores, job = sorted(os.sched_getaffinity(0)), {"MASTER_ADDR": "localhost", "MASTER_PORT": 9}
    ranks = [trainer("a", cores[rank], STORE_KEY="A", RANK=rank, WORLD_SIZE=2, **job) for rank in (0, 1)]
    seen, pids = zip(*(rank() for rank in ranks * 2), strict=True)
    assert list(seen) == [("A", "a", "0", cores[:1]), ("A", "a", "1", cores[1:2])] * 2
    assert len(set(pids)) == 1


@pytest.mark.ray
def test_services_and_jobs_that_share_a_ray_keep_their_own_variables(trainer, tmp_path):
    core, servers = min(os.sched_getaffinity(0)), []
    try:
        for name in ("one", "two"):
            (config := tmp_path / f"{name}.yaml").write_text(f"{{name: {name}, workers: 1}}")
            command = [sys.executable, "-m", "loader", "serve", config]
            servers.append(start(command, SHARDLOADER_CACHE_DIR=tmp_path / "cache", STORE_KEY=name))
            assert any("Ctrl-C" in line for line in servers[-1].stdout), servers[-1].stderr.read()
        first, second = trainer("a", core, STORE_KEY="A"), trainer("b", core, STORE_KEY="B")
        (seen, pid), (other, _) = first(), second()
        assert (seen[:2], other[:2]) == (("A", "a"), ("B", "b"))
        assert [first(service=name)[0][:2] for name in ("one", "two")] == [("one", "a"), ("two", "a")]

        eventually(lambda: not psutil.pid_exists(pid), 100)  # since the job has closed its loader
        assert first()[0] == seen
    finally:
        for server in servers:
            server.terminate()
            server.communicate()


def test_a_later_loader_has_the_folder_and_variables_that_its_process_has_by_then(tmp_path, monkeypatch):
    def look(record):
        return {"seen": f"{os.listdir()} {os.environ.get('COLOUR')}"}

    def seen():
        with Loader(Dataset.from_arrays([1]).map(look), 1, workers=1) as loader:
            return next(iter(loader))["seen"][0]

    for name in ("red", "blue"):
        (tmp_path / name / f"{name}.txt").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.setenv("COLOUR", name)
        assert seen() == f"['{name}.txt'] {name}"
    monkeypatch.delenv("COLOUR")
    assert seen() == "['blue.txt'] None"


def task(rank, step=0, **others):
    cgroup = f"0::/system.slice/slurmstepd.scope/job_7/step_{step}/user/task_{rank}\n"
    cgroup += f"4:memory:/slurm/uid_1000/job_7/step_{step}/task_{rank}\n"
    variables = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": step, "SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": rank}
    return variables | {"SLURM_TASK_PID": 50 + rank, "CUDA_VISIBLE_DEVICES": rank, "cgroup": cgroup} | others


def torchrun(rank, **others):
    return {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": 9} | others


@pytest.mark.parametrize(
    ("first", "second", "is_shared"),
    [
        (task(0), task(1), True),
        (task(0), task(1, step=1), False),
        (task(0, VOCABULARY="a"), task(1, VOCABULARY="b"), False),
        (torchrun(0, LOGS="a"), torchrun(1), True),
        (torchrun(0), torchrun(1, MASTER_PORT=10), False),
        (torchrun(0, AWS_PROFILE="a"), torchrun(1, AWS_PROFILE="b"), False),
        ({"CUDA_VISIBLE_DEVICES": 0, "SHLVL": 1}, {"CUDA_VISIBLE_DEVICES": 1, "SHLVL": 2}, True),
        ({"HF_HOME": "a"}, {"HF_HOME": "b"}, False),
        ({"PYTHONPATH": "a"}, {"PYTHONPATH": "b"}, False),
        ({"cgroup": "0::/jobs/task_0\n"}, {"cgroup": "0::/jobs/task_1\n"}, False),
    ],
)
def test_which_processes_share_a_ray(tmp_path, first, second, is_shared):
    def folder_of(variables):
        with pytest.MonkeyPatch.context() as patch:
            (tmp_path / "cgroup").write_text(variables.get("cgroup", ""))
            patch.setattr(sharing, "_CGROUPS", tmp_path / "cgroup")
            for name in variables.keys() - {"cgroup"}:
                patch.setenv(name, str(variables[name]))
            return runtime_folder()

    assert (folder_of(first) == folder_of(second)) == is_shared


@needs_two_cores
def test_ranks_that_are_bound_to_a_core_each_get_a_worker_each():
    script = """
        import os
        from loader.cluster.spec import default_local_workers
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(default_local_workers(), len(os.sched_getaffinity(0)))
    """
    assert run(python_command(script)) == "1 1\n"
    assert run(python_command(script), SLURM_STEP_TASKS_PER_NODE=2) == "2 1\n"
