"""Indexes on disk, one for each data file, in the user's cache folder. docs/formats.md has the layout."""

import hashlib
import os
import struct
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from workers.columns import Numbers
from workers.files import OpenFile
from workers.messages import FileSummary
from workers.native import kernels

CACHE_VARIABLE = "SHARDLOADER_CACHE_DIR"

_MAGIC = b"SLINDEX1"
# magic, the data file's size, time and digest, container, record count, CRC-32C of the offsets
_HEADER = struct.Struct("<8sQq16s32sQI")
_OFFSETS_START = _HEADER.size + 4  # after the header's own CRC-32

# Larger indexes are mapped, so that a node's workers share them. A process has few mappings to spare.
_LARGEST_COPIED = 1 << 16


def cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardloader")


def load_summary(file: OpenFile) -> FileSummary | None:
    """None unless the cache has an index of the file as it is now. Reads the header only."""
    with suppress(OSError), open(_entry(file.path), "rb", buffering=0) as entry:
        if header := _read_header(entry, file):
            return header[0]
    return None


def load(file: OpenFile) -> tuple[FileSummary, Numbers] | None:
    with suppress(OSError), open(_entry(file.path), "rb") as entry:
        if header := _read_header(entry, file):
            summary, crc = header
            size = 8 * (summary.count + 1)
            if size <= _LARGEST_COPIED:
                body = np.frombuffer(entry.read(), np.uint8)
            else:
                body = kernels.map_readable(entry.fileno(), _OFFSETS_START + size)[_OFFSETS_START:]
            if kernels.crc32c(body) == crc:
                return summary, body.view(np.int64)
    return None


def store(file: OpenFile, summary: FileSummary, offsets: Numbers) -> bool:
    """Replace the file's entry atomically. False if the cache can't be written."""
    body = offsets.view(np.uint8)
    header = _HEADER.pack(
        _MAGIC, *file.stamp, file.digest, summary.container.encode(), summary.count, kernels.crc32c(body)
    )
    target = _entry(file.path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=target.parent, suffix=".partial")
        try:
            with open(descriptor, "wb") as entry:
                entry.write(header + zlib.crc32(header).to_bytes(4, "little"))
                entry.write(body.data)
            os.replace(partial, target)
        except BaseException:
            os.unlink(partial)
            raise
    except OSError:
        return False
    return True


def _entry(path: str) -> Path:
    return cache_folder() / "index-v1" / hashlib.blake2b(os.fsencode(path), digest_size=16).hexdigest()


def _read_header(entry: BinaryIO, file: OpenFile) -> tuple[FileSummary, int] | None:
    start = entry.read(_OFFSETS_START)
    header, header_crc = start[: _HEADER.size], int.from_bytes(start[_HEADER.size :], "little")
    if len(start) < _OFFSETS_START or zlib.crc32(header) != header_crc:
        return None
    magic, size, modified_ns, digest, container, count, crc = _HEADER.unpack(header)
    if (magic, (size, modified_ns), digest) != (_MAGIC, file.stamp, file.digest):
        return None
    if os.fstat(entry.fileno()).st_size != _OFFSETS_START + 8 * (count + 1):
        return None
    return FileSummary(file.path, size, digest, count, container.rstrip(b"\0").decode()), crc
