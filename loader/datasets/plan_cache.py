"""What planning a large dataset's epoch has to work out from all its records: lengths, and running totals.

An entry is mapped, so the ranks on a node share it. docs/architecture.md has the layout.
"""

import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from workers.columns.column import Array
from workers.common.cache_dir import cache_folder, replace_file
from workers.common.disk_caches import PLANS
from workers.native import kernels
from workers.ops.base import digest_of

LEAST_RECORDS = 1 << 18  # since fewer are planned in a moment

_MAGIC = b"SLPLANS1"
_HEADER = struct.Struct("<8sII")  # magic, the bytes in each value, and their CRC-32C


def remembered(terms: Callable[[], object], records: int, make: Callable[[], Array]) -> Array:
    """Signed integers that depend on `terms` alone. Any below 0 stand for failures, and aren't kept."""
    if records < LEAST_RECORDS:
        return make()
    path = cache_folder() / "plans-v1" / digest_of(ascii(terms()))
    if (kept := _load(path)) is not None:
        return kept
    values = make()
    if values.min(initial=0) >= 0:
        body = values.astype(values.dtype.newbyteorder("<"), copy=False).view(np.uint8)
        PLANS.make_room(len(body))
        replace_file(path, _HEADER.pack(_MAGIC, values.itemsize, kernels.crc32c(body)), body.data)
    return values


def _load(path: Path) -> Array | None:
    with suppress(OSError, ValueError, struct.error), open(path, "rb") as file:
        magic, width, crc = _HEADER.unpack(file.read(_HEADER.size))
        # Not our own kind of mapping, which would give zeros if the disk failed later.
        body = np.asarray(np.memmap(file, np.uint8, "r", _HEADER.size))
        if magic == _MAGIC and width in (1, 2, 4, 8) and kernels.crc32c(body) == crc:
            return body.view(f"<i{width}")
    return None
