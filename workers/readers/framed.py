"""Containers that are a run of framed payloads, read with any decoder."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Numbers
from workers.common.errors import DataError, RowError
from workers.decoders import decoder_of
from workers.decoders.base import Program
from workers.io.content import Content
from workers.native import kernels
from workers.orders.layout import cut
from workers.protocol.catalog import Index
from workers.readers.base import Reader
from workers.readers.files import CatalogFiles
from workers.readers.frames import CachedFrames, Frames, MappedFrames, ShardBytes
from workers.readers.sampling import describe
from workers.readers.scanning import check_record_sizes, scan
from workers.readers.shard_cache import Pin, ShardCache
from workers.schema.conform import Stored
from workers.schema.infer import spread
from workers.schema.schema import Schema, Selection


@dataclass(frozen=True)
class FramedContainer:
    """`guess_payloads` names the decoders that could fit some payloads; more than one is ambiguous.

    Its index has where each record starts, then where the last ends.
    """

    name: str
    framing: kernels.Framing
    recognises: Callable[[Content], bool]
    guess_payloads: Callable[[list[bytes]], list[str]]

    def index(self, content: Content) -> Index:
        return index_of_frames(scan(content, self.framing, self.name), content)

    def load(self, content: Content, index: Index, records: range, wanted: None) -> ShardBytes:
        offsets = index.numbers[records.start : records.stop + 1]
        start, stop = int(offsets[0]), int(offsets[-1])
        is_all = content.compression and len(records) == index.count
        return ShardBytes(
            content.whole()[start:stop] if is_all else content.read(start, stop), offsets - start
        )

    def locate(self, index: Index, record: int) -> tuple[int | None, int | None]:
        return int(index.numbers[record]), None

    def reader(self, files: CatalogFiles) -> Reader:
        return FramedReader(self, files)


def index_of_frames(offsets: Numbers, content: Content) -> Index:
    return Index(offsets, cut(offsets), largest=check_record_sizes(content, np.diff(offsets), offsets))


class FramedReader(Reader):
    def __init__(self, container: FramedContainer, files: CatalogFiles) -> None:
        self._container = container
        self._files = files
        self._catalog = files.catalog
        self._decodings: weakref.WeakKeyDictionary[Schema, _Decoding] = weakref.WeakKeyDictionary()
        self._shards = shards = ShardCache(files, container.load) if files.catalog.is_cached else None
        self._frames = (
            self._cached_frames(shards, lambda records: shards.get(records, None))
            if shards
            else MappedFrames(files, container.framing, container.locate)
        )

    def describe(self, selection: Selection) -> Schema:
        catalog, frames = self._catalog, self._frames
        if self._shards:
            records, sampled = self._shards.sample(None)
            frames = self._cached_frames(self._shards, lambda _: sampled)
        else:
            records = spread(catalog.count, sum(file.size for file in catalog.files))
        return describe(catalog, frames, records, selection, self._container.guess_payloads)

    def pin(self, schema: Schema, records: Numbers, upcoming: Numbers) -> list[Pin]:
        return [self._shards.pin(records, upcoming, None)] if self._shards else []

    def stored(self, schema: Schema, records: Numbers, allocate: Allocate) -> dict[str, Stored]:
        if schema not in self._decodings:
            self._decodings[schema] = _Decoding(schema)
        return self._decodings[schema].run(self._frames, records, allocate)

    def place(self, bad_row: RowError, record: int) -> DataError:
        return self._frames.place(bad_row, record)

    def _cached_frames(
        self, shards: ShardCache[ShardBytes], get: Callable[[Numbers], dict[int, ShardBytes]]
    ) -> Frames:
        return CachedFrames(self._files, self._container.framing, self._container.locate, shards.layout, get)


class _Decoding:
    """A schema's program, and how much memory its values took last time."""

    def __init__(self, schema: Schema) -> None:
        types = {spec.source: spec.stored for spec in schema.fields}
        self._program: Program = decoder_of(schema.payload).program(types, schema.takes_all)
        # Values that will be cast are decoded to the heap: only their cast form is shipped.
        shipped = {spec.source for spec in schema.fields if not spec.is_cast}
        self._row_bytes = {
            number: 0.0 for source, number in self._program.value_columns.items() if source in shipped
        }
        self._nothing_lent = [fresh(0)] * (len(self._program.kernel.widths) + 1)

    def run(self, files: Frames, records: Numbers, allocate: Allocate) -> dict[str, Stored]:
        lent = list(self._nothing_lent)
        for number, row_bytes in self._row_bytes.items():
            # Too little costs a copy, while pages that stay untouched cost nothing.
            lent[number] = allocate(int(1.125 * row_bytes * len(records)))
        columns = files.decode(self._program.kernel, records, lent)
        if len(records):
            self._row_bytes = {n: columns[n].values.nbytes / len(records) for n in self._row_bytes}
        return self._program.extract(columns, lambda row: files.folder_of(records[row]))
