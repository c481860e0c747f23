"""The source of a dataset of files: their catalog, schema and fingerprint."""

import copy
import hashlib
import struct
import warnings
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, Self

from loader.datasets.base import GetExecutor, Source
from loader.executors.base import Executor, Outcomes
from loader.executors.inline import LOCAL_INDEXER
from workers import formats
from workers.common.errors import DataError
from workers.common.limits import Limits
from workers.common.threads import in_threads
from workers.formats.arrow_ipc import ARROW
from workers.formats.class_folders import class_names
from workers.formats.parquet import PARQUET
from workers.io.files import current_stamp, open_file
from workers.io.stores.base import Url
from workers.ops.recipes import Origin
from workers.orders.layout import Layout
from workers.protocol.catalog import Catalog, FileSummary, Opening
from workers.schema.field import Field
from workers.schema.schema import Schema, Selection

_LOOKS_AT_ONCE = 32


class FileSource(Source):
    """Records numbered through files in order. It holds a count per shard, and no offsets."""

    def __init__(self, paths: tuple[str, ...], opening: Opening, selection: Selection) -> None:
        super().__init__()
        self._paths = paths
        self._opening = opening
        self._selection = selection
        self._catalog: Catalog | None = None
        self._schema: Schema | None = None
        self._layout: Layout | None = None
        self._is_indexed_here = True

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_is_indexed_here": self._catalog is None, "_layout": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_container" in state:  # pickled before catalogs knew their shards
            opening = Opening(state.pop("_container"), Limits.from_environment())
            state |= dict.fromkeys(("_catalog", "_schema", "_layout")) | {"_opening": opening}
        super().__setstate__(state)

    def __str__(self) -> str:
        others = len(self._paths) - 1
        return repr(self._paths[0]) + (f" and {others:,} more" if others else "")

    def count(self, get_executor: GetExecutor = None) -> int:
        return self.catalog(get_executor).count

    def schema(self, get_executor: GetExecutor = None) -> Schema:
        if self._schema is None:
            catalog = self.catalog(get_executor)
            is_near = self._is_indexed_here and not catalog.is_cached
            executor = self._local if get_executor is None or is_near else get_executor()
            with self._lock:
                executor.open(catalog)
                self._schema = executor.describe(catalog.key, self._selection)
        return self._schema

    def fingerprint(self) -> str:
        return self.catalog().fingerprint

    def layout(self) -> Layout:
        if self._layout is None:
            self._layout = Layout.of_files(self.catalog().files)
        return self._layout

    def classes(self) -> list[str]:
        return class_names(self.catalog()) if formats.is_of_folders(self.catalog().container) else []

    def edition(self) -> str:
        files = self.catalog().files
        stamps = [file.version or isinstance(file.path, Url) or current_stamp(file.path) for file in files]
        return f"{self.catalog().container} {self.fingerprint()} {stamps}"

    def may_be_cached(self) -> bool:
        if self._catalog is not None:
            return self._catalog.is_cached
        if isinstance(self._paths[0], Url):
            return not formats.is_of_folders(self._opening.container)
        with suppress(DataError), open_file(self._paths[0]) as file:
            container, content = formats.identify(file, self._opening)
            return bool(content.compression) or container in (PARQUET, ARROW)
        return False

    def open_on(self, executor: Executor) -> None:
        executor.open(self.catalog())

    def origin(self) -> Origin:
        return Origin(self.catalog().key, self.schema())

    def format(self) -> str:
        """As `format=` would name it."""
        container, payload = self.catalog().container, self.schema().payload
        name = getattr(payload, "format_name", payload)
        return container + (f"/{name}" if isinstance(name, str) and name != container else "")

    def with_fields(self, fields: dict[str, Field]) -> Self:
        other = copy.copy(self)
        other._selection, other._schema = replace(self._selection, fields=fields), None
        return other

    def leave_out_bad_files(self, executor: Executor) -> list[DataError]:
        """Index all the files, go on without those that can't be, and give their errors."""
        outcomes = list(self._outcomes(lambda: executor))
        files = tuple(outcome for outcome in outcomes if isinstance(outcome, FileSummary))
        self._catalog = catalog_of(files, self._opening)
        return [outcome for outcome in outcomes if isinstance(outcome, DataError)]

    def catalog(self, get_executor: GetExecutor = None) -> Catalog:
        if self._catalog is None:
            files = []
            with closing(self._outcomes(get_executor)) as outcomes:
                for outcome in outcomes:
                    if isinstance(outcome, DataError):
                        raise outcome
                    files.append(outcome)
            self._catalog = catalog_of(tuple(files), self._opening)
            if notes := [file.note for file in files if file.note]:
                warnings.warn(
                    notes[0] + f" So it is with {len(notes) - 1:,} more." * (len(notes) > 1), stacklevel=2
                )
        return self._catalog

    def _outcomes(self, get_executor: GetExecutor) -> Outcomes:
        def cached(path: str) -> FileSummary | None:
            with suppress(DataError):  # the executor will say, unless its workers see what this process can't
                return LOCAL_INDEXER.cached_summary(path, self._opening)
            return None

        is_slow = formats.is_of_folders(self._opening.container) or any(
            isinstance(p, Url) for p in self._paths
        )
        summaries = in_threads(cached, self._paths, _LOOKS_AT_ONCE if is_slow else 1)
        found: dict[str, FileSummary | DataError] = {
            summary.path: summary for summary in summaries if summary
        }
        unknown = [path for path in dict.fromkeys(self._paths) if path not in found]
        executor = get_executor() if get_executor and unknown else self._local
        if unknown:
            self._is_indexed_here = executor is self._local
        with closing(executor.index(unknown, self._opening)) as scanned:
            for path in self._paths:
                if path not in found:
                    found[path] = next(scanned)
                yield found[path]


def catalog_of(files: tuple[FileSummary, ...], opening: Opening) -> Catalog:
    filled = [file for file in files if file.count]
    for file in filled:
        if formats.family_of(file.container) != formats.family_of(filled[0].container):
            raise DataError(
                f"is a {file.container} file, but {filled[0].path} is {filled[0].container}. A dataset has "
                "one format: leave one kind out with a narrower pattern.",
                path=file.path,
            )
    # Saved states hold this fingerprint, so its recipe never changes.
    identity = b"".join(struct.pack("<QQ", file.count, file.size) + file.digest for file in filled)
    # Workers keep a catalog with its credentials, so those are part of what tells it from another.
    secrets = {secret for file in files if isinstance(file.path, Url) for secret in file.path.store.secrets}
    credentials = ascii(sorted(secrets)).encode()
    return Catalog(
        files,
        container=next(
            filter(None, (file.container for file in (*filled, *files))), opening.container or "tfrecord"
        ),
        count=sum(file.count for file in files),
        fingerprint=hashlib.blake2b(identity, digest_size=16).hexdigest(),
        key=hashlib.blake2b(ascii((files, opening)).encode() + credentials, digest_size=16).hexdigest(),
        limits=opening.limits,
        is_cached=any(file.is_cached for file in filled),
    )
