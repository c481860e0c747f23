"""The work itself, the same in an actor as in the trainer's process. All that it keeps is a cache."""

import functools
import threading
import time
import weakref
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from workers.codecs.cache import DecodedCache
from workers.columns.buffers import Allocate, Block, Recycler
from workers.columns.column import Column
from workers.columns.random import Rows
from workers.common.errors import DataError
from workers.common.limits import Limits
from workers.common.threads import in_threads
from workers.formats import CONTAINERS
from workers.indexing.indexer import Indexer
from workers.io.files import REQUESTS_AT_ONCE
from workers.io.stores.base import Url
from workers.ops.base import Reading, Stage
from workers.ops.concat import Joining
from workers.ops.decode import Picturing
from workers.ops.length import Measuring
from workers.ops.map import Applying
from workers.ops.recipes import (
    Joined,
    Mapped,
    Measured,
    Origin,
    Pictured,
    Selected,
    Zipped,
    keys_below,
    origins_below,
)
from workers.ops.select import Selecting
from workers.ops.timing import Timed
from workers.ops.user_code import Code, UserFunction
from workers.ops.zip import Zipping
from workers.protocol.catalog import Catalog, FileSummary, Index, Opening
from workers.protocol.messages import NO_SPANS, Request, Result, UnknownCatalogError
from workers.protocol.status import Usage
from workers.readers.base import Reader
from workers.readers.files import CatalogFiles
from workers.readers.shard_cache import Claim
from workers.runtime.pins import Leases
from workers.runtime.skip import avoiding, read_skipping
from workers.schema.schema import Schema, Selection

_MOST_FUNCTIONS = 8


class Prepared(NamedTuple):
    stage: Stage
    claims: list[Claim]
    usage: Usage


class Worker:
    """For one thread at a time, except `index`, `prepare` and `drop_idle`."""

    def __init__(self, indexes: Indexer) -> None:
        self.indexes = indexes
        self._readers: dict[str, Reader] = {}
        self._catalogs: dict[str, Catalog] = {}
        self._used_at: dict[str, float] = {}
        self._leases = Leases()
        self._functions: LRUCache[str, UserFunction] = LRUCache(_MOST_FUNCTIONS)
        self._caches: weakref.WeakValueDictionary[str, DecodedCache] = weakref.WeakValueDictionary()
        self._opening_cache = threading.Lock()
        self._scratch = Recycler(Block, keep=8)

    def index(self, paths: list[str], opening: Opening) -> list[FileSummary | DataError]:
        def summary(path: str) -> FileSummary | DataError:
            try:
                return self.indexes.summarise(path, opening)
            except DataError as error:
                return error

        return in_threads(summary, paths, REQUESTS_AT_ONCE if any(isinstance(p, Url) for p in paths) else 1)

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

    def prepare(self, request: Request) -> Prepared:
        """Fetch any shards that a request needs. They stay for as long as the result or a lease does."""
        caches: list[DecodedCache] = []
        usage, lease, started = Usage(), request.lease, time.perf_counter()
        stage = self._stage(Origin(request.catalog_key, request.schema), request, caches, usage)
        near = NO_SPANS if lease is None or lease.spans is None else lease.spans
        claims = stage.claims(request.records.astype(np.int64, copy=False), near)
        if lease and not self._leases.grant(lease, (claims, caches)):
            # Its loader has moved on, and may have let go of the shards that were near.
            claims = [replace(claim, near=[]) for claim in claims]
        elif caches and not lease:
            self._leases.keep_briefly(caches)
        are_ready = [slot.outcome.done() for claim in claims for slot in claim.needed]
        usage.shard_hits, usage.shard_misses = are_ready.count(True), are_ready.count(False)
        for claim in claims:
            claim.fulfil()
        if claims and not lease:
            self._leases.keep_recent(claims)
        usage.charge("read" if usage.shard_misses else "decode", time.perf_counter() - started)
        return Prepared(stage, claims, usage)

    def read(self, request: Request, allocate: Allocate, prepared: Prepared | None = None) -> Result:
        started, prepared = time.perf_counter(), prepared or self.prepare(request)
        read, rows = avoiding(request.crashers, prepared.stage), _rows_of(request)
        result = (
            read_skipping(read, request.schema, rows, allocate) if request.skips_bad else read(rows, allocate)
        )
        result.seconds, result.usage = time.perf_counter() - started, prepared.usage
        return result

    def read_one(self, request: Request) -> dict[str, Column | None]:
        prepared = self.prepare(request)
        return prepared.stage.read_one(_rows_of(request))

    def catalogs_of(self, request: Request) -> list[Catalog]:
        keys = [
            key
            for key in keys_below(Origin(request.catalog_key, request.schema))
            if key not in request.attachments
        ]
        for key in keys:
            self._reader(key)
        return [self._catalogs[key] for key in keys]

    def drop_idle(self, seconds: float) -> None:
        """Close the catalogs unused for that long, since a trainer that dies can't say it has finished."""
        self._leases.drop_expired()
        for key, used_at in list(self._used_at.items()):
            if used_at < time.monotonic() - seconds:
                self._readers.pop(key, None)
                self._catalogs.pop(key, None)
                del self._used_at[key]

    def _stage(self, origin: Origin, request: Request, caches: list[DecodedCache], usage: Usage) -> Stage:
        (key, schema), scratch = origin, self._scratch.allocate
        inners = [self._stage(each, request, caches, usage) for each in origins_below(origin)]
        match recipe := schema.recipe:
            case Zipped():
                return Zipping(
                    list(zip(inners, (names for _, names in recipe.members), strict=True)), recipe.lead
                )
            case Selected():
                return Selecting(inners[0], request.attachments[recipe.picks_key].records)
            case Joined():
                return Timed(Joining(inners, recipe, schema, scratch), "decode", usage)
            case Measured():
                return Measuring(inners[0], recipe, scratch)
            case Pictured():
                cache = self._cache(recipe, request.cache_bytes) if request.cache_bytes else None
                caches += [cache] if cache else []
                return Timed(Picturing(inners[0], recipe, schema, cache, scratch, usage), "pictures", usage)
            case Mapped():
                function = functools.partial(self._function, request.attachments[recipe.code_key])
                return Timed(Applying(inners[0], recipe, schema, function, scratch), "transform", usage)
        return Timed(Reading(request.attachments.get(key) or self._reader(key), schema), "decode", usage)

    def _cache(self, recipe: Pictured, budget: int) -> DecodedCache | None:
        key = f"{recipe.cache_key}-{budget}"
        with self._opening_cache:
            cache = self._caches.get(key) or DecodedCache.open(
                key, recipe.count * len(recipe.pictures), budget
            )
            if cache:
                self._caches[key] = cache
            return cache

    def _function(self, code: Code) -> UserFunction:
        if code.key not in self._functions:
            self._functions[code.key] = UserFunction(code)
        return self._functions[code.key]

    def _reader(self, catalog_key: str) -> Reader:
        reader = self._readers.get(catalog_key)
        if reader is None:
            raise UnknownCatalogError
        self._used_at[catalog_key] = time.monotonic()
        return reader


def _rows_of(request: Request) -> Rows:
    records = request.records.astype(np.int64, copy=False)
    return Rows(records, np.broadcast_to(request.epochs, len(records)), request.seed)
