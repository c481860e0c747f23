"""Lengths and filters' verdicts on disk, beside the indexes. docs/architecture.md has the layout."""

import hashlib
import os
import struct
import time
from contextlib import ExitStack, suppress

import numpy as np

from workers.columns.column import Array, Numbers
from workers.common.cache_dir import cache_folder, replace_file
from workers.common.disk_caches import LENGTHS
from workers.native import kernels

_MAGIC = b"SLCOUNT1"
_HEADER = struct.Struct("<8sII")  # magic, the bytes in each value, and their CRC-32C
_STALLED_SECONDS = 60.0


class Entry(ExitStack):
    """The values of some records. With no key, or no folder to write in, nothing is kept."""

    def __init__(self, key: str | None, records: Numbers) -> None:
        super().__init__()
        name = f"{records[0]}-{len(records)}-{kernels.crc32c(records.view(np.uint8)):08x}"
        self._path = None if key is None else cache_folder() / "lengths-v1" / key / name
        self._count = len(records)

    @classmethod
    def of_origins(cls, lineage: str, origins: Array) -> "Entry":
        entry = cls(None, np.arange(len(origins)))
        name = hashlib.blake2b(origins.astype("<u8").data, digest_size=16).hexdigest()
        entry._path = cache_folder() / "lengths-v2" / lineage / name
        return entry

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
            LENGTHS.make_room(len(body))
            replace_file(self._path, _HEADER.pack(_MAGIC, values.itemsize, kernels.crc32c(body)), body.data)

    def claim(self) -> bool:
        """False while another process is making progress on it. The lock is kept until the `with` ends."""
        if self._path is None:
            return True
        import filelock

        lock = self._path.with_suffix(".lock")
        with suppress(OSError):
            try:
                self.enter_context(filelock.FileLock(lock, blocking=False, fallback_to_soft=False))
            except filelock.Timeout:
                if abs(time.time() - lock.stat().st_mtime) < _STALLED_SECONDS:
                    return False
        self.show_progress()
        return True

    def show_progress(self) -> None:
        if self._path:
            with suppress(OSError):
                os.utime(self._path.with_suffix(".lock"))
