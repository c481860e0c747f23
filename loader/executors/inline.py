"""The executor that is the trainer itself."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from loader.executors.base import Holding, Outcomes, Pending
from workers.columns.buffers import Arena, Block, Recycler
from workers.common.machine import core_count
from workers.common.retry import retrying
from workers.indexing.indexer import Indexer
from workers.io.stores.base import Url
from workers.io.stores.retry import within
from workers.protocol.catalog import Catalog, Opening
from workers.protocol.messages import NO_SPANS, Lease, Request, Result, is_unreadable
from workers.runtime.worker import Worker
from workers.schema.schema import Schema, Selection

Answer = TypeVar("Answer")

LOCAL_INDEXER = Indexer()


class InlineExecutor:
    """Runs the workers' code in the calling thread, when the result is asked for."""

    size = 0

    def __init__(self, timeout: float = 0.0) -> None:
        self.retries = 0
        self.worker_names: list[str] = []
        self._timeout = timeout
        self.worker = Worker(LOCAL_INDEXER)
        self._memory = Recycler(Block, keep=8)

    def index(self, paths: list[str], opening: Opening) -> Outcomes:
        is_remote = any(isinstance(path, Url) for path in paths)
        threads = ThreadPoolExecutor(16 if is_remote else min(core_count(), 16))  # scans release the GIL
        try:
            yield from threads.map(
                lambda path: self._retrying(lambda: self.worker.index([path], opening)[0]), paths
            )
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def open(self, catalog: Catalog) -> None:
        self.worker.open(catalog)

    def await_all(self) -> None:
        """The only worker opened it at once."""

    def describe(self, catalog_key: str, selection: Selection) -> Schema:
        return self._retrying(lambda: self.worker.describe(catalog_key, selection))

    def submit(self, request: Request, capacity: int, parts: int, holding: Holding | None) -> Pending:
        if holding or request.cache_bytes:
            request = replace(
                request, lease=Lease(request.schema.key, 0, holding.near if holding else NO_SPANS)
            )

        def read() -> Result:
            return self.worker.read(request, Arena(self._memory.lend(capacity)[1]).allocate)

        return _Deferred(lambda: self._retrying(read))

    def _retrying(self, work: Callable[[], Answer]) -> Answer:
        with within(self._timeout):
            return retrying(work, self._timeout, is_unreadable, self._count_retry)

    def _count_retry(self) -> None:
        self.retries += 1


class _Deferred:
    def __init__(self, read: Callable[[], Result]) -> None:
        self._read = read

    def result(self, stop: threading.Event) -> list[Result]:
        return [self._read()]

    def cancel(self) -> None:
        """Nothing has started."""
