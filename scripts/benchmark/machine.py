"""What the benchmarks need of the machine: a place for their data, and its memory in use."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

Value = TypeVar("Value")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """With the cache folder in it.

    In memory where possible, since a shared machine may reclaim its page cache.
    """
    parent = "/dev/shm" if os.path.isdir("/dev/shm") else None
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as name:
        os.environ["SHARDLOADER_CACHE_DIR"] = f"{name}/cache"
        yield Path(name)


def in_new_process(function: Callable[..., Value], *arguments: Any) -> Value:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        return processes.submit(function, *arguments).result()


def used_memory() -> int:
    """The whole machine's private and shared memory, in bytes."""
    lines = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * (int(lines["AnonPages:"]) + int(lines["Shmem:"]))


def local_mode() -> list[psutil.Process]:
    """This process, and the supervisor with all of Ray."""
    found = [psutil.Process()]
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_supervisor = any("loader.cluster.supervisor" in word for word in process.cmdline())
            if (
                is_supervisor
                and process.environ()["SHARDLOADER_CACHE_DIR"] == os.environ["SHARDLOADER_CACHE_DIR"]
            ):
                found += [process, *process.children(recursive=True)]
    return list(set(found))


def footprint() -> dict[str, int]:
    processes = local_mode()
    maps = [entry for process in processes for entry in process.memory_maps()]
    shared = [entry for entry in maps if "memfd:" in entry.path or "plasma" in entry.path]
    return {
        "PSS, MiB": sum(entry.pss for entry in maps) >> 20,
        "shared, MiB": sum(entry.pss for entry in shared) >> 20,
        "descriptors": sum(process.num_fds() for process in processes),
    }
