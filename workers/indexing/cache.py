"""Indexes in the user's cache folder, one for each data file. docs/architecture.md has the layout."""

import hashlib
import io
import json
import os
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from workers.columns.buffers import Memory, fresh
from workers.columns.column import Numbers
from workers.common.cache_dir import cache_folder, replace_file
from workers.common.disk_caches import INDEXES
from workers.io.files import OpenFile, Stamp
from workers.io.mappings import mapping_failure, try_to_map
from workers.native import kernels
from workers.protocol.catalog import FileSummary, Index

# Releases that wrote only the first magic lost records of these kinds of file. Their entries have the second,
# so that neither release takes the other's.
_MAGIC, _CORRECTED_MAGIC = b"SLINDEX2", b"SLINDX2a"
_CORRECTED = {"webdataset", "bzip2", "xz"}  # containers and compressions

_PREAMBLE = struct.Struct("<8sII")  # magic, the header's length and CRC-32
_INDEX_KEYS = ("is_random", "largest", "note", "companion")

# magic, the data file's size, time and digest, container, record count, CRC-32C of the offsets, CRC-32
_VERSION_1 = struct.Struct("<8sQq16s32sQII")

# Larger indexes are mapped, so that a node's workers share them. A process has few mappings to spare.
_LARGEST_COPIED = 1 << 16


@dataclass(frozen=True)
class Entry:
    """`stamp` is the data file's when it was indexed, and `listed` the version that a listing showed then."""

    stamp: Stamp
    summary: FileSummary
    index: Index
    listed: int = 0


def load(path: str, with_body: bool, options: str = "") -> Entry | None:
    """None if it is absent or damaged. Without its body, the index has no numbers and no blob."""
    with suppress(OSError), open(_place(path, options), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        return _parsed(file, size, path, options, (lambda left: _body(file, left)) if with_body else None)
    return None


def decoded(data: bytes, path: str, options: str) -> Entry | None:
    """The reverse of `encoded`."""
    file = io.BytesIO(data)
    return _parsed(file, len(data), path, options, lambda left: np.frombuffer(file.read(), np.uint8))


def _parsed(
    file: BinaryIO, size: int, path: str, options: str, read_body: Callable[[int], Memory] | None
) -> Entry | None:
    with suppress(ValueError, KeyError, TypeError, struct.error):
        magic, length, crc = _PREAMBLE.unpack(file.read(_PREAMBLE.size))
        body_size = size - _PREAMBLE.size - length
        if body_size < 0 or zlib.crc32(text := file.read(length)) != crc:
            return None
        header = json.loads(text)
        if magic != _magic(header) or body_size != 8 * header["numbers"] + header["blob"]:
            return None
        body = read_body(body_size) if read_body else fresh(0)
        if not read_body or kernels.crc32c(body) == header["crc"]:
            return _entry(path, options, header, body)
    return None


def store(entry: Entry) -> bool:
    """Replace the file's entry atomically. False if the cache can't be written."""
    parts = encoded(entry)
    INDEXES.make_room(sum(map(len, parts)))
    return replace_file(_place(entry.summary.path, entry.summary.options), *parts)


def encoded(entry: Entry) -> tuple[bytes, bytes, memoryview]:
    summary, index = entry.summary, entry.index
    body = index.numbers.view(np.uint8)
    body = np.concatenate([body, index.blob]) if len(index.blob) else body
    header = {
        "stamp": entry.stamp,
        "listed": entry.listed,
        "digest": summary.digest.hex(),
        "container": summary.container,
        "compression": summary.compression,
        "version": summary.version,
        "is_held": summary.is_cached,
        "shards": index.shards.tolist(),
        "numbers": len(index.numbers),
        "blob": len(index.blob),
        "crc": kernels.crc32c(body),
    } | {key: getattr(index, key) for key in _INDEX_KEYS}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # which aligns the numbers
    preamble = _PREAMBLE.pack(_magic(header), len(text), zlib.crc32(text))
    return preamble, text, body.data


def copied(index: Index, path: str) -> Index:
    """With no part of it mapped, for sending elsewhere. `path` is its data file's."""
    kernels.catch_mapping_failures()
    copy = replace(index, numbers=np.array(index.numbers), blob=np.array(index.blob))
    if kernels.has_failed(index.numbers.view(np.uint8)) or kernels.has_failed(index.blob):
        raise mapping_failure(path, is_in_cache=True)
    return copy


def load_version_1(file: OpenFile) -> tuple[str, Numbers] | None:
    """The container and offsets that an earlier release found in the file as it is now."""
    with suppress(OSError, ValueError, struct.error), open(_place(file.path, version=1), "rb") as entry:
        header = entry.read(_VERSION_1.size)
        magic, size, modified_ns, digest, container, count, crc, header_crc = _VERSION_1.unpack(header)
        expected = (b"SLINDEX1", file.stamp, file.digest, zlib.crc32(header[:-4]))
        if (magic, (size, modified_ns), digest, header_crc) == expected:
            body = np.frombuffer(entry.read(), np.uint8)
            if len(body) == 8 * (count + 1) and kernels.crc32c(body) == crc:
                return container.rstrip(b"\0").decode(), body.view(np.int64)
    return None


def _magic(header: dict[str, Any]) -> bytes:
    return _CORRECTED_MAGIC if _CORRECTED & {header["container"], header["compression"]} else _MAGIC


def _place(path: str, options: str = "", version: int = 2) -> Path:
    name = hashlib.blake2b(os.fsencode(f"{path}\0{options}" if options else path), digest_size=16).hexdigest()
    return cache_folder() / f"index-v{version}" / name


def _body(file: BinaryIO, size: int) -> Memory:
    mapped = try_to_map(file.fileno(), file.tell() + size) if size > _LARGEST_COPIED else None
    return np.frombuffer(file.read(), np.uint8) if mapped is None else mapped[file.tell() :]


def _entry(path: str, options: str, header: dict[str, Any], body: Memory) -> Entry:
    split = min(8 * header["numbers"], len(body))
    shards = np.array(header["shards"], np.int64).reshape(-1, 2)
    details = {key: header[key] for key in _INDEX_KEYS}
    index = Index(body[:split].view(np.int64), shards, body[split:], **details)
    stamp = Stamp(*header["stamp"])
    summary = FileSummary.of(path, stamp.size, bytes.fromhex(header["digest"]), header["container"], index)
    compression, version, is_cached = header["compression"], header["version"], header["is_held"]
    summary = replace(summary, compression=compression, version=version, is_cached=is_cached, options=options)
    return Entry(stamp, summary, index, header.get("listed", 0))
