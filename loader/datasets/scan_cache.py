"""Lengths and filters' verdicts on disk, beside the indexes. docs/sequences.md has the layout."""

import fcntl
import os
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np

from workers.columns.column import Array, Numbers
from workers.common.cache_dir import cache_folder, replace_file
from workers.native import kernels

_MAGIC = b"SLCOUNT1"
_HEADER = struct.Struct("<8sII")  # magic, the bytes in each value, and their CRC-32C
_STALLED_SECONDS = 60.0


def scan_cache_folder() -> Path:
    return cache_folder() / "lengths-v1"


class Entry:
    """The values of some records. With no key, or no folder to write in, nothing is kept."""

    def __init__(self, key: str | None, records: Numbers) -> None:
        name = f"{records[0]}-{len(records)}-{kernels.crc32c(records.view(np.uint8)):08x}"
        self._path = None if key is None else scan_cache_folder() / key / name
        self._count = len(records)
        self._lock: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._lock is not None:
            os.close(self._lock)

    def load(self) -> Array | None:
        """None if it is absent or damaged."""
        with suppress(OSError, struct.error):
            content = self._path.read_bytes() if self._path else b""
            magic, width, crc = _HEADER.unpack_from(content)
            body = np.frombuffer(content, np.uint8)[_HEADER.size :]
            is_whole = magic == _MAGIC and width in (1, 2, 4, 8) and len(body) == width * self._count
            if is_whole and kernels.crc32c(body) == crc:
                return body.view(f"<i{width}")
        return None

    def store(self, values: Array) -> None:
        body = values.astype(values.dtype.newbyteorder("<")).view(np.uint8)
        if self._path:
            replace_file(self._path, _HEADER.pack(_MAGIC, values.itemsize, kernels.crc32c(body)), body.data)

    def claim(self) -> bool:
        """False while another process is making progress on it."""
        if self._path is None:
            return True
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self._path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if abs(time.time() - os.fstat(self._lock).st_mtime) < _STALLED_SECONDS:
                    return False
            self.show_progress()
        return True

    def show_progress(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                os.utime(self._lock)
