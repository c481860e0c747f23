"""Reads the files, or parts of files, that records name. They may be of any size, or missing."""

import functools
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from errno import ELOOP, ENAMETOOLONG, ENOENT, ENOTDIR
from typing import NamedTuple

import numpy as np

from workers.columns.buffers import Allocate, Memory
from workers.columns.column import Column, offsets_of
from workers.common.errors import DataError, FileError, MissingFileError, RowError, UnreadableError
from workers.common.limits import Limits
from workers.common.threads import in_threads
from workers.io.files import OpenFile, RemoteFile, open_file, threads_for, unreadable
from workers.io.stores.base import Url

# A file of up to this size comes with the request that opens it.
_SMALL_BYTES = 1 << 20


class FilePart(NamedTuple):
    path: str
    offset: int = 0
    length: int | None = None  # or up to the end


class _Opened(NamedTuple):
    size: int
    read_into: Callable[[Memory, int], None]


def read_files(
    parts: Sequence[FilePart], allocate: Allocate, limits: Limits
) -> tuple[Column, RowError | None]:
    """Their bytes up to the first bad row, and its error. That is a FileError if the failure may pass."""
    threads = threads_for(part.path for part in parts)
    opened, open_once = dict[int, _Opened](), functools.cache(_open)

    def measure(row: int) -> None:
        path, offset, length = parts[row]
        file = open_once(path, is_whole=not offset and length is None)
        if (size := _size_of(parts[row], file.size)) > limits.record_size:
            raise DataError(f"gives {size:,} bytes, {limits.exceeded('record_size')}", path=path)
        opened[row] = file._replace(size=size)

    def read(row: int) -> None:
        opened[row].read_into(out[offsets[row] : offsets[row + 1]], parts[row].offset)

    # All the sizes come first, so that the memory is counted before it is taken.
    error = first_error(measure, len(parts), threads)
    count = error.row if error else len(parts)
    offsets = offsets_of([opened[row].size for row in range(count)])
    out = allocate(int(offsets[-1]))
    error = first_error(read, count, threads) or error
    column = Column(out, np.arange(count + 1), string_offsets=offsets)
    return column.head(error.row if error else count), error


def first_error(work: Callable[[int], None], count: int, threads: int) -> RowError | None:
    """The work is done for every row before it."""

    def on_row(row: int) -> None:
        try:
            work(row)
        except MissingFileError as error:
            raise RowError(row, _missing(str(error.path))) from None
        except UnreadableError as error:
            raise FileError(row, error) from None
        except DataError as error:
            raise RowError(row, f"names {error.path!r:.300}, which {error.args[0]}") from None

    try:
        in_threads(on_row, range(count), threads)
    except RowError as bad_row:
        return bad_row
    return None


def _open(path: str, is_whole: bool) -> _Opened:
    if isinstance(path, Url):
        remote = RemoteFile(path, _SMALL_BYTES if is_whole else 0)
        return _Opened(remote.stamp.size, remote.read_into)
    status = _status(path)

    def read_into(out: Memory, start: int) -> None:
        with open_file(path) as file:
            if file.stamp.size != status.st_size:
                raise UnreadableError("changed while it was read. Leave files unchanged.", path=path)
            file.read_into(out, start)

    return _Opened(status.st_size, read_into)


@contextmanager
def opened_part(part: FilePart) -> Iterator[tuple[OpenFile, range]]:
    """Its file, and where in that it lies."""
    with ExitStack() as stack:
        if isinstance(part.path, Url):
            file: OpenFile = RemoteFile(part.path, _SMALL_BYTES if part[1:] == (0, None) else 0)
        else:
            _status(part.path)
            file = stack.enter_context(open_file(part.path))
        yield file, range(part.offset, part.offset + _size_of(part, file.stamp.size))


def _status(path: str) -> os.stat_result:
    try:
        status = os.stat(path)
    except OSError as error:
        if error.errno in (ENOENT, ENOTDIR, ELOOP, ENAMETOOLONG):
            raise MissingFileError("", path=path) from None
        raise unreadable(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        raise DataError("is not a regular file. Correct the value, or give File a suffix.", path=path)
    return status


def _size_of(part: FilePart, whole: int) -> int:
    size = whole - part.offset if part.length is None else part.length
    if part.offset < 0 or size < 0 or part.offset + size > whole:
        asked = f"offset {part.offset:,}" + ("" if part.length is None else f" and length {part.length:,}")
        raise DataError(f"has {whole:,} bytes, so {asked} can't be read. Correct the record.", path=part.path)
    return size


def _missing(path: str) -> str:
    has_backslash = "\\" in path or "%5C" in path
    advice = "Separate folders with / and not \\" if has_backslash else "Check File's root and suffix"
    return f"names {path!r:.300}, and there is no such file. {advice}."
