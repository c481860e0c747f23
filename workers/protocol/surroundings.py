"""A trainer's folder, environment and cores, which local mode's workers take on for its calls."""

import functools
import os
import pickle
from contextlib import suppress
from typing import NamedTuple

from workers.common.cache_dir import CACHE_VARIABLE

# A worker keeps its own of these. The last is set for a moment by a thread that is opening a store.
_WORKERS_OWN = ("RAY_", "PYTHONPATH", "OMP_NUM_THREADS", CACHE_VARIABLE, "AWS_EC2_METADATA_DISABLED")


class Surroundings(NamedTuple):
    """Where one is None, a worker's own applies."""

    folder: str | None
    environment: dict[str, str] | None = None
    cores: frozenset[int] | None = None

    @classmethod
    def here(cls) -> "Surroundings":
        folder = None
        with suppress(FileNotFoundError):  # it has been removed
            folder = os.getcwd()
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_WORKERS_OWN)}
        cores = frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        return cls(folder, environment, cores)


class Switch:
    """Moves a worker between its callers' surroundings. They come pickled, or empty on a cluster."""

    def __init__(self) -> None:
        self._own = Surroundings.here()
        self._environment = self._own.environment or {}

    def enter(self, pickled: bytes) -> None:
        """For the one thread that runs users' functions, since a process has one folder and environment."""
        if not pickled:
            return
        self.use_cores(pickled)
        wanted = _unpickled(pickled)
        try:
            os.chdir(wanted.folder or "")
        except OSError:  # so that a relative path doesn't lead into the previous caller's folder
            os.chdir(self._own.folder or "/")
        before, after = self._environment, wanted.environment or self._own.environment or {}
        if after is not before:
            for name in before.keys() - after.keys():
                os.environ.pop(name, None)
            os.environ.update(after.items() - before.items())
            self._environment = after

    def use_cores(self, pickled: bytes) -> None:
        """For the calling thread, and those that it starts."""
        if pickled and (cores := _unpickled(pickled).cores or self._own.cores):
            with suppress(OSError):  # the worker's cgroup has none of them
                os.sched_setaffinity(0, cores)


@functools.lru_cache(maxsize=64)
def _unpickled(pickled: bytes) -> Surroundings:
    surroundings: Surroundings = pickle.loads(pickled)
    return surroundings
