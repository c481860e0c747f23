"""A file's bytes as its format sees them: decompressed, in sequence or by ranges."""

import io
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from workers.columns.buffers import Memory, fresh
from workers.columns.column import Numbers, offsets_of
from workers.common import threads
from workers.common.cache_dir import scratch_folder
from workers.common.errors import DamagedShardError, DataError, UnreadableError
from workers.common.limits import Limits
from workers.io.compression import CompressionError, decompressed
from workers.io.files import REQUEST_BYTES, REQUESTS_AT_ONCE, SAMPLE_BYTES, OpenFile
from workers.io.mappings import try_to_map

_PIECE_BYTES = 4 << 20
_FIRST_REQUEST_BYTES = 8 << 10
_REQUESTS_AHEAD = 2
_LARGEST_IN_MEMORY = 256 << 20
_WIDEST_GAP = 32 << 10  # reading a gap up to this size is cheaper than another request


class Content:
    """For one thread at a time."""

    def __init__(self, file: OpenFile, compression: str, limits: Limits, options: str = "") -> None:
        self.file = file
        self.path = file.path
        self.compression = compression
        self.limits = limits
        self.options = options  # as in `Opening`
        self._head: bytes | None = None
        self._whole: Memory | None = None

    @property
    def is_mappable(self) -> bool:
        """Whether any part can be read directly, without fetching or decompressing the rest."""
        return not self.compression and self.file.is_mappable

    @property
    def head(self) -> bytes:
        if self._head is None:
            self._head = self.read(0, SAMPLE_BYTES).tobytes() if self.compression else self.file.head
        return self._head

    @property
    def size(self) -> int:
        return len(self.whole()) if self.compression else self.file.stamp.size

    def whole(self) -> Memory:
        if self._whole is None:
            self._whole = self.file.map() if self.is_mappable else self.joined(self.pieces())
        return self._whole

    def read(self, start: int, stop: int) -> Memory:
        """Fewer bytes only at the end. If compressed, it costs all the bytes before them too."""
        if self._whole is not None and not self.is_mappable:
            return self._whole[start:stop]
        if self.compression:
            return self.joined(self.pieces(stop))[start:stop]
        return self.file.read(start, stop)

    def read_spans(self, starts: Numbers, sizes: Numbers) -> tuple[Memory, Numbers]:
        """Bytes that include the spans, fetched in few requests, and where in them each span starts."""
        if self.compression:
            return self.whole(), starts
        if len(starts) == 0:
            return fresh(0), starts
        if starts.min() < 0 or sizes.min() < 0 or (sizes > self.size - starts).any():
            raise DataError("names bytes beyond its end, so it is damaged. Copy it again.", path=self.path)
        order = np.argsort(starts, kind="stable")
        firsts, reached = starts[order], np.maximum.accumulate((starts + sizes)[order])
        opens = np.append(True, firsts[1:] > reached[:-1] + _WIDEST_GAP)
        lows, highs = firsts[opens], reached[np.append(opens[1:], True)]
        if len(lows) == 1:
            return self.file.read(int(lows[0]), int(highs[0])), starts - lows[0]
        places = offsets_of(highs - lows)
        out = fresh(int(places[-1]))
        threads.in_threads(
            lambda n: self.file.read_into(out[places[n] : places[n + 1]], int(lows[n])),
            range(len(lows)),
            REQUESTS_AT_ONCE if self.file.is_remote else 1,
        )
        ranges = np.searchsorted(lows, starts, side="right") - 1
        return out, starts - lows[ranges] + places[ranges]

    def pieces(self, stop: int | None = None) -> Iterator[Memory]:
        """The bytes in sequence. With `stop`, little is fetched beyond that offset."""
        raw = _fetched(self.file) if stop is None else _fetched_gradually(self.file, stop)
        if not self.compression:
            yield from raw
            return
        parts = decompressed(self.compression, io.BufferedReader(_Stream(each.data for each in raw)))
        stream, done = io.BufferedReader(_Stream(map(memoryview, parts)), 1), 0
        while stop is None or done < stop:
            try:
                piece = stream.read(_PIECE_BYTES if stop is None else min(_PIECE_BYTES, stop - done))
            except CompressionError as error:
                raise DamagedShardError(str(error), path=self.path) from None
            if not piece:
                return
            done += len(piece)
            self.check_decompressed(done)
            yield np.frombuffer(piece, np.uint8)

    def joined(self, pieces: Iterable[Memory]) -> Memory:
        """In memory or, if large, in a file with no name, which the system can page out."""
        data = _joined(pieces)
        if is_on_disk(data):
            self.file.unpacked.append(data)
        return data

    def check_decompressed(self, size: int) -> None:
        if size > self.limits.decompressed_size:
            advice = self.limits.exceeded("decompressed_size")
            raise DataError(f"decompresses to {size:,} bytes or more at once, {advice}", path=self.path)


def is_on_disk(data: Memory) -> bool:
    """Whether bytes that `Content` gave are mapped from a file, so that the system can page them out."""
    return len(data) > _LARGEST_IN_MEMORY and not data.flags.writeable


def _fetched(file: OpenFile) -> Iterator[Memory]:
    size = REQUEST_BYTES // 2
    ahead: deque[Future[Memory]] = deque()
    for start in range(0, file.stamp.size, size):
        if not file.is_remote:
            yield file.read(start, start + size)
            continue
        ahead.append(threads.start(file.read, start, start + size))
        if len(ahead) > _REQUESTS_AHEAD:
            yield threads.result_of(ahead.popleft())
    while ahead:
        yield threads.result_of(ahead.popleft())


def _fetched_gradually(file: OpenFile, wanted: int) -> Iterator[Memory]:
    """In growing requests, as it isn't known how many compressed bytes make `wanted`."""
    start = 0
    while start < file.stamp.size:
        size = min(max(_FIRST_REQUEST_BYTES, wanted // 4, start // 2), REQUEST_BYTES)
        yield file.read(start, start + size)
        start += size


class _Stream(io.RawIOBase):
    def __init__(self, pieces: Iterator[memoryview]) -> None:
        self._pieces = pieces
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not len(self._left):
            self._left = next(self._pieces, self._left)
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size


def _joined(pieces: Iterable[Memory]) -> Memory:
    pieces, buffered = iter(pieces), bytearray()
    for piece in pieces:
        buffered += piece.data
        if len(buffered) > _LARGEST_IN_MEMORY:
            break
    else:
        return np.frombuffer(buffered, np.uint8)
    try:
        with tempfile.TemporaryFile(dir=scratch_folder()) as file:
            file.write(buffered)
            del buffered
            file.writelines(piece.data for piece in pieces)
            file.flush()
            if (mapped := try_to_map(file.fileno(), file.tell())) is not None:
                return mapped
            file.seek(0)
            return np.fromfile(file, np.uint8)
    except OSError as error:
        raise UnreadableError(
            f"A large file can't be unpacked in {scratch_folder() or tempfile.gettempdir()}: "
            f"{error.strerror}. Make room, or set SHARDLOADER_CACHE_DIR to a folder that has it."
        ) from None
