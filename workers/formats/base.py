"""The seam for file formats: index a file, and turn record numbers into columns."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

from workers.buffers import Allocate
from workers.columns import Column, Numbers
from workers.errors import DataError, RowError
from workers.files import OpenFile
from workers.messages import Catalog, FileSummary, Piece, Schema, Selection

# The index of an open file; raises if the file is no longer as summarised.
FindIndex: TypeAlias = Callable[[OpenFile, FileSummary], Numbers]


class Reader(Protocol):
    """Reads one catalog's records, numbered through its files. For one thread at a time."""

    def describe(self, selection: Selection) -> Schema:
        """Infer the schema. The result depends on the data and the selection alone."""

    def read(self, schema: Schema, records: Numbers, allocate: Allocate) -> Piece:
        """Decode records in the order given, up to the first bad one, into memory from `allocate`."""

    def read_one(self, schema: Schema, record: int) -> dict[str, Column | None]:
        """Decode one record, with None for a value that is missing and has no default."""

    def blame(self, record: int, problem: str) -> DataError:
        """An error that gives a record's place, made without reading the record."""


def read_up_to_fault(
    decode: Callable[[Numbers], dict[str, Column]],
    records: Numbers,
    place: Callable[[RowError, int], DataError],
) -> Piece:
    """`Reader.read`, from a `decode` that raises for a bad row. `place` is given that row's record number."""
    error = None
    # Each stage reports its own first fault, and a later stage may still find an earlier one.
    while True:
        try:
            return Piece(decode(records), len(records), error)
        except RowError as fault:
            error = place(fault, int(records[fault.row]))
            records = records[: fault.row]


class Container(Protocol):
    @property
    def name(self) -> str: ...

    def recognises(self, file: OpenFile) -> bool: ...

    def index(self, file: OpenFile) -> Numbers:
        """Where each record starts, then the file's size. Raises a DataError if the file is damaged."""

    def reader(self, catalog: Catalog, find_index: FindIndex) -> Reader: ...
