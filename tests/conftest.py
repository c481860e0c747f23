import gc
import os
import shutil
import signal
import tempfile
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from loader import Dataset
from loader.cluster.connect import CONNECTION
from tests.helpers import MIXED_FIELDS
from tests.writers import example, mixed_record, write_tfrecord

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

USERS_PREFIXES = (
    "AWS_",
    "GOOGLE_",
    "HF_",
    "SHARDLOADER_",
    "SLURM_",
    "OMPI_",
    "PMI",
    "MV2_",
    "MPI_LOCAL",
    "SM_",
)

# Each starts dozens of processes. Side by side on two cores, they would miss each other's deadlines.
FILES_WITH_MANY_NODES = ("test_faults", "test_lanes_on_nodes", "test_autoscaling", "test_slurm")
LONGEST_FILES = (
    *FILES_WITH_MANY_NODES,
    "test_on_one_machine",
    "test_on_a_cluster",
    "test_local_mode",
    "test_losing_nodes",
    "test_stores",
    "test_cached_shards",
    "test_plan",
    "test_cluster",
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tests that need no Ray")


def pytest_collection_modifyitems(config, items):
    """A group runs in one process. The longest go first, so that none is left running alone at the end."""
    for item in items:
        if item.path.stem in FILES_WITH_MANY_NODES:
            item.add_marker(pytest.mark.xdist_group("nodes"))
            item.add_marker(pytest.mark.timeout(600))
        else:
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("ray")])
        items[:] = [item for item in items if not item.get_closest_marker("ray")]
    places = {name: place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_collection_finish():
    """Or every full garbage collection would walk all of torch and Lightning."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_environment():
    """Keeps the tests away from the user's cache, Ray token, cluster and cloud."""
    home = tempfile.mkdtemp(prefix="shardloader-tests-")
    for name in (
        "RANK",
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        "MASTER_ADDR",
        "MASTER_PORT",
        "RAY_ADDRESS",
        "RAY_AUTH_TOKEN",
        "RAY_AUTH_TOKEN_PATH",
        *(
            name
            for name in os.environ
            if name.upper().startswith(USERS_PREFIXES) or name.upper().endswith("_PROXY")
        ),
    ):
        os.environ.pop(name, None)
    os.environ.update(HOME=home, SHARDLOADER_CACHE_DIR=f"{home}/cache", AWS_EC2_METADATA_DISABLED="true")
    # Or each of the hundreds of processes that the tests start spins a thread while it imports NumPy.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    yield
    shutil.rmtree(home, ignore_errors=True)


@pytest.fixture(scope="session", autouse=True)
def ray_means_ray(request, own_environment):
    """Here a loader waits for Ray, or threads would serve most tests of it whole. test_startup.py has those.

    With --quick, a test that comes to need Ray here is skipped. One that needs it in another process has the
    mark `ray`, and fails at once without that.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(CONNECTION), "would_start_ray", False)
        if request.config.getoption("quick"):
            patch.setattr(type(CONNECTION), "attach", lambda *_, **__: pytest.skip("needs Ray"))
            patch.setenv("RAY_ADDRESS", "ray://127.0.0.1:9")  # which is refused before any connection is made
        yield


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture(scope="session")
def numbered(tmp_path_factory):
    """numbered(n): a dataset whose record i has id i, in three uneven files."""
    made = {}

    def make(count):
        if count not in made:
            folder = tmp_path_factory.mktemp(f"numbered-{count}")
            bounds = [0, min(1, count), max(count // 3, min(1, count)), count]
            for part in range(3):
                ids = range(bounds[part], bounds[part + 1])
                write_tfrecord(folder / f"part-{part}", [example(id=[i]) for i in ids])
            made[count] = Dataset(folder)
        return made[count]

    return make


@pytest.fixture(scope="session")
def mixed_folder(tmp_path_factory):
    """1,108 records with every kind of field, in files of 1, 7, 100 and 1,000, and an empty one."""
    folder, start = tmp_path_factory.mktemp("mixed"), 0
    for number, count in enumerate((1, 7, 0, 100, 1000)):
        write_tfrecord(
            folder / f"{number}.tfrecord", [example(**mixed_record(start + i)) for i in range(count)]
        )
        start += count
    return folder


@pytest.fixture
def mixed(mixed_folder):
    return Dataset(mixed_folder, fields=MIXED_FIELDS)
