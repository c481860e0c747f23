"""Reads whole files whose sizes are known from a listing."""

import os
from collections.abc import Iterable, Sequence

import numpy as np

from workers.columns.buffers import Allocate, Memory
from workers.columns.column import Column, offsets_of, strings_column
from workers.common.errors import DataError, FileError
from workers.common.threads import in_threads
from workers.io.files import REQUEST_BYTES, RemoteFile, open_file, threads_for, unreadable
from workers.io.stores.base import Url


def read_listed(paths: Sequence[str], sizes: Sequence[int], allocate: Allocate) -> Column:
    """Raises a FileError for one that has gone, or that has another size now."""
    offsets = offsets_of(sizes)
    out = allocate(int(offsets[-1]))

    def read(row: int) -> None:
        try:
            _read_whole(paths[row], out[offsets[row] : offsets[row + 1]])
        except DataError as error:
            raise FileError(row, error) from None

    in_threads(read, range(len(paths)), threads_for(paths))
    return Column(out, np.arange(len(paths) + 1), string_offsets=offsets)


def names_column(names: Iterable[str]) -> Column:
    """As text. A byte of a name that isn't UTF-8 is shown as an escape."""
    return strings_column([os.fsencode(name).decode(errors="backslashreplace").encode() for name in names])


def _read_whole(path: str, out: Memory) -> None:
    def check_size(size: int) -> None:
        if size != len(out):
            problem = f"no longer has the {len(out):,} bytes that were listed. Leave files unchanged."
            raise DataError(problem, path=path)

    if isinstance(
        path, Url
    ):  # in one request where the store can, since those are most of a small file's cost
        remote = RemoteFile(path, len(out) if len(out) <= REQUEST_BYTES else 0)
        check_size(remote.stamp.size)
        remote.read_into(out, 0)
        return
    with open_file(path) as file:
        check_size(file.stamp.size)
        file.read_into(out, 0)


def listed_size(path: str) -> int:
    if isinstance(path, Url):
        return path.size or 0
    try:
        return os.stat(path).st_size
    except OSError as error:
        raise unreadable(path, error) from None
