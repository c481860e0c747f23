"""The work itself, the same in an actor as in the trainer's process. All that it keeps is a cache."""

import time

import numpy as np

from workers.background import side_by_side
from workers.buffers import Allocate
from workers.columns import Column
from workers.errors import DataError
from workers.files import REQUESTS_AT_ONCE
from workers.formats import CONTAINERS
from workers.formats.base import Reader
from workers.formats.catalog_files import CatalogFiles
from workers.formats.held_shards import Claim
from workers.indexes import Indexes
from workers.leases import Leases
from workers.limits import Limits
from workers.messages import (
    NO_CATALOG,
    Catalog,
    FileSummary,
    Index,
    Opening,
    Piece,
    Request,
    Schema,
    Selection,
    UnknownCatalogError,
)
from workers.skipping import avoiding, read_skipping
from workers.stores.base import Url


class Worker:
    """For one thread at a time, except `index`, `claim` and `drop_idle`."""

    def __init__(self, indexes: Indexes) -> None:
        self.indexes = indexes
        self._readers: dict[str, Reader] = {}
        self._catalogs: dict[str, Catalog] = {}
        self._used_at: dict[str, float] = {}
        self._leases = Leases()

    def index(self, paths: list[str], opening: Opening) -> list[FileSummary | DataError]:
        def summary(path: str) -> FileSummary | DataError:
            try:
                return self.indexes.summarise(path, opening)
            except DataError as error:
                return error

        return side_by_side(summary, paths, REQUESTS_AT_ONCE if any(isinstance(p, Url) for p in paths) else 1)

    def export_indexes(self, files: list[FileSummary], limits: Limits) -> list[Index]:
        return [self.indexes.find(summary, limits) for summary in files]

    def adopt_indexes(self, files: list[FileSummary], indexes: list[Index]) -> None:
        for summary, index in zip(files, indexes, strict=True):
            self.indexes.adopt(summary, index)

    def unindexed(self, catalog: Catalog) -> list[int]:
        """The numbers of the files that this worker would have to scan before reading."""
        if catalog.key in self._readers:
            return []
        files = enumerate(catalog.files)
        return [number for number, file in files if file.count and not self.indexes.has(file, catalog.limits)]

    def open(self, catalog: Catalog) -> None:
        self._used_at[catalog.key] = time.monotonic()
        if catalog.key not in self._readers:
            files = CatalogFiles(catalog, self.indexes.find)
            self._catalogs[catalog.key] = catalog
            self._readers[catalog.key] = CONTAINERS[catalog.container].reader(files)

    def describe(self, catalog_key: str, selection: Selection) -> Schema:
        return self._reader(catalog_key).describe(selection)

    def claim(self, request: Request) -> Claim | None:
        """Fetch any shards that a request needs, which stay for as long as the result or a lease does."""
        if request.catalog_key == NO_CATALOG:
            return None
        lease, records = request.lease, request.records.astype(np.int64, copy=False)
        near = lease.shards if lease else records[:0]
        claim = self._reader(request.catalog_key).claim(request.schema, records, near)
        if claim:
            if lease:
                self._leases.grant(lease, request.catalog_key, claim)
            claim.fulfil()
            if not lease:
                self._leases.keep_recent(claim)
        return claim

    def read(self, request: Request, allocate: Allocate, claim: Claim | None = None) -> Piece:
        """`claim` is the request's, if that has been made already."""
        started, claim = time.perf_counter(), claim or self.claim(request)
        records = request.records.astype(np.int64, copy=False)
        read = avoiding(request.crashers, request.arrays or self._reader(request.catalog_key))
        if request.skips_bad:
            piece = read_skipping(read, request.schema, records, allocate)
        else:
            piece = read(request.schema, records, allocate)
        piece.seconds = time.perf_counter() - started
        return piece

    def read_one(self, catalog_key: str, schema: Schema, record: int) -> dict[str, Column | None]:
        self.claim(Request(catalog_key, schema, np.array([record])))
        return self._reader(catalog_key).read_one(schema, record)

    def catalog(self, key: str) -> Catalog:
        self._reader(key)
        return self._catalogs[key]

    def drop_idle(self, seconds: float) -> None:
        """Close the catalogs unused for that long, since a trainer that dies can't say it has finished."""
        self._leases.drop_expired()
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
