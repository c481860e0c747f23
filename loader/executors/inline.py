"""The executor that is the calling thread."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, TypeVar

from loader.executors.base import Executor, Outcomes, Pending, Workers
from workers.columns.buffers import Arena, Block, Recycler, fresh
from workers.common.errors import DataError
from workers.common.limits import Limits
from workers.common.machine import core_count
from workers.common.retry import retrying
from workers.indexing.indexer import Indexer
from workers.io.remote_cache import RemoteCache, caching
from workers.io.stores.base import Url
from workers.io.stores.retry import within
from workers.ops.base import Op
from workers.ops.files import Files
from workers.protocol.catalog import FileSummary, Index, Opening
from workers.protocol.messages import Request, Result, is_unreadable
from workers.runtime.worker import OpenTree, Worker
from workers.schema.schema import Schema

Answer = TypeVar("Answer")

LOCAL_INDEXER = Indexer()

_MOST_INDEXING_THREADS = 16


class InlineExecutor(Executor):
    """Runs the workers' code when a result is asked for. With no timeout, a failed read isn't tried again."""

    def __init__(self, timeout: float = 0.0, disk_cache: RemoteCache | None = None) -> None:
        self._disk_cache = disk_cache
        self._timeout = timeout
        self._retries = 0
        self._worker = Worker(LOCAL_INDEXER)
        self._trees: dict[Op, OpenTree] = {}
        self._memory = Recycler(Block, keep=8)
        self._serials = itertools.count()

    @property
    def workers(self) -> Workers:
        return Workers([], 0, self._retries)

    def index(self, paths: list[str], opening: Opening) -> Outcomes:
        is_remote = any(isinstance(path, Url) for path in paths)
        most = _MOST_INDEXING_THREADS
        threads = ThreadPoolExecutor(most if is_remote else min(core_count(), most))
        try:
            scans = (functools.partial(LOCAL_INDEXER.summarise, path, opening) for path in paths)
            yield from threads.map(self._retrying, scans)  # which release the GIL
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def indexes(self, files: list[FileSummary], limits: Limits) -> Iterator[Index]:
        return (LOCAL_INDEXER.find(file, limits) for file in files)

    def describe(self, files: Files) -> Schema:
        return self._retrying(lambda: self._worker.reader(files.catalog).describe(files.selection))

    def open(self, tree: Op) -> OpenTree:
        if tree not in self._trees:
            self._trees[tree] = OpenTree(self._worker, tree.for_workers(None))
        return self._trees[tree]

    def submit(self, tree: Op, request: Request, capacity: int, parts: int = 1) -> Pending:
        return _Deferred(self._reading(tree, request, capacity))

    def read(self, tree: Op, request: Request) -> Result:
        return self.open(tree).read(request, fresh)

    def _reading(self, tree: Op, request: Request, capacity: int) -> Callable[[], Result]:
        opened, request = self.open(tree), replace(request, serial=next(self._serials))
        return lambda: self._retrying(
            lambda: opened.read(request, Arena(self._memory.lend(capacity)[1]).allocate)
        )

    def _retrying(self, work: Callable[[], Answer]) -> Answer:
        with within(self._timeout), caching(self._disk_cache):
            return retrying(work, self._timeout, is_unreadable, self._count_retry)

    def _count_retry(self) -> None:
        self._retries += 1


def error_at(tree: Op, record: int, field: str, problem: str) -> DataError:
    """An error that names the file of one of a resolved tree's records, and its place there."""
    error = InlineExecutor().open(tree).error_at(record, problem)
    error.field = field
    return error


class _Deferred(NamedTuple):
    read: Callable[[], Result]

    def result(self, stop: threading.Event) -> list[Result]:
        return [self.read()]

    def cancel(self) -> None:
        """Nothing has started."""
