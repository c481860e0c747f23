"""A worker as a Ray actor."""

import contextvars
import functools
import os
import pickle
import threading
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import ray
from cachetools import LRUCache
from ray.util.metrics import Counter

from workers.columns.buffers import Arena, Block, Recycler
from workers.common.errors import DataError, LoaderError, WorkerError
from workers.common.limits import Limits
from workers.common.version import require_version
from workers.indexing.indexer import Indexer
from workers.io.stores.retry import within
from workers.protocol.catalog import Catalog, FileSummary, Index, Opening
from workers.protocol.messages import Greeting, Request, UnknownCatalogError
from workers.protocol.shared_memory import BorrowedBuffers, BufferAddress
from workers.protocol.status import Location, Status, Usage
from workers.protocol.transfer import SentResult
from workers.runtime.isolate import read_isolated
from workers.runtime.metrics import Exporter
from workers.runtime.scheduler import Scheduler, long_activity
from workers.runtime.worker import Prepared, Worker
from workers.schema.schema import Schema, Selection

# Workers reserve no CPUs unless a service says so, and so start even where trainers hold them all. Only
# the executor retries a call, since only it knows that the lent shared buffer must not be used again.
OPTIONS: dict[str, Any] = {
    "num_cpus": 0,
    "max_restarts": -1,
    "max_task_retries": 0,
    "enable_task_events": False,
    "max_concurrency": 64,  # the calls among which turns are fair; more wait their turn to be one of them
    "concurrency_groups": {"status": 1},
}

_MOST_SCHEMAS = 16
_TIDY_SECONDS = 0.5
_IDLE_CATALOG_SECONDS = 600.0


class Actor:
    """Ray's threads only wait here. The work is done in one thread, in the order that `Scheduler` chooses."""

    def __init__(self) -> None:
        self._worker = Worker(Indexer())
        self._segments = BorrowedBuffers()
        self._scratch = Recycler(Block, keep=4)
        self._scheduler = Scheduler()
        self._schemas: LRUCache[tuple[str, bytes], Schema] = LRUCache(_MOST_SCHEMAS)
        self._where = Location(ray.get_runtime_context().get_node_id(), os.uname().nodename, os.getpid())
        self._usage = Usage()
        self._exporter = Exporter(
            Counter, "worker", worker=ray.get_runtime_context().get_actor_name() or str(self._where)
        )
        self._returned = threading.local()
        threading.Thread(target=self._tidy, name="shardloader-tidy", daemon=True).start()

    def call(self, version: str, message: bytes, *shared: Any) -> Any:
        """Run one of the methods below. Errors return as values, so they reach users unwrapped.

        `shared` are a request's attachments, which come through the object store.
        """
        # Ray sends a reply after this returns, so its cost shows only at the same thread's next call.
        sending = time.thread_time() - getattr(self._returned, "at", time.thread_time())
        try:
            require_version(version)
            caller, timeout, method, arguments = pickle.loads(message)
            with within(timeout):
                if method == "hold":
                    self._worker.prepare(arguments[0].with_attachments(shared))
                    return None
                if method == "read":
                    arguments = (max(sending, 0.0), *self._prepared(shared, *arguments))
                work = functools.partial(getattr(self, f"_{method}"), *arguments)
                return self._scheduler.take(
                    caller, method, functools.partial(contextvars.copy_context().run, work)
                )
        except (LoaderError, UnknownCatalogError) as error:
            return error.with_traceback(None)
        except Exception:
            return WorkerError(f"A worker on host {self._where.host} failed:\n{traceback.format_exc()}")
        finally:
            self._returned.at = time.thread_time()

    @ray.method(concurrency_group="status")
    def status(self, version: str) -> Status | WorkerError:
        try:
            require_version(version)
        except WorkerError as error:
            return error
        scheduler = self._scheduler
        self._exporter.export(asdict(self._usage) | {"calls": scheduler.finished})
        return Status(
            self._where, scheduler.finished, scheduler.waiting, long_activity(scheduler), self._usage
        )

    def _greet(self, catalogs: tuple[Catalog, ...], may_scan: bool) -> Greeting:
        unindexed = [[] if may_scan else self._worker.unindexed(catalog) for catalog in catalogs]
        for catalog in () if any(unindexed) else catalogs:
            self._worker.open(catalog)
        return Greeting(self._where, unindexed)

    def _index(self, paths: list[str], opening: Opening) -> list[FileSummary | DataError]:
        return self._worker.index(paths, opening)

    def _export_indexes(self, files: list[FileSummary], limits: Limits) -> list[Index]:
        return self._worker.export_indexes(files, limits)

    def _adopt_indexes(self, files: list[FileSummary], indexes: list[Index]) -> None:
        self._worker.adopt_indexes(files, indexes)

    def _describe(self, catalog_key: str, selection: Selection) -> Schema:
        """Ranks ask the same worker, so that one sample serves them all."""
        key = (catalog_key, pickle.dumps(selection))
        if key not in self._schemas:
            self._schemas[key] = self._worker.describe(catalog_key, selection)
        return self._schemas[key]

    def _prepared(
        self, shared: Sequence[Any], request: Request, is_suspect: bool, *rest: Any
    ) -> tuple[Any, ...]:
        """Shards are fetched in Ray's thread, so that slow storage holds up no other caller."""
        request = request.with_attachments(shared)
        return request, None if is_suspect else self._worker.prepare(request), *rest

    def _read(
        self,
        sending: float,
        request: Request,
        prepared: Prepared | None,
        capacity: int,
        address: BufferAddress | None,
    ) -> SentResult:
        """A request that workers have died on comes unprepared, and is read in a child process."""
        segment = self._segments.open(address) if address else None
        arena = Arena(self._scratch.lend(capacity)[1] if segment is None else segment)
        if prepared is None:
            result = read_isolated(self._worker.catalogs_of(request), request)
        else:
            result = self._worker.read(request, arena.allocate, prepared)
        started = time.perf_counter()
        sent = SentResult.of(result, None if segment is None else arena)
        result.usage.transport_seconds = sending + time.perf_counter() - started
        result.usage.queued_seconds = (
            self._scheduler.current.behind_others if self._scheduler.current else 0.0
        )
        self._usage.add(result.usage)
        return sent

    def _tidy(self) -> None:
        while True:
            time.sleep(_TIDY_SECONDS)
            self._segments.drop_abandoned()
            self._worker.drop_idle(_IDLE_CATALOG_SECONDS)
