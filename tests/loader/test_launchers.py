"""Ranks under launchers that don't set RANK and WORLD_SIZE."""

import importlib.util
import json
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from loader import ConfigError, Loader, NDArrayIter
from loader.interop.ranks import find_job, ranks_on_this_host
from tests.cluster import running_cluster
from tests.helpers import indices, python_command, run, start
from tests.network import loopback_only, needs_network_namespace

pytestmark = pytest.mark.filterwarnings("error:This process is rank")

ALLOCATION = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
SRUN = ALLOCATION | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 3, "SLURM_PROCID": 1}
HELPERS_STEP = ALLOCATION | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2}  # in which mpirun starts ranks
SECOND_OF_THREE = {
    "Slurm": SRUN,
    "Open MPI": HELPERS_STEP | {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 3},
    "MVAPICH": {"MV2_COMM_WORLD_RANK": 1, "MV2_COMM_WORLD_SIZE": 3},
    "PMI": HELPERS_STEP | {"PMI_RANK": 1, "PMI_SIZE": 3},
    "SageMaker": {"SM_HOSTS": '["algo-1","algo-2","algo-3"]', "SM_CURRENT_HOST": "algo-2"},
}
ALL, SHARE = [[0, 1], [2, 3], [4, 5]], [[1, 4]]


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


@pytest.fixture
def launch(monkeypatch):
    def set_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all


@pytest.fixture
def make(numbered):
    return lambda **options: Loader(numbered(6), 2, workers=0, **options)


@pytest.mark.parametrize("launcher", SECOND_OF_THREE)
def test_processes_that_all_get_the_same_batches_are_warned_once_and_both_remedies_work(
    launch, make, launcher
):
    launch(SECOND_OF_THREE[launcher])
    loader = make()
    with pytest.warns(UserWarning, match=rf"rank 1 of 3 \(from {launcher}\).*'auto'.*world_size=1") as said:
        assert indices(loader) == indices(loader) == ALL
    assert len(said) == 1
    assert indices(make(rank="auto")) == SHARE
    assert indices(make(world_size=1)) == ALL


@pytest.mark.parametrize(
    "variables",
    [
        {},
        ALLOCATION,
        ALLOCATION | {"SLURM_STEP_ID": 4294967290, "SLURM_STEP_NUM_TASKS": 8},
        ALLOCATION | {"SLURM_STEP_ID": 2, "SLURM_STEP_NUM_TASKS": 1},
        SRUN | {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 1},
        {"SM_HOSTS": '["algo-1"]', "SM_CURRENT_HOST": "algo-1"},
    ],
    ids=["no launcher", "a batch script", "salloc's shell", "srun -n1", "mpirun -n1", "one host"],
)
def test_a_lone_process_is_rank_0_of_1_with_no_warning(launch, make, variables):
    launch(variables)
    assert indices(make()) == indices(make(rank="auto")) == ALL


def test_torchrun_within_srun_decides(launch, make):
    launch(SRUN | {"RANK": 2, "WORLD_SIZE": 3})
    assert indices(make()) == indices(make(rank="auto")) == [[2, 5]]


def test_a_job_scripts_world_size_must_be_the_launchers(launch, make):
    launch(SRUN | {"WORLD_SIZE": 3})
    with pytest.raises(ConfigError, match=r"RANK is not set.*rank='auto'"):
        len(make())
    assert indices(make(rank="auto")) == indices(make(rank="auto", world_size=3)) == SHARE
    with pytest.raises(ConfigError, match=r"world_size is 2 .* rank 1 of 3"):
        len(make(rank="auto", world_size=2))
    launch({"WORLD_SIZE": 24})
    with pytest.raises(ConfigError, match="WORLD_SIZE is 24"):
        len(make(rank="auto"))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PMI_RANK": "one", "PMI_SIZE": 3}, "PMI_RANK is 'one'"),
        ({"SM_HOSTS": "algo-1,algo-2", "SM_CURRENT_HOST": "algo-1"}, "SM_HOSTS is"),
        ({"SM_HOSTS": '["a", "b"]', "SM_CURRENT_HOST": "c"}, "SM_HOSTS is"),
    ],
)
def test_variables_that_make_no_sense_matter_only_to_auto(launch, make, variables, message):
    launch(variables)
    assert indices(make()) == ALL
    with pytest.raises(ConfigError, match=message):
        len(make(rank="auto"))


def test_auto_works_in_a_pickle_a_config_a_split_and_the_classic_iterator(launch, make, tmp_path):
    pickled = pickle.dumps(make(rank="auto"))
    np.save(tmp_path / "data.npy", np.arange(6))
    (tmp_path / "a.yaml").write_text("{dataset: {files: data.npy}, batch_size: 2, workers: 0, rank: auto}")
    launch(SRUN)
    assert indices(pickle.loads(pickled)) == indices(Loader.from_config(tmp_path / "a.yaml")) == SHARE
    assert indices(make(rank="auto").split(3)[2]) == [[2, 5]]
    assert [batch.data[0].tolist() for batch in NDArrayIter(np.arange(6), None, 2, rank="auto")] == SHARE
    with pytest.raises(ConfigError, match="or 'auto'"):
        make(rank="automatic")


