"""The cores and memory that this process may use, which in a container are less than the host's."""

import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_IN_USE = ("anon", "shmem", "total_rss", "total_shmem")  # as versions 2 and 1 of cgroups name them


@functools.cache
def memory_limit() -> int:
    """In bytes. Shared buffers count against this, not against the size of /dev/shm."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    texts = [*_settings("memory.max"), *_settings("memory/memory.limit_in_bytes")]
    return min([physical, *(int(text) for text in texts if text.isdigit())])


def memory_available() -> int:
    """In bytes, on the host and in the container. Files' pages count as available, since they are dropped."""
    import psutil

    available = [int(psutil.virtual_memory().available)]
    for tree, limit in (("", "memory.max"), ("memory/", "memory.limit_in_bytes")):
        limits, stats = [*_settings(tree + limit)], [*_settings(f"{tree}memory.stat")]
        # From the innermost, since the root has no limit to go with its figures.
        for most, lines in zip(limits[::-1], stats[::-1], strict=False):
            figures = (line.split() for line in lines.splitlines())
            if most.isdigit():
                available.append(int(most) - sum(int(size) for name, size in figures if name in _IN_USE))
    return min(available)


def core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [text.split() for text in _settings("cpu.max")]
    version_1 = zip(_settings("cpu/cpu.cfs_quota_us"), _settings("cpu/cpu.cfs_period_us"), strict=False)
    quotas += map(list, version_1)
    return min([cores, *(math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit())])


def _settings(name: str) -> Iterator[str]:
    """A setting of this process's cgroup and of each one above it."""
    controller, _, name = name.rpartition("/")  # only version 1 has a tree for each controller
    folders = [_CGROUPS / controller]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                for part in Path(path).parts[1:]:
                    folders.append(folders[-1] / part)
    for folder in folders:
        with suppress(OSError):
            yield (folder / name).read_text().strip()


@functools.cache
def keep_scratch_memory() -> None:
    """For a decoder that allocates megabytes for each record, which glibc would give back each time.

    Once it has freed a block of this size, it keeps up to twice as much.
    """
    bytes(16 << 20)


def return_free_memory() -> None:
    """Allocators keep what each thread frees for that thread, which would let dropped shards pile up."""
    if trim := getattr(_c_library(), "malloc_trim", None):
        trim(0)
    if (arrow := sys.modules.get("pyarrow")) and hasattr(arrow, "allocate_buffer"):
        arrow.allocate_buffer(1)  # its allocator does nothing for a thread that has never used it
        arrow.default_memory_pool().release_unused()


class Trimmer:
    """Returns free memory only once much has piled up, since it comes back as fresh pages."""

    def __init__(self) -> None:
        self._other_bytes = 0

    def trim(self, in_use: int, slack: int) -> None:
        """`in_use` is how much of this process's memory the caller accounts for."""
        if private_bytes() - in_use > self._other_bytes + slack:
            return_free_memory()
            self._other_bytes = private_bytes() - in_use


def private_bytes() -> int:
    import psutil

    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)
