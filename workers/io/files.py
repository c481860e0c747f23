"""Read-only access to data files, on a disk or in a store."""

import hashlib
import os
import stat
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from workers.columns.buffers import Memory, fresh
from workers.common.errors import DataError, UnreadableError
from workers.common.threads import in_threads
from workers.io.mappings import mapping_failure, try_to_map
from workers.io.remote_cache import current_cache
from workers.io.stores.base import Url
from workers.io.stores.retry import with_retries
from workers.native import kernels

# Saved states identify data by these samples, so their offsets and size never change.
SAMPLE_BYTES = 4096

REQUEST_BYTES = 16 << 20
REQUESTS_AT_ONCE = 8
FILES_AT_ONCE = 32

_paths_by_thread: dict[int, str] = {}


class Stamp(NamedTuple):
    """Changes when a file is written. On a disk `version` is a time, comparable only on this machine."""

    size: int
    version: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, status.st_mtime_ns)


class OpenFile(ABC):
    def __init__(self, path: str, stamp: Stamp) -> None:
        self.path = path
        self.stamp = stamp
        self.bytes_read = 0
        self.mapping: Memory | None = None
        self.unpacked: list[Memory] = []  # the mappings of temporary files that were made from it
        self._samples: dict[int, bytes] = {}

    @property
    def is_remote(self) -> bool:
        return isinstance(self.path, Url)

    @property
    def is_mappable(self) -> bool:
        return False

    @property
    def head(self) -> bytes:
        return self._sample(0)

    @property
    def tail(self) -> bytes:
        return self._sample(self._last_sample)

    @property
    def digest(self) -> bytes:
        """Of the first, middle and last bytes."""
        samples = map(self._sample, (0, self._last_sample // 2, self._last_sample))
        return hashlib.blake2b(b"".join(samples), digest_size=16).digest()

    def read(self, start: int, stop: int) -> Memory:
        """Fewer bytes only where the file ends."""
        out = fresh(max(min(stop, self.stamp.size) - start, 0))
        self.read_into(out, start)
        return out

    def read_into(self, out: Memory, start: int) -> None:
        self.bytes_read += len(out)
        in_threads(
            lambda at: self._fill(out[at : at + REQUEST_BYTES], start + at),
            range(0, len(out), REQUEST_BYTES),
            REQUESTS_AT_ONCE,
        )

    def map(self) -> Memory:
        """The whole file. Whoever reads it after the file is closed must see to failures of the mapping."""
        return self.read(0, self.stamp.size)

    def check_mappings(self) -> None:
        """Raises if what has been read of its mappings may be wrong. Closing the file checks too."""
        if self.mapping is not None and kernels.has_failed(self.mapping):
            raise mapping_failure(self.path, is_in_cache=False) from None
        if any(map(kernels.has_failed, self.unpacked)):
            raise mapping_failure(self.path, is_in_cache=True) from None

    @abstractmethod
    def _fill(self, out: Memory, start: int) -> None: ...

    @property
    def _last_sample(self) -> int:
        return max(self.stamp.size - SAMPLE_BYTES, 0)

    def _sample(self, start: int) -> bytes:
        if start not in self._samples:
            self._samples[start] = self.read(start, start + SAMPLE_BYTES).tobytes()
        return self._samples[start]


class DiskFile(OpenFile):
    def __init__(self, path: str, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            problem = "is not a regular file. Records are read at random; save them to a file."
            raise DataError(problem, path=path)
        super().__init__(path, Stamp.of(status))
        self._descriptor = descriptor
        self._is_mappable: bool | None = None

    @property
    def is_mappable(self) -> bool:
        if self._is_mappable is None:
            self._is_mappable = try_to_map(self._descriptor, 1) is not None
        return self._is_mappable

    def map(self) -> Memory:
        if self.mapping is None and self.stamp.size:
            self.mapping = try_to_map(self._descriptor, self.stamp.size)
        return super().map() if self.mapping is None else self.mapping

    def check_mappings(self) -> None:
        super().check_mappings()
        # The rest of the page that a shrunken file ends in reads as zeros, with no signal.
        if self.mapping is not None and os.fstat(self._descriptor).st_size < self.stamp.size:
            raise mapping_failure(self.path, is_in_cache=False) from None

    def _fill(self, out: Memory, start: int) -> None:
        while len(out):
            try:
                size = os.preadv(self._descriptor, [out.data], start)
            except OSError as error:  # here, or a library that reads through us would take it for damage
                raise unreadable(self.path, error) from None
            if not size:
                raise UnreadableError("shrank while it was read. Leave files unchanged.", path=self.path)
            out, start = out[size:], start + size


class RemoteFile(OpenFile):
    def __init__(self, url: Url, ahead: int = 0) -> None:
        self._url, self._cache = url, current_cache()
        ahead = 0 if ahead and self._cache and self._cache.has(url, None) else ahead
        self._remote = with_retries(url, lambda: url.store.open(url.key, ahead), ahead)
        super().__init__(url, Stamp(self._remote.size, self._remote.version))

    def read(self, start: int, stop: int) -> Memory:
        size = min(stop, self.stamp.size) - start
        if not 0 < size <= REQUEST_BYTES:
            return super().read(start, stop)
        self.bytes_read += size
        return self._fetch(start, size)

    def _fill(self, out: Memory, start: int) -> None:
        out[:] = self._fetch(start, len(out))

    def _fetch(self, start: int, size: int) -> Memory:
        """Each attempt has memory of its own, since an abandoned one may still be writing."""

        def attempt() -> bytes:
            data = self._remote.read(start, size)
            if len(data) != size:
                raise OSError(f"the store sent {len(data):,} bytes where {size:,} were asked for")
            return data

        # With no version, a file that has been replaced can't be told from its copy.
        cache = self._cache if self.stamp.version else None
        span = None if size == self.stamp.size else range(start, start + size)
        if cache and (kept := cache.load(self._url, self.stamp, span)) is not None:
            return kept
        data = np.frombuffer(with_retries(self._url, attempt, size), np.uint8)
        if cache:
            cache.store(self._url, self.stamp, span, data)
        return data


@contextmanager
def open_file(path: str) -> Iterator[OpenFile]:
    _paths_by_thread[threading.get_ident()] = str(path)
    try:
        if isinstance(path, Url):
            with _checked(RemoteFile(path)) as file:
                yield file
            return
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a pipe would otherwise wait
        try:
            with _checked(DiskFile(path, descriptor)) as file:
                yield file
        finally:
            os.close(descriptor)
    except OSError as error:
        raise unreadable(path, error) from None
    finally:
        _paths_by_thread.pop(threading.get_ident(), None)


@contextmanager
def _checked(file: OpenFile) -> Iterator[OpenFile]:
    try:
        yield file
    except Exception:
        file.check_mappings()  # whose zeros would pass for damage
        raise
    file.check_mappings()


def threads_for(paths: Iterable[str]) -> int:
    """For reading many small files."""
    return FILES_AT_ONCE if any(isinstance(path, Url) for path in paths) else 1


def unreadable(path: str, error: OSError) -> UnreadableError:
    return UnreadableError(
        f"can't be read on host {os.uname().nodename}: {error.strerror or error}. Check that the file is "
        "there and readable, under the same path on every node.",
        path=path,
    )


def path_open_in(thread: int) -> str | None:
    """For saying where a thread is stuck."""
    return _paths_by_thread.get(thread)


def current_stamp(path: str) -> Stamp | None:
    """Of a file on a disk."""
    try:
        return Stamp.of(os.stat(path))
    except OSError:
        return None
