"""Gives a worker the large arrays of a user's object as a fork would: shared, until it writes to them."""

import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from workers.columns.buffers import ALIGNMENT, Memory
from workers.columns.column import offsets_of
from workers.protocol.node_memory import open_shared

_LEAST_SHARED_BYTES = 16 << 20
_WAIT_SECONDS = 60.0


def writable_copies(key: str, buffers: Sequence[Memory]) -> list[Any]:
    """Ray's own are read-only, which `torch.from_numpy` warns of and then ignores."""
    starts = offsets_of([len(each) + -len(each) % ALIGNMENT for each in buffers]).tolist()

    def fill(descriptor: int) -> None:
        with open(descriptor, "wb", closefd=False) as file:
            for start, buffer in zip(starts, buffers, strict=False):
                file.seek(start)
                file.write(buffer.data)
            file.truncate(starts[-1])

    name = f"shardloader-arrays-{os.getuid()}-{key}"
    descriptor = open_shared(name, fill, _WAIT_SECONDS) if starts[-1] >= _LEAST_SHARED_BYTES else None
    if descriptor is None:
        return [each.copy() for each in buffers]
    mapping = mmap.mmap(descriptor, starts[-1], access=mmap.ACCESS_COPY)
    weakref.finalize(mapping, os.close, descriptor)
    return [
        np.frombuffer(mapping, np.uint8, len(each), at) for at, each in zip(starts, buffers, strict=False)
    ]