def test_the_launcher_names_the_job_and_counts_its_ranks_on_this_host(launch):
    launch(SRUN | {"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": 1})
    assert (find_job(), find_job(asks_launcher=True), ranks_on_this_host()) == (None, "slurm-7.0", 4)
    launch({"SLURM_NODEID": 2})
    assert ranks_on_this_host() == 3
    launch({"OMPI_COMM_WORLD_LOCAL_SIZE": 5, "PMIX_NAMESPACE": "1234"})
    assert (find_job(asks_launcher=True), ranks_on_this_host()) == ("1234", 5)


@pytest.mark.parametrize(
    ("replicas", "processes"), [((1, 3), (0, 2)), ((0, 1), (1, 3))], ids=["spawn", "SPMD"]
)
def test_torch_xla_is_asked_only_once_it_has_started(make, monkeypatch, replicas, processes):
    native = SimpleNamespace(_xla_runtime_is_initialized=lambda: False)
    runtime = SimpleNamespace()
    monkeypatch.setitem(sys.modules, "torch_xla", SimpleNamespace(_XLAC=native))
    monkeypatch.setitem(sys.modules, "torch_xla.runtime", runtime)
    assert indices(make(rank="auto")) == ALL

    native._xla_runtime_is_initialized = lambda: True
    runtime.global_ordinal, runtime.world_size = lambda: replicas[0], lambda: replicas[1]
    runtime.process_index, runtime.process_count = lambda: processes[0], lambda: processes[1]
    with pytest.warns(UserWarning, match="from torch XLA"):
        assert indices(make()) == ALL
    assert indices(make(rank="auto")) == SHARE


def outputs_of(commands, **variables):
    processes = [start(command, **variables) for command in commands]
    try:
        results = [process.communicate(timeout=200) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), results
    return [json.loads(output.splitlines()[-1]) for output, _ in results]


@needs("jax")
@needs_network_namespace
def test_jax_processes_are_warned_without_starting_jax_and_auto_divides_the_records():
    script = """
        import json, sys, warnings
        import jax
        from loader import Dataset, Loader

        def records(**options):
            return next(iter(Loader(Dataset.from_arrays(list(range(4))), 2, workers=0, **options))).index

        before = records(rank="auto")
        jax.distributed.initialize("127.0.0.1:7000", 2, int(sys.argv[1]))
        with warnings.catch_warnings(record=True) as said:
            default = records()
        jax.config.update("jax_num_cpu_devices", 2)  # which raises once JAX has started
        seen = [each.tolist() for each in (before, default, records(rank="auto"))]
        print(json.dumps([*seen, "of 2 (from JAX)" in str(said[0].message)]))
    """
    with loopback_only() as network:
        commands = [[*network, *python_command(script, rank)] for rank in (0, 1)]
        seen = outputs_of(commands, JAX_PLATFORMS="cpu", JAX_CPU_COLLECTIVES_IMPLEMENTATION="gloo")
    assert seen == [[[0, 1], [0, 1], [0, 2], True], [[0, 1], [0, 1], [1, 3], True]]


@needs("torch")
def test_a_process_group_gives_the_rank_and_the_world_size(tmp_path):
    script = """
        import json, pickle, sys
        import torch.distributed as dist
        from loader import ConfigError, Dataset, Loader

        def records(group):
            try:
                loader = Loader(Dataset.from_arrays(list(range(6))), 2, workers=0, group=group)
            except ConfigError as error:
                return str(error)[:35]
            return next(iter(pickle.loads(pickle.dumps(loader)))).index.tolist()

        dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=3)
        print(json.dumps([records(dist.new_group(ranks)) for ranks in ([1, 2], [0])]))
        dist.barrier()
        dist.destroy_process_group()
    """
    commands = [python_command(script, rank, tmp_path / "store") for rank in range(3)]
    outside = "group does not have this process in"
    expected = [[outside, [0, 1]], [[0, 2], outside], [[1, 3], outside]]
    assert outputs_of(commands, GLOO_SOCKET_IFNAME="lo") == expected


def test_a_wrong_group_is_explained(make):
    with pytest.raises(ConfigError, match=r"mesh\.get_group"):
        make(group="dp")
    with pytest.raises(ConfigError, match="Leave out rank and world_size"):
        make(group=object(), rank=0)


@needs("pandas")
@pytest.mark.ray
def test_a_trial_of_ray_tune_is_rank_0_of_1(tmp_path):
    script = """
        import sys
        import ray.train
        from ray import tune

        def trial(config):
            import ray.train
            from loader import Dataset, Loader
            data = Dataset.from_arrays(list(range(6)))
            tune.report({"steps": [len(list(Loader(data, 2, workers=0, rank=r))) for r in (None, "auto")]})

        (result,) = tune.Tuner(trial, run_config=tune.RunConfig(storage_path=sys.argv[1], verbose=0)).fit()
        print(result.error or result.metrics["steps"])
    """
    with running_cluster(1) as cluster:
        assert "[3, 3]" in run(python_command(script, tmp_path), **cluster).splitlines()
