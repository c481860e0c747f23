"""How a trainer, and a child that it forks, end."""

from contextlib import nullcontext

import pytest

from tests.cluster import running_cluster
from tests.helpers import python_command, run, start

pytestmark = pytest.mark.ray


@pytest.mark.parametrize("own_ray", [False, True], ids=["local mode", "the user's own ray.init"])
def test_a_forked_child_exits_with_its_own_status_and_its_parent_goes_on(tmp_path, own_ray):
    script = """
        import atexit, os, signal, sys
        from loader import Dataset, Loader

        if "RAY_ADDRESS" in os.environ:
            import ray
            ray.init(log_to_driver=False)
        loader = Loader(Dataset.from_arrays(list(range(10))).map(lambda record: record), 1, workers=1)
        list(loader)
        for ending in ("sys.exit()", "sys.exit(3)", "1 / 0"):
            if not (child := os.fork()):
                signal.alarm(60)
                atexit.register(print, "child's hook")
                exec(ending)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), len(list(loader)), flush=True)
    """
    with running_cluster(1) if own_ray else nullcontext({"SHARDLOADER_CACHE_DIR": tmp_path}) as variables:
        lines = run(python_command(script), **variables).splitlines()
    assert lines == ["child's hook", "0 10", "child's hook", "3 10", "child's hook", "1 10"]


@pytest.mark.parametrize("ending", ["", "loader.close(); ray.shutdown()"])
def test_no_reply_is_due_when_ray_shuts_down_even_if_a_read_is_still_running(tmp_path, ending):
    """A large reply that lands during the shutdown makes Ray abort the trainer."""
    script = f"""
        import pathlib, sys, time
        import numpy as np
        import ray
        from loader import Dataset, Loader
        from tests.internals import dispatcher_of

        held = pathlib.Path(sys.argv[1], "held")

        def enlarge(record):
            if record["data"] == 101:
                held.touch()
                time.sleep(200)
            return {{"x": np.zeros(200_000, np.uint8)}}

        data = Dataset.from_arrays(list(range(100_000))).map(enlarge)
        loader = Loader(data, 1, workers=1, transport="object_store", prefetch="8MiB")
        for batch in loader.forever():
            if time.sleep(0.05) or held.exists():
                break
        attempts = dispatcher_of(loader)._attempts

        def due():
            return any(not attempt.future.done() for attempt in list(attempts))

        print(due())
        shutdown = ray.shutdown
        ray.shutdown = lambda: (print(due()), shutdown())
        {ending}
    """
    trainer = start(python_command(script, tmp_path), SHARDLOADER_CACHE_DIR=tmp_path)
    output, errors = trainer.communicate(timeout=150)
    assert (output, trainer.returncode) == ("True\nFalse\n", 0), errors
