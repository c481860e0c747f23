"""The work itself, the same in an actor as in the trainer's process. All that it keeps is a cache."""

import time

import numpy as np

from workers.buffers import Allocate
from workers.columns import Column, Numbers
from workers.errors import DataError
from workers.files import open_file
from workers.formats import CONTAINERS
from workers.formats.base import Reader
from workers.indexes import Indexes
from workers.messages import Catalog, FileSummary, Piece, Request, Schema, Selection, UnknownCatalogError
from workers.skipping import avoiding, read_skipping


class Worker:
    """For one thread at a time, except `index` and `drop_idle`."""

    def __init__(self, indexes: Indexes) -> None:
        self.indexes = indexes
        self._readers: dict[str, Reader] = {}
        self._catalogs: dict[str, Catalog] = {}
        self._used_at: dict[str, float] = {}

    def index(self, paths: list[str], container: str | None) -> list[FileSummary | DataError]:
        results: list[FileSummary | DataError] = []
        for path in paths:
            try:
                results.append(self.indexes.summarise(path, container))
            except DataError as error:
                results.append(error)
        return results

    def export_indexes(self, files: list[FileSummary]) -> list[Numbers]:
        exported = []
        for summary in files:
            with open_file(summary.path) as file:
                exported.append(self.indexes.offsets(file, summary))
        return exported

    def adopt_indexes(self, files: list[FileSummary], indexes: list[Numbers]) -> None:
        for summary, offsets in zip(files, indexes, strict=True):
            self.indexes.adopt(summary, offsets)

    def unindexed(self, catalog: Catalog) -> list[int]:
        """The numbers of the files that this worker would have to scan before reading."""
        if catalog.key in self._readers:
            return []
        return [
            number
            for number, file in enumerate(catalog.files)
            if self.indexes.cached_summary(file.path, file.container) is None
        ]

    def open(self, catalog: Catalog) -> None:
        self._used_at[catalog.key] = time.monotonic()
        if catalog.key not in self._readers:
            self._catalogs[catalog.key] = catalog
            self._readers[catalog.key] = CONTAINERS[catalog.container].reader(catalog, self.indexes.offsets)

    def describe(self, catalog_key: str, selection: Selection) -> Schema:
        return self._reader(catalog_key).describe(selection)

    def read(self, request: Request, allocate: Allocate) -> Piece:
        started = time.perf_counter()
        records = request.records.astype(np.int64, copy=False)
        read = avoiding(request.crashers, request.arrays or self._reader(request.catalog_key))
        if request.skips_bad:
            piece = read_skipping(read, request.schema, records, allocate)
        else:
            piece = read(request.schema, records, allocate)
        piece.seconds = time.perf_counter() - started
        return piece

    def read_one(self, catalog_key: str, schema: Schema, record: int) -> dict[str, Column | None]:
        return self._reader(catalog_key).read_one(schema, record)

    def catalog(self, key: str) -> Catalog:
        self._reader(key)
        return self._catalogs[key]

    def drop_idle(self, seconds: float) -> None:
        """Close the catalogs unused for that long, since a trainer that dies can't say it has finished."""
        for key, used_at in list(self._used_at.items()):
            if used_at < time.monotonic() - seconds:
                self._readers.pop(key, None)
                self._catalogs.pop(key, None)
                del self._used_at[key]

    def _reader(self, catalog_key: str) -> Reader:
        reader = self._readers.get(catalog_key)
        if reader is None:
            raise UnknownCatalogError
        self._used_at[catalog_key] = time.monotonic()
        return reader
