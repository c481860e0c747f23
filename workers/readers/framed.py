"""Containers that are a run of framed payloads, read with any decoder."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from workers.columns.buffers import Allocate, Memory, OverBudget, budget_of, fresh
from workers.columns.column import Column, Numbers, located
from workers.common.errors import DataError, RowError
from workers.decoders import decoder_of
from workers.decoders.plain import RAW
from workers.io.content import Content, is_on_disk
from workers.native import kernels
from workers.orders.layout import cut
from workers.protocol.catalog import Index
from workers.readers.base import Reader
from workers.readers.file_shards import FileShards
from workers.readers.file_table import FileTable
from workers.readers.files import CatalogFiles
from workers.readers.sampling import Sample, describe
from workers.readers.scanning import check_record_sizes, row_error, scan
from workers.readers.shard_cache import Pin
from workers.schema.conform import MissingValueError, Stored
from workers.schema.schema import Schema, Selection


class ShardBytes(NamedTuple):
    """Some records' bytes, and an index of them as `FileTable.attach` takes it."""

    data: Memory
    numbers: Numbers

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes + self.data.nbytes * (not is_on_disk(self.data))


_Shards: TypeAlias = dict[int, ShardBytes]  # by number


@dataclass(frozen=True)
class FramedContainer:
    """`guess_payloads` names the decoders that could fit some payloads; more than one is ambiguous.

    Its index has where each record starts, then where the last ends.
    """

    name: str
    framing: kernels.Framing
    recognises: Callable[[Content], bool]
    guess_payloads: Callable[[list[bytes]], list[str]]
    advice_on_missing: ClassVar[str] = ""  # besides giving a default
    takes_payloads: ClassVar[bool] = True  # of the user's choice
    has_offsets: ClassVar[bool] = True  # so a record can be read from its file with nothing but two of them

    def index(self, content: Content) -> Index:
        return index_of_frames(scan(content, self.framing, self.name), content)

    def load(self, content: Content, index: Index, records: range, wanted: None) -> ShardBytes:
        offsets = index.numbers[records.start : records.stop + 1]
        start, stop = int(offsets[0]), int(offsets[-1])
        is_all = content.compression and len(records) == index.count
        data = content.whole()[start:stop] if is_all else content.read(start, stop)
        return ShardBytes(data, offsets - start)

    def mapped(self, content: Content, index: Index) -> Memory:
        """What the index's offsets point into."""
        return content.whole()

    def locate(self, index: Index, record: int) -> tuple[int | None, int | None]:
        return int(index.numbers[record]), None

    def reader(self, files: CatalogFiles) -> Reader:
        return FramedReader(self, files)


def index_of_frames(offsets: Numbers, content: Content) -> Index:
    return Index(offsets, cut(offsets), largest=check_record_sizes(content, np.diff(offsets), offsets))


