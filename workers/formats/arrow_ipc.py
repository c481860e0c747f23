"""Arrow's IPC files (Feather 2) and streams. A shard is one or more record batches.

pyarrow tells a batch's rows and size only by decoding it, so the index is made from the messages' headers.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workers.columns.column import Numbers, offsets_of
from workers.common.errors import DataError
from workers.decoders.arrow_leaves import Leaves
from workers.formats.arrow_rows import ArrowRowReader
from workers.io.content import Content
from workers.io.stores.base import Url
from workers.orders.layout import cut
from workers.protocol.catalog import FileSummary, Index
from workers.readers.arrow_tables import SeekableContent, reporting_damage, rows_of
from workers.readers.base import Reader
from workers.readers.blocks import Rows, Wanted
from workers.readers.files import CatalogFiles
from workers.readers.tables import TableContainer

_MAGIC, _CONTINUATION = b"ARROW1", b"\xff" * 4
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_NOT_A_BATCH = -1
_LAST_VERSION = 4  # Schema.fbs's V5
_READ_AHEAD_BYTES = 4 << 20
_FEWEST_BYTES_PICKED = 1 << 20  # in a batch, for its columns to be worth a request each


class _Message(NamedTuple):
    start: int
    size: int
    rows: int
    decoded_size: int


class _Table:
    """A FlatBuffers table, whose fields go by their numbers in Arrow's Message.fbs and File.fbs."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._at = pointer + self._unpack("<I", pointer)
        self._slots = self._at - self._unpack("<i", self._at)

    def number(self, field: int, layout: str) -> int:
        return self._unpack(layout, at) if (at := self._place(field)) else 0

    def table(self, field: int) -> "_Table":
        if not (at := self._place(field)):
            raise ValueError("a message has no header")
        return _Table(self._data, at)

    def has(self, field: int) -> bool:
        return bool(self._place(field))

    def structs(self, field: int, width: int) -> Numbers:
        """A row of `width` 64-bit numbers for each."""
        if not (at := self._place(field)):
            return np.zeros((0, width), np.int64)
        at += self._unpack("<I", at)
        return np.frombuffer(self._data, np.int64, self._unpack("<I", at) * width, at + 4).reshape(-1, width)

    def _place(self, field: int) -> int:
        slot = 4 + 2 * field
        offset = self._unpack("<H", self._slots + slot) if slot < self._unpack("<H", self._slots) else 0
        return offset and self._at + offset

    def _unpack(self, layout: str, at: int) -> int:
        if not 0 <= at <= len(self._data) - struct.calcsize(layout):
            raise ValueError("a message's header points outside itself")
        return int(struct.unpack_from(layout, self._data, at)[0])


class _Headers:
    """Reads a file's messages, in few requests even if they are small."""

    def __init__(self, content: Content) -> None:
        self._content = content
        self._size = content.size
        self._start, self._buffer = 0, b""

    def messages(self) -> Iterator[_Message]:
        if _is_file(self._content):
            ending = self._read(self._size - 10, 10)
            if ending[4:] != _MAGIC:
                raise ValueError("it lacks the footer that ends an Arrow file")
            length = int.from_bytes(ending[:4], "little")
            footer = _Table(self._read(self._size - 10 - length, length))
            starts = [*footer.structs(2, 3)[:, 0].tolist(), *footer.structs(3, 3)[:, 0].tolist()]
            yield from map(self._message, starts)
            return
        start, end = 0, _marker(self._content.head) + bytes(4)
        while start < self._size and self._read(start, len(end)) != end:
            yield (message := self._message(start))
            start += message.size
        if self._size - start > 8:
            problem = "has more after the end of its Arrow stream. Keep each stream in a file of its own."
            raise DataError(problem, path=self._content.path)

    def _message(self, start: int) -> _Message:
        at = start + len(_marker(self._read(start, 4))) + 4
        length = int.from_bytes(self._read(at - 4, 4), "little")
        message, body = _Table(self._read(at, length)), at + length
        kind, size = message.number(1, "<B"), message.number(3, "<q")
        if not 0 <= size <= self._size - body:
            raise ValueError(f"the batch at byte {start:,} runs past the end")
        if kind not in (_DICTIONARY, _BATCH):
            return _Message(start, body + size - start, _NOT_A_BATCH, 0)
        batch = message.table(2) if kind == _BATCH else message.table(2).table(1)
        rows, decoded = batch.number(0, "<q"), size
        if batch.has(3):  # each compressed buffer opens with its true size
            opens = (self._read(body + at, 8) for at, stored in batch.structs(2, 2).tolist() if stored)
            decoded += sum(max(int.from_bytes(each, "little", signed=True), 0) for each in opens)
        if rows < 0:
            raise ValueError("a batch has fewer than no rows")
        self._content.check_decompressed(max(decoded, rows))
        return _Message(start, body + size - start, rows if kind == _BATCH else _NOT_A_BATCH, decoded)

    def _read(self, start: int, size: int) -> bytes:
        if not 0 <= start <= self._size - size:
            raise ValueError(f"the message at byte {max(start, 0):,} runs past the end")
        self._content.check_decompressed(size)
        if not self._start <= start <= self._start + len(self._buffer) - size:
            ahead = _READ_AHEAD_BYTES if self._content.file.is_remote else 0
            self._start, self._buffer = start, self._content.read(start, start + max(size, ahead)).tobytes()
        return self._buffer[start - self._start : start - self._start + size]


