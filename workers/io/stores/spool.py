"""Files that have to be fetched whole, since their size shows only at their end."""

import os
import tempfile
import weakref
from collections.abc import Callable

from workers.common.cache_dir import scratch_folder
from workers.common.limits import Limits
from workers.io.stores.base import Remote
from workers.io.stores.errors import LastingError

PIECE_BYTES = 1 << 20


def spooled(read: Callable[[int], bytes], version: int) -> Remote:
    """Reads a stream to its end, into an unnamed file that lasts as long as the result."""
    most = Limits.from_environment().decompressed_size
    with tempfile.TemporaryFile(dir=scratch_folder()) as file:
        while piece := read(PIECE_BYTES):
            file.write(piece)
            if file.tell() > most:
                raise LastingError(
                    f"the store gives no size for it, and has sent over {most:,} bytes",
                    "Store it with no Content-Encoding, on a server that gives sizes.",
                )
        size, descriptor = file.tell(), os.dup(file.fileno())

    def read_at(start: int, size: int) -> bytes:
        return os.pread(descriptor, size, start)

    weakref.finalize(read_at, os.close, descriptor)
    return Remote(size, version, read_at)
