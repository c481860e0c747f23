"""Runs a native decoder over records, whether their files are mapped or their shards are cached."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from workers.columns.buffers import Memory
from workers.columns.column import Column, Numbers, located
from workers.common.errors import DataError, RowError
from workers.io.content import Content, is_on_disk
from workers.io.folders import sibling
from workers.native import kernels
from workers.orders.layout import Layout
from workers.protocol.catalog import Index
from workers.protocol.status import storage_reads
from workers.readers.files import CatalogFiles, Locate, MappedFiles
from workers.readers.scanning import row_error


class ShardBytes(NamedTuple):
    """Some records' bytes, and an index of them as `FileTable.attach` takes it."""

    data: Memory
    numbers: Numbers

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes + self.data.nbytes * (not is_on_disk(self.data))


class Frames(ABC):
    def __init__(self, files: CatalogFiles, framing: kernels.Framing, locate: Locate) -> None:
        self._files = files
        self._framing = framing
        self._locate = locate

    def decode(self, kernel: kernels.Decoder, records: Numbers, lent: Sequence[Memory]) -> list[Column]:
        """The kernel's columns, then the keys. Raises a RowError for the first damaged record."""
        try:
            return self._decode(kernel, records, lent)
        except kernels.Fault as bad_row:
            raise row_error(bad_row, self._files.catalog.container) from None

    def folder_of(self, record: int) -> str:
        return sibling(self._files.path_of(record), "")

    def place(self, error: RowError, record: int) -> DataError:
        return self._files.place(error, record, self._locate)

    @abstractmethod
    def _decode(self, kernel: kernels.Decoder, records: Numbers, lent: Sequence[Memory]) -> list[Column]: ...


class MappedFrames(Frames):
    def __init__(self, files: CatalogFiles, framing: kernels.Framing, locate: Locate) -> None:
        super().__init__(files, framing, locate)
        table = self._table = kernels.FileTable(framing, len(files.catalog.files))

        def attach(number: int, content: Content, index: Index) -> None:
            table.attach(number, content.whole(), index.numbers)

        self._mapped = MappedFiles(files, attach, table.detach)
        self._is_cold = True

    def _decode(self, kernel: kernels.Decoder, records: Numbers, lent: Sequence[Memory]) -> list[Column]:
        files = self._files.files_of(records)
        with self._mapped.attached(files):
            reads_before, within = storage_reads(), records - self._files.starts[files]
            columns = self._table.decode(kernel, files, within, lent, self._is_cold)
        # Asking for pages ahead takes a system call per record, which pays only if they come from storage.
        self._is_cold = storage_reads() > reads_before
        return [Column(*arrays) for arrays in columns]


class CachedFrames(Frames):
    """`get` gives the shards of some records, by number."""

    def __init__(
        self,
        files: CatalogFiles,
        framing: kernels.Framing,
        locate: Locate,
        layout: Layout,
        get: Callable[[Numbers], dict[int, ShardBytes]],
    ) -> None:
        super().__init__(files, framing, locate)
        self._layout = layout
        self._get = get

    def _decode(self, kernel: kernels.Decoder, records: Numbers, lent: Sequence[Memory]) -> list[Column]:
        shards = self._get(records)
        table, numbers = kernels.FileTable(self._framing, len(shards)), sorted(shards)
        for row, number in enumerate(numbers):
            table.attach(row, *shards[number])
        firsts = self._layout.bounds[numbers]
        rows = located(firsts, records)
        return [Column(*arrays) for arrays in table.decode(kernel, rows, records - firsts[rows], lent, False)]
