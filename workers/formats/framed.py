"""Containers that are a run of framed payloads, read with any decoder."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from workers.buffers import Allocate, fresh
from workers.columns import Column, Numbers
from workers.conform import Stored, conform_all, conform_one
from workers.decoders import decoder_of
from workers.decoders.base import Program
from workers.errors import DataError, RowError
from workers.files import OpenFile
from workers.formats.base import FindIndex, Reader, read_up_to_fault
from workers.formats.faults import scan_error
from workers.formats.mapped_files import MappedFiles
from workers.formats.sampling import describe
from workers.messages import Catalog, Piece, Schema, Selection
from workers.native import kernels

_MOST_SCHEMAS = 16


@dataclass(frozen=True)
class FramedContainer:
    """`guess_payloads` names the decoders that could fit some payloads; more than one is ambiguous."""

    name: str
    framing: kernels.Framing
    recognises: Callable[[OpenFile], bool]
    guess_payloads: Callable[[list[bytes]], list[str]]

    def index(self, file: OpenFile) -> Numbers:
        try:
            return kernels.scan_frames(self.framing, file.map())
        except kernels.Fault as fault:
            raise scan_error(fault, file, self.name) from None

    def reader(self, catalog: Catalog, find_index: FindIndex) -> Reader:
        return FramedReader(self, catalog, find_index)


class FramedReader:
    def __init__(self, container: FramedContainer, catalog: Catalog, find_index: FindIndex) -> None:
        self._container = container
        self._catalog = catalog
        self._files = MappedFiles(catalog, container.framing, find_index)
        self._decodings: dict[str, _Decoding] = {}

    def describe(self, selection: Selection) -> Schema:
        return describe(self._catalog, self._files, selection, self._container.guess_payloads)

    def read(self, schema: Schema, records: Numbers, allocate: Allocate) -> Piece:
        def decode(rows: Numbers) -> dict[str, Column]:
            return conform_all(
                self._decoding(schema).run(self._files, rows, allocate), schema.fields, allocate
            )

        return read_up_to_fault(decode, records, self._files.place)

    def read_one(self, schema: Schema, record: int) -> dict[str, Column | None]:
        try:
            stored = self._decoding(schema).run(self._files, np.array([record], np.int64), fresh)
            return conform_one(stored, schema.fields)
        except RowError as fault:
            raise self._files.place(fault, record) from None

    def blame(self, record: int, problem: str) -> DataError:
        return self._files.place(RowError(0, problem), record)

    def _decoding(self, schema: Schema) -> "_Decoding":
        if schema.key not in self._decodings:
            if len(self._decodings) == _MOST_SCHEMAS:
                del self._decodings[next(iter(self._decodings))]
            self._decodings[schema.key] = _Decoding(schema)
        return self._decodings[schema.key]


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

    def run(self, files: MappedFiles, records: Numbers, allocate: Allocate) -> dict[str, Stored]:
        lent = list(self._nothing_lent)
        for number, row_bytes in self._row_bytes.items():
            # Too little costs a copy, while pages that stay untouched cost nothing.
            lent[number] = allocate(int(1.125 * row_bytes * len(records)))
        columns = files.decode(self._program.kernel, records, lent)
        if len(records):
            self._row_bytes = {n: columns[n].values.nbytes / len(records) for n in self._row_bytes}
        return self._program.extract(columns, lambda row: files.folder_of(records[row]))
