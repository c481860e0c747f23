"""Keeps JPEGs' checkpoints on this node's disk, so that later decodes read only the codes of their crops.

They are found by a checksum of the whole file. So a file that has any was decoded to its end, and was sound.
workers/native/images/checkpoints.h has their format.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from workers.codecs.images.probe import Form
from workers.columns.buffers import Memory, fresh
from workers.columns.column import Numbers, offsets_of
from workers.common.disk_caches import JPEG
from workers.io.keyed_cache import KeyedCache
from workers.native import kernels

_VERSION = 1

# An entry may leave half a page empty, and has a key and an index besides. With those it stays under 3%.
_SHARE_OF_FILE, _PAGE_BYTES, _ENTRY_BYTES = 0.029, 1024, 600

_LEAST_BYTES = 256 << 10  # of a request's files, below which opening the cache costs more than it saves
_LOCK_SECONDS = 0.02  # what isn't stored in this epoch will be in the next


@contextmanager
def checkpoints_of(data: Memory, table: Numbers, dataset: str | None) -> Iterator[tuple[Memory, Numbers]]:
    """For the native renderer, and a table of `Sources`. Those that it makes are stored afterwards."""
    rooms = np.zeros((len(table), 3), np.int64)
    capacities = (_SHARE_OF_FILE * table[:, 1]).astype(np.int64) - _ENTRY_BYTES
    rows = np.flatnonzero((table[:, 5] == Form.JPEG) & (capacities > 0))
    if dataset is None or table[rows, 1].sum() < _LEAST_BYTES or not JPEG.limit:
        yield fresh(0), rooms
        return
    starts = offsets_of(capacities[rows])
    memory, rooms[rows, 0], rooms[rows, 1] = fresh(int(starts[-1])), starts[:-1], capacities[rows]
    cache, keys = _cache_for(dataset), _keys(data, table[rows, 0], table[rows, 1])
    found = cache.load(keys)
    for row, key in zip(rows.tolist(), keys, strict=True):
        start, capacity, _ = rooms[row].tolist()
        if len(kept := found.get(key, b"")) <= capacity:
            memory.data[start : start + len(kept)], rooms[row, 2] = kept, len(kept)
    known = rooms[:, 2].copy()
    yield memory, rooms
    made = {
        key: memory[start : start + size].tobytes()
        for key, (start, _, size), before in zip(
            keys, rooms[rows].tolist(), known[rows].tolist(), strict=True
        )
        if size and size != before
    }
    if made:
        cache.store(list(made), list(made.values()))


def _cache_for(dataset: str) -> KeyedCache:
    """Each host has its own, since hosts that share a cache folder can't share an SQLite file."""
    name = hashlib.blake2b(ascii((_VERSION, os.uname().nodename, dataset)).encode(), digest_size=16)
    return KeyedCache(JPEG, name.hexdigest(), _PAGE_BYTES, _LOCK_SECONDS)


def _keys(data: Memory, starts: Numbers, sizes: Numbers) -> list[bytes]:
    kernels.checksum_halves(data, starts, sizes, checksums := np.empty(len(sizes), np.int64))
    keys: list[bytes] = np.stack([checksums, sizes], axis=1).view("V16").reshape(-1).tolist()
    return keys