class FramedReader(Reader):
    """Runs a native decoder over records, whether their files are mapped or their shards are cached."""

    def __init__(self, container: FramedContainer, files: CatalogFiles) -> None:
        self._container = container
        self._files = files
        self._decodings: weakref.WeakKeyDictionary[Schema, _Decoding] = weakref.WeakKeyDictionary()
        self._shards = FileShards(files, container.load) if files.catalog.is_cached else None
        self._table = FileTable(files, container.framing, None if container.has_offsets else container.mapped)

    def describe(self, selection: Selection) -> Schema:
        records, shards = self._shards.sample(None) if self._shards else (self._files.to_sample(), None)
        sample = Sample(self._files, records, functools.partial(self._decode, shards=shards), self.place)
        return describe(sample, selection, self._container.guess_payloads)

    def pin(self, schema: Schema, records: Numbers, upcoming: Numbers) -> list[Pin]:
        self._table.read_ahead.ask(upcoming)
        return [self._shards.pin(records, upcoming, None)] if self._shards else []

    def stored(self, schema: Schema, records: Numbers, allocate: Allocate) -> dict[str, Stored]:
        if schema not in self._decodings:
            self._decodings[schema] = _Decoding(schema)
        decoding = self._decodings[schema]
        lent = decoding.lend(len(records), allocate)
        shards = self._shards.get(records, None) if self._shards else None
        budget, lent_bytes = budget_of(allocate), sum(map(len, lent))
        most_bytes = lent_bytes + budget.most - budget.spent  # since what outgrows its loan goes to the heap
        try:
            columns = self._decode(decoding.program.kernel, records, lent, shards, most_bytes)
        except OverflowError:
            raise OverBudget from None
        budget.spend(max(sum(column.values.nbytes for column in columns) - lent_bytes, 0))
        decoding.measure(columns, len(records))
        return decoding.program.extract(columns, lambda row: self._files.folder_of(records[row]))

    def payloads(self, records: Numbers) -> Column:
        shards = self._shards.get(records, None) if self._shards else None
        return self._decode(RAW.kernel, records, [fresh(0)] * 2, shards)[0]

    def place(self, bad_row: RowError, record: int) -> DataError:
        if isinstance(bad_row, MissingValueError):
            bad_row = RowError(
                bad_row.row, bad_row.problem + self._container.advice_on_missing, bad_row.field
            )
        return self._files.place(bad_row, record, self._container.locate)

    def _decode(
        self,
        kernel: kernels.Decoder,
        records: Numbers,
        lent: Sequence[Memory],
        shards: _Shards | None,
        most_bytes: float = math.inf,
    ) -> list[Column]:
        """The kernel's columns, then the keys. Raises a RowError for the first damaged record."""
        try:
            if shards is None:
                return self._decode_mapped(kernel, records, lent, most_bytes)
            return self._decode_cached(kernel, records, lent, shards, most_bytes)
        except kernels.Fault as error:
            raise row_error(error, self._files.catalog.container) from None

    def _decode_mapped(
        self, kernel: kernels.Decoder, records: Numbers, lent: Sequence[Memory], most_bytes: float
    ) -> list[Column]:
        asks_for_pages = self._table.read_ahead.needs_small_reads
        columns = self._table.read(
            records, lambda table, *rows: table.decode(kernel, *rows, lent, asks_for_pages, most_bytes)
        )
        return [Column(*arrays) for arrays in columns]

    def _decode_cached(
        self,
        kernel: kernels.Decoder,
        records: Numbers,
        lent: Sequence[Memory],
        shards: _Shards,
        most_bytes: float,
    ) -> list[Column]:
        assert self._shards is not None
        table, numbers = kernels.FileTable(self._container.framing, len(shards)), sorted(shards)
        for row, number in enumerate(numbers):
            table.attach(row, *shards[number])
        firsts = self._shards.layout.bounds[numbers]
        rows = located(firsts, records)
        columns = table.decode(kernel, rows, records - firsts[rows], lent, False, most_bytes)
        return [Column(*arrays) for arrays in columns]


class _Decoding:
    """A schema's program, and how much memory its values took last time."""

    def __init__(self, schema: Schema) -> None:
        types = {spec.source: spec.stored for spec in schema.fields}
        self.program = decoder_of(schema.payload).program(types, schema.takes_all)
        # Values that will be cast are decoded to the heap: only their cast form is shipped.
        shipped = {spec.source for spec in schema.fields if not spec.is_cast}
        numbers = [number for source, number in self.program.value_columns.items() if source in shipped]
        self._row_bytes = dict.fromkeys(numbers, 0.0)
        self._nothing_lent = [fresh(0)] * (len(self.program.kernel.widths) + 1)

    def lend(self, rows: int, allocate: Allocate) -> list[Memory]:
        """Memory for each of the kernel's columns."""
        lent = list(self._nothing_lent)
        for number, row_bytes in self._row_bytes.items():
            # Too little costs a copy, while pages that stay untouched cost nothing.
            lent[number] = allocate(int(1.125 * row_bytes * rows))
        return lent

    def measure(self, columns: list[Column], rows: int) -> None:
        if rows:
            self._row_bytes = {n: columns[n].values.nbytes / rows for n in self._row_bytes}
