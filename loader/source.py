"""What a dataset's records are: how many, their schema, their fingerprint, and how to ask for them."""

import copy
import hashlib
import struct
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, Protocol, Self, TypeAlias

from loader.pool import LOCAL_INDEXES, InlinePool, Outcomes, Pool
from workers.buffers import fresh
from workers.columns import Column, Numbers
from workers.errors import DataError
from workers.fields import Field
from workers.messages import Catalog, FileSummary, Piece, Request, Schema, Selection, SequenceNames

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
        return self.catalog(get_pool).count

    def schema(self, get_pool: GetPool = None) -> Schema:
        if self._schema is None:
            catalog = self.catalog(get_pool)
            pool = self._local if get_pool is None or self._is_indexed_here else get_pool()
            with self._lock:
                pool.open(catalog)
                self._schema = pool.describe(catalog.key, self._selection)
        return self._schema

    def fingerprint(self) -> str:
        return self.catalog().fingerprint

    def open_on(self, pool: Pool) -> None:
        pool.open(self.catalog())

    def request(self, records: Numbers) -> Request:
        return Request(self.catalog().key, self.schema(), records)

    def record(self, number: int) -> dict[str, Column | None]:
        catalog, schema = self.catalog(), self.schema()
        with self._lock:
            self._local.open(catalog)
            return self._local.worker.read_one(catalog.key, schema, number)

    def records(self, numbers: Numbers) -> Piece:
        catalog, request = self.catalog(), self.request(numbers)
        with self._lock:
            self._local.open(catalog)
            return self._local.worker.read(request, fresh)

    def format(self) -> str:
        """As `format=` would name it."""
        payload = self.schema().payload
        name = "example" if isinstance(payload, SequenceNames) else payload
        return self.catalog().container + (f"/{name}" if isinstance(name, str) else "")

    def with_fields(self, fields: dict[str, Field]) -> Self:
        other = copy.copy(self)
        other._selection, other._schema = replace(self._selection, fields=fields), None
        return other

    def leave_out_bad_files(self, pool: Pool) -> list[DataError]:
        """Index all the files, go on without those that can't be, and give their errors."""
        outcomes = list(self._outcomes(lambda: pool))
        files = tuple(outcome for outcome in outcomes if isinstance(outcome, FileSummary))
        self._catalog = _catalog_of(files, self._container)
        return [outcome for outcome in outcomes if isinstance(outcome, DataError)]

    def catalog(self, get_pool: GetPool = None) -> Catalog:
        if self._catalog is None:
            files = []
            with closing(self._outcomes(get_pool)) as outcomes:
                for outcome in outcomes:
                    if isinstance(outcome, DataError):
                        raise outcome
                    files.append(outcome)
            self._catalog = _catalog_of(tuple(files), self._container)
        return self._catalog

    def _outcomes(self, get_pool: GetPool) -> Outcomes:
        found: dict[str, FileSummary | DataError] = {}
        for path in self._paths:
            with suppress(DataError):  # the pool will say, unless its workers see what this process can't
                if summary := LOCAL_INDEXES.cached_summary(path, self._container):
                    found[path] = summary
        unknown = [path for path in dict.fromkeys(self._paths) if path not in found]
        pool = get_pool() if get_pool and unknown else self._local
        if unknown:
            self._is_indexed_here = pool is self._local
        with closing(pool.index(unknown, self._container)) as scanned:
            for path in self._paths:
                if path not in found:
                    found[path] = next(scanned)
                yield found[path]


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
