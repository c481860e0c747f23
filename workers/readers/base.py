"""The seam for file formats: index a file, and turn record numbers into columns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol

from workers.columns.buffers import Allocate
from workers.columns.column import Column, Numbers
from workers.common.errors import DataError, RowError
from workers.io.content import Content
from workers.protocol.catalog import Index
from workers.protocol.location import Location, location_in
from workers.protocol.messages import Result
from workers.protocol.results import up_to_error
from workers.readers.files import CatalogFiles
from workers.readers.shard_cache import Pin
from workers.schema.conform import Stored, conform_all, conform_one
from workers.schema.schema import Schema, Selection


class Reader(ABC):
    """Reads one catalog's records, numbered through its files. For any number of threads."""

    @abstractmethod
    def describe(self, selection: Selection) -> Schema:
        """Infer the schema. The result depends on the data and the selection alone."""

    @abstractmethod
    def stored(self, schema: Schema, records: Numbers, allocate: Allocate) -> Mapping[str, Stored]:
        """The records' values as they are stored, by source name. Raises a RowError for a bad row."""

    @abstractmethod
    def place(self, bad_row: RowError, record: int) -> DataError:
        """The error as users see it, given the number of the record in its row. It reads no record."""

    def locate(self, record: int) -> list[Location]:
        """Of the stored records that it is made of."""
        return [location_in(self.place(RowError(0, ""), record))]

    def pin(self, schema: Schema, records: Numbers, upcoming: Numbers) -> list[Pin]:
        """On the records' shards and those of the `upcoming` spans, if it caches shards."""
        return []

    def read(self, schema: Schema, records: Numbers, allocate: Allocate, allows_missing: bool) -> Result:
        """Decode records in the order given, up to the first bad one, into memory from `allocate`."""

        def make(count: int) -> dict[str, Column]:
            conform = conform_one if allows_missing and count else conform_all
            return conform(self.stored(schema, records[:count], allocate), schema.fields, allocate)

        return up_to_error(make, len(records), lambda bad_row: self.place(bad_row, int(records[bad_row.row])))


class Container(Protocol):
    @property
    def name(self) -> str: ...

    def recognises(self, content: Content) -> bool: ...

    def index(self, content: Content) -> Index:
        """Raises a DataError if the file is damaged."""

    def reader(self, files: CatalogFiles) -> Reader: ...
