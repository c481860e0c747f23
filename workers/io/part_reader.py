"""Part of a file as a Python file, for a library that seeks and reads as it decodes."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cachetools import LRUCache

from workers.columns.buffers import Memory
from workers.io.files import OpenFile
from workers.io.named_files import FilePart, opened_part

_LOCAL_BLOCK, _REMOTE_BLOCK, _BLOCKS_KEPT = 128 << 10, 512 << 10, 16


class _PartReader(io.RawIOBase):
    """A failure is kept and looks like the end of the file, since a library in C can't pass it on."""

    def __init__(self, file: OpenFile, span: range) -> None:
        self._file, self._span, self._at = file, span, 0
        self._block_size = _REMOTE_BLOCK if file.is_remote else _LOCAL_BLOCK
        self._blocks: LRUCache[int, Memory] = LRUCache(_BLOCKS_KEPT)
        self.failure: BaseException | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, len(self._span))[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= len(self._span) or self.failure:
            return 0
        number, within = divmod(self._at, self._block_size)
        if number not in self._blocks:
            start = self._span.start + number * self._block_size
            try:
                self._blocks[number] = self._file.read(start, min(start + self._block_size, self._span.stop))
            except BaseException as error:
                self.failure = error
                return 0
        data = self._blocks[number].data[within : within + len(buffer)]
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


@contextmanager
def part_reader(part: FilePart) -> Iterator[io.BufferedIOBase]:
    with opened_part(part) as (file, span):
        reader = _PartReader(file, span)
        try:
            yield io.BufferedReader(reader, _LOCAL_BLOCK)
        finally:
            if reader.failure:  # in place of the library's own error, which would call the file damaged
                raise reader.failure
