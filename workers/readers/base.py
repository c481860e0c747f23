"""The seam for file formats: index a file, and turn record numbers into columns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Column, Numbers
from workers.common.errors import DataError, RowError
from workers.io.content import Content
from workers.protocol.catalog import Index
from workers.protocol.messages import Result
from workers.protocol.results import up_to_error
from workers.readers.files import CatalogFiles
from workers.readers.shard_cache import Claim
from workers.schema.conform import Stored, conform_all, conform_one
from workers.schema.schema import Schema, Selection


class Reader(Protocol):
    """Reads one catalog's records, numbered through its files. For one thread at a time, except `claim`."""

    def describe(self, selection: Selection) -> Schema:
        """Infer the schema. The result depends on the data and the selection alone."""

    def claim(self, schema: Schema, records: Numbers, near: Numbers) -> Claim | None:
        """On the records' shards, and those of the spans `near`. None if it holds no shards."""

    def read(self, schema: Schema, records: Numbers, allocate: Allocate) -> Result:
        """Decode records in the order given, up to the first bad one, into memory from `allocate`."""

    def read_one(self, schema: Schema, record: int) -> dict[str, Column | None]:
        """Decode one record, with None for a value that is missing and has no default."""

    def error_at(self, record: int, problem: str) -> DataError:
        """An error that gives a record's place, made without reading the record."""


class ConformingReader(ABC):
    """A `Reader`, from a way to get values as they are stored."""

    @abstractmethod
    def stored(self, schema: Schema, records: Numbers, allocate: Allocate) -> Mapping[str, Stored]:
        """By source name. Raises a RowError for a bad row."""

    @abstractmethod
    def place(self, bad_row: RowError, record: int) -> DataError:
        """The error as users see it, given the number of the record in its row."""

    def claim(self, schema: Schema, records: Numbers, near: Numbers) -> Claim | None:
        return None

    def read(self, schema: Schema, records: Numbers, allocate: Allocate) -> Result:
        def make(count: int) -> dict[str, Column]:
            return conform_all(self.stored(schema, records[:count], allocate), schema.fields, allocate)

        return up_to_error(make, len(records), lambda bad_row: self.place(bad_row, int(records[bad_row.row])))

    def read_one(self, schema: Schema, record: int) -> dict[str, Column | None]:
        try:
            return conform_one(self.stored(schema, np.array([record], np.int64), fresh), schema.fields)
        except RowError as bad_row:
            raise self.place(bad_row, record) from None

    def error_at(self, record: int, problem: str) -> DataError:
        return self.place(RowError(0, problem), record)


class Container(Protocol):
    @property
    def name(self) -> str: ...

    def recognises(self, content: Content) -> bool: ...

    def index(self, content: Content) -> Index:
        """Raises a DataError if the file is damaged."""

    def reader(self, files: CatalogFiles) -> Reader: ...
