import functools
import itertools
import json
import os
import subprocess
import sys

import pytest

from loader import Dataset, Loader
from tests.helpers import MIXED_FIELDS, ROOT, environment, eventually
from tests.remote import Remote, take

OPTIONS = {"batch_size": 37, "shuffle": True, "last_batch": "roll_over"}

WITH_FAULTS = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/faults")])}


def command(*arguments, prefix=(), **variables):
    """Run `loader`, which may fail."""
    words = [*prefix, sys.executable, "-m", "loader", *map(str, arguments)]
    return subprocess.run(words, env=environment(**variables), capture_output=True, text=True, timeout=100)


def write_config(folder, **config):
    path = folder / f"{config['name']}.yaml"
    path.write_text(json.dumps(config))
    return path


class Service:
    """A running service, seen through one process that stays attached."""

    def __init__(self, name, variables, prefix=()):
        self.name = name
        self.variables = variables
        self.command = functools.partial(command, prefix=prefix, **variables)
        self.remote = functools.partial(Remote, prefix, **variables)
        self.admin = self.remote()
        self.admin.do(
            "from loader.cluster.connect import CONNECTION\n"
            "CONNECTION.attach_for(name)\n"
            "from loader.cluster import admin, names",
            name=name,
        )

    def status(self):
        return self.admin.get("admin.status(name)")

    def scale(self, count):
        self.admin.do("admin.scale(name, count)", count=count)

    def pids(self, count, without=()):
        """Of the workers, once there are that many and none of `without` is among them."""

        def running():
            pids = [worker["pid"] for worker in self.status()["workers"] if worker["state"] == "running"]
            return len(pids) == count and not set(without) & set(pids) and pids

        return eventually(running, 90)

    def manager_pid(self):
        self.status()
        actor = "names.find(names.actor_name(name))"
        return self.admin.get(f"{actor}.__ray_call__.remote(lambda _: os.getpid()).future().result()")


@pytest.fixture
def stream(cleanup, mixed_folder):
    """stream(service): a trainer in an endless loop, whose batches are checked as they are taken."""

    def begin(served, /, folder=mixed_folder, trainer=None, **options):
        return Stream(trainer or cleanup(served.remote()), served.name, folder, options)

    return begin


class Stream:
    def __init__(self, trainer, service, folder, options):
        self.trainer = trainer
        data = Dataset(folder, fields=MIXED_FIELDS)
        alone = Loader(data, **OPTIONS | options | {"workers": 0}).forever()
        self._expected = iter(lambda: take(alone, 1)[0], None)
        trainer.do(
            "loader = Loader(Dataset(folder, fields=MIXED_FIELDS), **options); batches = loader.forever()",
            folder=folder,
            options=OPTIONS | {"prefetch": "2MiB", "service": service} | options,
        )

    def check(self, seen):
        assert seen and seen == list(itertools.islice(self._expected, len(seen)))

    def go_on(self, steps=100):
        self.check(self.trainer.get("take(batches, steps)", steps=steps))

    def use_all(self, workers):
        self.check(self.trainer.get("use_all(loader, batches, workers)", workers=workers))

    def stats(self):
        return self.trainer.get("loader.stats()")