def _is_file(content: Content) -> bool:
    return content.head.startswith(_MAGIC)


def _marker(message: bytes) -> bytes:
    """What comes before a message's length, which was nothing until Arrow 0.15."""
    return _CONTINUATION if message.startswith(_CONTINUATION) else b""


def _recognises(content: Content) -> bool:
    if _is_file(content):
        return True
    head, at = content.head, len(_marker(content.head)) + 4
    length = int.from_bytes(head[at - 4 : at], "little")
    try:
        message = _Table(head[at : at + length])
        # With no marker to go by, more of it has to fit.
        is_likely = at == 8 or (length % 4 == 0 and 0 <= message.number(0, "<h") <= _LAST_VERSION)
        return is_likely and message.number(1, "<B") == _SCHEMA and message.has(2)
    except ValueError:
        return False


def _index(content: Content) -> Index:
    """Its numbers are each message's start, size and rows, with the batches in their order."""
    with reporting_damage(content, "Arrow"):
        messages = np.array(list(_Headers(content).messages()), np.int64).reshape(-1, 4)
    batches = messages[messages[:, 2] != _NOT_A_BATCH]
    shards = cut(offsets_of(batches[:, 3]), batches[:, 2])
    return Index(messages[:, :3].reshape(-1).copy(), shards, is_random=False)


def _load(content: Content, index: Index, records: range, wanted: Wanted) -> Rows:
    import pyarrow as pa

    messages = index.numbers.reshape(-1, 3)
    places = np.flatnonzero(messages[:, 2] != _NOT_A_BATCH)
    firsts = offsets_of(messages[places, 2])
    first = int(np.searchsorted(firsts, records.start, side="right")) - 1
    numbers = range(first, int(np.searchsorted(firsts, records.stop))) if records else range(0)
    chosen = places[numbers.start : numbers.stop]
    with reporting_damage(content, "Arrow", records):
        if len(messages) and messages[0, 0] == 0:  # a stream, which its schema and dictionaries open
            others = np.flatnonzero(messages[: chosen.max(initial=0) + 1, 2] == _NOT_A_BATCH)
            starts, sizes, _ = messages[np.union1d(others, chosen)].T
            data, starts = content.read_spans(starts, sizes)
            stream = b"".join(data.data[at : at + size] for at, size in zip(starts, sizes, strict=True))
            source, opener = pa.py_buffer(stream), pa.ipc.open_stream
        else:
            source, opener = SeekableContent(content), pa.ipc.open_file
        leaves = Leaves(
            opener(source).schema, dict(wanted.names), wanted.with_defaults, content.limits, content.path
        )
        are_large = messages[chosen, 1].min(initial=2**62) >= _FEWEST_BYTES_PICKED
        # pyarrow 19 can't pick columns from a file whose messages have no marker.
        can_pick = not isinstance(source, SeekableContent) or bool(_marker(content.head[8:].lstrip(b"\0")))
        if isinstance(source, SeekableContent) and not (can_pick and leaves.leaves_some_out and are_large):
            source.fetch(messages[chosen, 0], messages[chosen, 1])
        picked = leaves.columns or [0]
        options = pa.ipc.IpcReadOptions(included_fields=picked if can_pick else None, use_threads=False)
        reader = opener(source, options=options)
        batches = list(map(reader.get_batch, numbers) if isinstance(source, SeekableContent) else reader)
        if not can_pick:
            batches = [batch.select(leaves.columns) for batch in batches]
        for batch in batches:
            batch.validate(full=True)  # pyarrow's kernels trust offsets
        if [batch.num_rows for batch in batches] != messages[chosen, 2].tolist():
            raise ValueError("its batches aren't as they were indexed")
        return rows_of(batches, reader.schema, records.start, leaves, content)


def can_be_read_at_random(file: FileSummary) -> bool:
    """Whether it is on a disk, and neither it nor its batches are compressed."""
    decoded_size = int(np.frombuffer(file.shards, "<i8")[1::2].sum())
    is_plain = not (file.compression or isinstance(file.path, Url)) and decoded_size <= file.size
    return file.container == ARROW.name and is_plain


class _Arrow(TableContainer):
    def reader(self, files: CatalogFiles) -> Reader:
        return (
            super().reader(files)
            if files.catalog.is_cached or not files.catalog.count
            else ArrowRowReader(self, files)
        )


ARROW = _Arrow("arrow", _recognises, _index, _load)
