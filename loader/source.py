"""What a dataset's records are: how many, their schema, their fingerprint, and how to ask for them."""

import hashlib
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, TypeAlias

import numpy as np

from loader.pool import LOCAL_INDEXES, InlinePool, Pool
from workers.buffers import fresh
from workers.columns import Column, Numbers
from workers.errors import DataError, UnreadableError
from workers.messages import Catalog, FileSummary, Piece, Request, Schema, Selection

# Starting workers is slow, so a source asks for them only if it has files to scan. None: scan here.
GetPool: TypeAlias = Callable[[], Pool] | None


class Source(Protocol):
    def count(self, get_pool: GetPool = None) -> int: ...

    def schema(self, get_pool: GetPool = None) -> Schema: ...

    def fingerprint(self) -> str:
        """Identifies the records, wherever they lie and whichever fields are read."""

    def open_on(self, pool: Pool) -> None:
        """Ready a pool for this source's requests."""

    def request(self, records: Numbers) -> Request: ...

    def record(self, number: int) -> dict[str, Column | None]:
        """Read in this process."""

    def records(self, numbers: Numbers) -> Piece:
        """Likewise, as a worker would."""


class FileSource:
    """Records numbered through files in order. It holds a count per file, and no offsets."""

    def __init__(self, paths: tuple[str, ...], container: str | None, selection: Selection) -> None:
        self._paths = paths
        self._container = container
        self._selection = selection
        self._catalog: Catalog | None = None
        self._schema: Schema | None = None
        self._is_indexed_here = True
        self._start_local()

    def _start_local(self) -> None:
        self._local = InlinePool()
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_local", "_lock")}
        return state | {"_is_indexed_here": self._catalog is None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_local()

    def __str__(self) -> str:
        others = len(self._paths) - 1
        return repr(self._paths[0]) + (f" and {others:,} more" if others else "")

    def count(self, get_pool: GetPool = None) -> int:
        return self._get_catalog(get_pool).count

    def schema(self, get_pool: GetPool = None) -> Schema:
        if self._schema is None:
            catalog = self._get_catalog(get_pool)
            pool = self._local if get_pool is None or self._is_indexed_here else get_pool()
            with self._lock:
                pool.open(catalog)
                self._schema = pool.describe(catalog.key, self._selection)
        return self._schema

    def fingerprint(self) -> str:
        return self._get_catalog().fingerprint

    def open_on(self, pool: Pool) -> None:
        pool.open(self._get_catalog())

    def request(self, records: Numbers) -> Request:
        catalog = self._get_catalog()
        # Ray sends arguments under 100 KiB inline, which is much cheaper than storing them.
        compact = records.astype(np.uint32) if catalog.count <= 2**32 else records
        return Request(catalog.key, self.schema(), compact)

    def record(self, number: int) -> dict[str, Column | None]:
        catalog, schema = self._get_catalog(), self.schema()
        with self._lock:
            self._local.open(catalog)
            return self._local.worker.read_one(catalog.key, schema, number)

    def records(self, numbers: Numbers) -> Piece:
        catalog, request = self._get_catalog(), self.request(numbers)
        with self._lock:
            self._local.open(catalog)
            return self._local.worker.read(request, fresh)

    def _get_catalog(self, get_pool: GetPool = None) -> Catalog:
        if self._catalog is None:
            found: dict[str, FileSummary] = {}
            for path in self._paths:
                with suppress(UnreadableError):  # the workers may see what this process can't
                    if summary := LOCAL_INDEXES.cached_summary(path, self._container):
                        found[path] = summary
            if unknown := [path for path in dict.fromkeys(self._paths) if path not in found]:
                pool = self._local if get_pool is None else get_pool()
                found.update(zip(unknown, pool.index(unknown, self._container), strict=True))
                self._is_indexed_here = pool is self._local
            files = tuple(found[path] for path in self._paths)
            self._catalog = _catalog_of(files, self._container)
        return self._catalog


def _catalog_of(files: tuple[FileSummary, ...], container: str | None) -> Catalog:
    filled = [file for file in files if file.count]
    for file in filled:
        if file.container != filled[0].container:
            raise DataError(
                f"is a {file.container} file, but {filled[0].path} is {filled[0].container}. A dataset has "
                "one format: leave one kind out with a narrower pattern.",
                path=file.path,
            )
    # Saved states hold this fingerprint, so its recipe never changes.
    identity = b"".join(struct.pack("<QQ", file.count, file.size) + file.digest for file in filled)
    return Catalog(
        files,
        container=filled[0].container if filled else container or "tfrecord",
        count=sum(file.count for file in files),
        fingerprint=hashlib.blake2b(identity, digest_size=16).hexdigest(),
        key=hashlib.blake2b(repr((files, container)).encode(), digest_size=16).hexdigest(),
    )
