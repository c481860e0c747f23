"""Read-only access to data files."""

import hashlib
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from workers.buffers import Memory, fresh
from workers.errors import DataError, UnreadableError
from workers.native import kernels

# Saved states identify data by these samples, so their places and size never change.
_SAMPLE_BYTES = 4096

_paths_by_thread: dict[int, str] = {}


class Stamp(NamedTuple):
    """Changes when a file is written. It means nothing on another machine."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class OpenFile:
    path: str
    descriptor: int
    stamp: Stamp
    head: bytes
    digest: bytes  # of the first, middle and last bytes

    def map(self) -> Memory:
        """The whole file. The mapping outlives the descriptor."""
        return kernels.map_readable(self.descriptor, self.stamp.size) if self.stamp.size else fresh(0)


@contextmanager
def open_file(path: str) -> Iterator[OpenFile]:
    _paths_by_thread[threading.get_ident()] = path
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a pipe would otherwise wait
        try:
            yield _inspect(path, descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise UnreadableError(
            f"can't be read on host {os.uname().nodename}: {error.strerror}. Check that the file is there "
            "and readable, under the same path on every node.",
            path=path,
        ) from None
    finally:
        _paths_by_thread.pop(threading.get_ident(), None)


def path_open_in(thread: int) -> str | None:
    """For saying where a thread is stuck."""
    return _paths_by_thread.get(thread)


def current_stamp(path: str) -> Stamp | None:
    try:
        return Stamp.of(os.stat(path))
    except OSError:
        return None


def _inspect(path: str, descriptor: int) -> OpenFile:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise DataError("is not a regular file. Records are read at random; save them to a file.", path=path)
    last = max(status.st_size - _SAMPLE_BYTES, 0)
    samples = [os.pread(descriptor, _SAMPLE_BYTES, start) for start in (0, last // 2, last)]
    digest = hashlib.blake2b(b"".join(samples), digest_size=16).digest()
    return OpenFile(path, descriptor, Stamp.of(status), samples[0], digest)
