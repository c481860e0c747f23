"""LMDB: the keys and values of the main database, in the order of the keys.

The tree is walked here since the lmdb package gives no offsets, needs a disk, and trusts damaged pages.
"""

import struct

import numpy as np

from workers.columns.buffers import Memory
from workers.columns.column import Numbers, offsets_of, ranges
from workers.common.errors import DataError
from workers.decoders.datum import is_datum
from workers.decoders.example import is_example
from workers.io.content import Content
from workers.native import kernels
from workers.orders.layout import cut
from workers.protocol.catalog import Index
from workers.readers.framed import FramedContainer, ShardBytes
from workers.readers.scanning import check_record_sizes

_MAGIC = struct.pack("<I", 0xBEEFC0DE)
_META = struct.Struct("<16x4sI16xI76xQQ8xQ")  # magic, version, page size, entries, root page, transaction
_PAGE_HEADER, _NODE_HEADER = 16, 8
_BRANCH, _LEAF = 1, 2
_ON_OWN_PAGES = 1


def _recognises(content: Content) -> bool:
    return _MAGIC in (content.head[16:20], content.head[24:28])  # the second is LMDB 1.0's


def _guess_payloads(payloads: list[bytes]) -> list[str]:
    for name, fits in (("datum", is_datum), ("example", is_example)):
        if 2 * sum(map(fits, payloads)) >= max(len(payloads), 1):
            return [name]
    return ["key_value"]


class _Lmdb(FramedContainer):
    """Its index has the start and size of each key and value."""

    has_offsets = False

    def index(self, content: Content) -> Index:
        spans = _Tree(content).spans()
        sizes = spans[:, 1] + spans[:, 3]
        largest = check_record_sizes(content, sizes, spans[:, 2])
        return Index(spans.reshape(-1), cut(offsets_of(sizes)), largest=largest)

    def load(self, content: Content, index: Index, records: range, wanted: None) -> ShardBytes:
        spans = index.numbers[4 * records.start : 4 * records.stop].reshape(-1, 2).copy()
        data, spans[:, 0] = content.read_spans(spans[:, 0], spans[:, 1])
        return ShardBytes(data, spans.reshape(-1))

    def locate(self, index: Index, record: int) -> tuple[int | None, int | None]:
        return int(index.numbers[4 * record + 2]), None


class _Tree:
    def __init__(self, content: Content) -> None:
        self._path = content.path
        self._data: Memory = content.whole()
        first = self._meta(0)
        self._page_size = first[0]
        _, self._entries, self._root, _ = max(first, self._meta(self._page_size), key=lambda meta: meta[3])

    def spans(self) -> Numbers:
        if self._entries == 0:
            return np.zeros((0, 4), np.int64)
        nodes = self._leaf_nodes()
        count = len(nodes)
        self._require(count == self._entries, f"it counts {self._entries:,} records, but has {count:,}")
        flags, key_sizes = self._numbers(nodes + 4, 2), self._numbers(nodes + 6, 2)
        if (flags & ~_ON_OWN_PAGES).any():
            problem = "has named databases or repeated keys, which aren't read"
            raise DataError(f"{problem}. Write the records to its main one.", path=self._path)
        keys, sizes = nodes + _NODE_HEADER, self._numbers(nodes, 4)
        values = keys + key_sizes
        values[flags > 0] = self._starts(self._numbers(values[flags > 0], 6)) + _PAGE_HEADER
        ends = np.maximum(values + sizes, keys + key_sizes)
        self._require(ends.max() <= len(self._data), "a record lies beyond the end of the file")
        return np.stack([keys, key_sizes, values, sizes], axis=1)

    def _leaf_nodes(self) -> Numbers:
        """A level at a time. Old pages stay in the file, so only those under the root count."""
        pages = self._starts(np.array([min(self._root, len(self._data))], np.int64))
        unvisited = len(self._data) // self._page_size
        while True:
            unvisited -= len(pages)
            are_distinct = len(np.unique(pages)) == len(pages) > 0
            self._require(unvisited >= 0 and are_distinct, "its pages form no tree")
            kinds = np.unique(self._numbers(pages + 10, 2) & (_BRANCH | _LEAF)).tolist()
            counts = (self._numbers(pages + 12, 2) - _PAGE_HEADER) // 2
            is_sound = 0 <= counts.min() <= counts.max() <= self._page_size // _NODE_HEADER
            self._require(is_sound and kinds in ([_BRANCH], [_LEAF]), "a page of its tree is no such page")
            owners, slots = np.repeat(pages, counts), ranges(np.zeros_like(counts), counts)
            nodes = owners + self._numbers(owners + _PAGE_HEADER + 2 * slots, 2)
            if kinds == [_LEAF]:
                return nodes
            pages = self._starts(self._numbers(nodes, 6))

    def _meta(self, start: int) -> tuple[int, int, int, int]:
        self._require(start + _META.size <= len(self._data), "it ends within its first two pages")
        magic, version, *meta = _META.unpack_from(self._data.data, start)
        if start == 0 and (magic, version) != (_MAGIC, 1):
            problem = "is not a file of LMDB 0.9 for 64-bit machines. Copy it with that version's mdb_load."
            raise DataError(problem, path=self._path)
        self._require(magic == _MAGIC and meta[0] >= _META.size, "a header page is damaged")
        return meta[0], meta[1], meta[2], meta[3]

    def _starts(self, pages: Numbers) -> Numbers:
        page_count = len(self._data) // self._page_size
        self._require((pages < page_count).all(), "it names a page beyond its end")
        return pages * self._page_size

    def _numbers(self, places: Numbers, width: int) -> Numbers:
        end = places.max(initial=0) + width
        self._require(end <= len(self._data), "a record lies beyond the end of the file")
        numbers = np.zeros(len(places), np.int64)
        for byte in range(width):
            numbers |= self._data[places + byte].astype(np.int64) << 8 * byte
        return numbers

    def _require(self, holds: object, problem: str) -> None:
        if not holds:
            raise DataError(f"is cut off or damaged: {problem}. Copy or write it again.", path=self._path)


LMDB = _Lmdb("lmdb", kernels.Framing.SPANS, _recognises, _guess_payloads)
