"""Mapping files into memory. workers/native/mappings.h says what happens when reading a mapping fails."""

import errno
import os

from workers.columns.buffers import Memory
from workers.columns.column import Numbers
from workers.common.cache_dir import cache_folder
from workers.common.errors import UnreadableError
from workers.native import kernels

_REFUSALS = (errno.ENODEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EACCES, errno.EPERM)


def try_to_map(descriptor: int, size: int) -> Memory | None:
    """None if the file's mount maps nothing."""
    try:
        return kernels.map_readable(descriptor, size)
    except OSError as error:
        if error.errno in _REFUSALS:
            return None
        raise


def gather_from_array(values: Memory, starts: Numbers, sizes: Numbers, out: Memory) -> None:
    """Join byte ranges of a user's array, which may be mapped from a file."""
    if not kernels.try_to_gather(values, starts, sizes, out):
        raise UnreadableError(
            f"A memory-mapped array can't be read on host {os.uname().nodename}. "
            "Its storage failed, or the file has shrunk. Check the storage, and leave files unchanged."
        )


def mapping_failure(path: str, is_in_cache: bool) -> UnreadableError:
    """`is_in_cache`: the mapping is of the file's index or its unpacked copy, and not of the file itself."""
    if is_in_cache:
        cause = (
            f"its index or unpacked copy in {cache_folder()} failed to be read. Check that folder's storage, "
            "or set SHARDLOADER_CACHE_DIR to a folder on a local disk"
        )
    else:
        cause = (
            "its storage failed, or it changed during a read. Check the storage, and leave files unchanged"
        )
    return UnreadableError(f"can't be read on host {os.uname().nodename}: {cause}.", path=path)
