"""A worker as a Ray actor."""

import contextvars
import functools
import math
import os
import pickle
import threading
import time
import traceback
from collections.abc import Callable, Hashable
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import ray
from ray.util.metrics import Counter

from workers.columns.buffers import Allocate, Arena, Block, Memory, Recycler
from workers.common.errors import LoaderError, WorkerError
from workers.common.limits import Limits
from workers.common.machine import return_free_memory
from workers.common.version import require_version
from workers.functions.running import set_worker_number, user_call_in
from workers.indexing.cache import copied
from workers.indexing.indexer import Indexer
from workers.io.remote_cache import caching
from workers.io.stores.retry import within
from workers.ops.base import Op
from workers.ops.files import files_in
from workers.protocol.catalog import FileSummary, Index, Opening
from workers.protocol.messages import Caller, Opened, Request, Result, UnknownTreeError
from workers.protocol.output import Capture
from workers.protocol.shared_memory import BorrowedBuffers, BufferAddress
from workers.protocol.status import Status, Usage, UserCall, WorkerLocation
from workers.protocol.surroundings import Switch
from workers.protocol.transfer import SentResult
from workers.runtime.growth import Growth
from workers.runtime.isolate import read_isolated
from workers.runtime.metrics import Exporter
from workers.runtime.scheduler import FETCH, Scheduler
from workers.runtime.worker import OpenTree, Prepared, Worker

# Workers reserve no CPUs unless a service says so, and so start even where trainers hold them all. Only
# the executor retries a call, since only it knows that the lent shared buffer must not be used again.
OPTIONS: dict[str, Any] = {
    "num_cpus": 0,
    "max_restarts": -1,
    "max_task_retries": 0,
    "enable_task_events": False,
    "max_concurrency": 64,  # the calls that the scheduler chooses among; more wait in Ray's queue
    "concurrency_groups": {"status": 1},
}

_TIDY_SECONDS = 0.5

# A loader calls well within this. One that was killed can't say that it has finished.
_LOADER_SECONDS = 60.0

_SURROUNDINGS = contextvars.ContextVar("surroundings", default=b"")  # those of the call in hand


class Actor:
    """Ray's threads only wait here. The work is done in one thread, in the order that `Scheduler` chooses."""

    def __init__(self, number: int, surroundings: bytes = b"") -> None:
        set_worker_number(number)
        Switch().enter(surroundings)  # a local service's, since its Ray may have been started for another
        self._worker = Worker(Indexer())
        self._trees: dict[str, dict[int, OpenTree]] = {}  # by loader, then by number
        self._heard_at: dict[str, float] = {}
        self._buffers = BorrowedBuffers()
        self._scratch = Recycler(Block, keep=4)
        self._scheduler = Scheduler()
        self._switch = Switch()
        self._capture = Capture()
        self._growth = Growth()
        self._where = WorkerLocation(
            ray.get_runtime_context().get_node_id(), os.uname().nodename, os.getpid()
        )
        self._usage, self._rows = Usage(), 0
        name = ray.get_runtime_context().get_actor_name() or str(self._where)
        self._exporter = Exporter(Counter, "worker", worker=name)
        self._returned = threading.local()
        threading.Thread(target=self._tidy, name="shardloader-tidy", daemon=True).start()

    def call(self, version: str, message: bytes, *shared: Any) -> Any:
        """Run one of the methods below. Errors return as values, so they reach users unwrapped.

        `shared` are further arguments, which come through the object store.
        """
        try:
            require_version(version)
            caller, timeout, disk_cache, method, arguments, surroundings = pickle.loads(message)
            _SURROUNDINGS.set(surroundings)
            self._heard_at[caller.loader] = time.monotonic()
            with within(timeout), caching(disk_cache):
                return getattr(self, f"_{method}")(caller, *arguments, *shared)
        except (LoaderError, UnknownTreeError) as error:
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
            self._where,
            scheduler.finished,
            scheduler.waiting,
            scheduler.long_activity(),
            self._usage,
            self._growth.excess,
            time.monotonic(),
            time.process_time(),
            self._rows,
        )

    def _open(self, caller: Caller, first: int, sizes: list[int], may_scan: bool, *shared: Memory) -> Opened:
        """Each tree comes as `sizes` of the `shared` arrays: its pickle, then its large buffers."""

        def unpickle() -> list[Op]:
            if first:
                self._tree(caller, first - 1)
            parts = iter(shared)
            return [pickle.loads(next(parts).data, buffers=list(islice(parts, size - 1))) for size in sizes]

        def open_trees() -> Opened:  # which may look at every file
            catalogs = [] if may_scan else [files.catalog for op in ops for files in files_in(op)]
            unindexed = [file for catalog in catalogs for file in self._worker.unindexed(catalog)]
            if not unindexed:
                trees = {number: OpenTree(self._worker, op) for number, op in enumerate(ops, first)}
                self._trees[caller.loader] = trees | self._trees.get(caller.loader, {})
            return Opened(self._where, unindexed, catalogs[0].limits if catalogs else Limits())

        ops = self._scheduled(caller, "open", unpickle)
        opened: Opened = self._aside(caller, "open", open_trees, caller.loader)
        return opened

    def _renew(self, caller: Caller) -> None:
        """Any call keeps the loader's trees open."""

    def _user_call(self, caller: Caller) -> UserCall | None:
        return user_call_in(self._scheduler.thread.ident)

    def _close(self, caller: Caller) -> None:
        self._heard_at[caller.loader] = -math.inf
        self._trees.pop(caller.loader, None)
        self._scheduler.abandon(caller.loader)

    def _index(self, caller: Caller, paths: list[str], opening: Opening) -> Any:
        # A loader scans one file at a time, and ranks that ask for the same file find it scanned.
        summarise = functools.partial(self._worker.indexer.summarise_all, paths, opening)
        return self._aside(caller, "index", summarise, caller, *paths)

    def _export_indexes(self, caller: Caller, files: list[FileSummary], limits: Limits) -> Any:
        def export() -> list[Index]:
            return [copied(self._worker.indexer.find(file, limits), file.path) for file in files]

        return self._aside(caller, "export_indexes", export, caller, *(file.path for file in files))

    def _adopt_indexes(self, caller: Caller, files: list[FileSummary], indexes: list[Index]) -> None:
        adopt = self._worker.indexer.adopt
        self._aside(caller, "adopt_indexes", lambda: list(map(adopt, files, indexes)), caller)

    def _describe(self, caller: Caller, tree: int) -> Any:
        (files,) = files_in(self._tree(caller, tree).op)
        return self._aside(caller, "describe", lambda: self._worker.describe(files), files.catalog.key)

    def _pin(self, caller: Caller, tree: int, request: Request) -> None:
        self._prepared(caller, self._tree(caller, tree), request)

    def _read(
        self,
        caller: Caller,
        number: int,
        request: Request,
        is_suspect: bool,
        capacity: int,
        address: BufferAddress | None,
    ) -> Any:
        """A request that workers have died on is suspect, and is read in a child process."""
        # Ray sends a reply after a call returns, so its cost shows only at the same thread's next call.
        sending = max(time.thread_time() - getattr(self._returned, "at", math.inf), 0.0)
        tree = self._tree(caller, number)
        prepared = None if is_suspect else self._prepared(caller, tree, request)

        def read() -> SentResult:
            buffer = self._buffers.open(address) if address else None
            arena = Arena(self._scratch.lend(capacity)[1] if buffer is None else buffer)
            allocate = arena.allocate
            result = (
                self._watched(tree, request, allocate, prepared)
                if prepared
                else read_isolated(tree.op, request)
            )
            started, task = time.perf_counter(), self._scheduler.current
            sent = SentResult.of(result, None if buffer is None else arena)
            result.usage.transport_seconds = sending + time.perf_counter() - started
            result.usage.queued_seconds = task.behind_others if task else 0.0
            self._usage.add(result.usage)
            self._rows += result.rows
            return sent

        return self._scheduled(caller, "read", read)

    def _watched(self, tree: OpenTree, request: Request, allocate: Allocate, prepared: Prepared) -> Result:
        if not tree.has_user_code:
            return tree.read(request, allocate, prepared)
        with self._growth.watching(), self._capture.capturing() as output:
            result = tree.read(request, allocate, prepared)
        return replace(result, output=output)

    def _prepared(self, caller: Caller, tree: OpenTree, request: Request) -> Prepared:
        """Shards are fetched before the call's turn, so that slow storage holds up no other caller."""
        prepare = functools.partial(tree.prepare, request)
        prepared: Prepared = prepare() if request.upcoming is None else self._aside(caller, FETCH, prepare)
        return prepared

    def _scheduled(self, caller: Caller, method: str, work: Callable[[], Any]) -> Any:
        return self._scheduler.take(caller, method, _in_context(self._switch.enter, work))

    def _aside(self, caller: Caller, method: str, work: Callable[[], Any], *keys: Hashable) -> Any:
        return self._scheduler.take_aside(caller, method, _in_context(self._switch.use_cores, work), keys)

    def _tree(self, caller: Caller, number: int) -> OpenTree:
        if (tree := self._trees.get(caller.loader, {}).get(number)) is None:
            raise UnknownTreeError
        return tree

    def _tidy(self) -> None:
        while True:
            time.sleep(_TIDY_SECONDS)
            self._buffers.drop_abandoned()
            self._worker.drop_idle()
            since = time.monotonic() - _LOADER_SECONDS
            gone = [loader for loader, at in self._heard_at.copy().items() if at < since]
            gone += self._trees.copy().keys() - self._heard_at.copy().keys()  # opened after it had closed
            for loader in gone:
                self._heard_at.pop(loader, None)
                self._trees.pop(loader, None)
            if gone:
                return_free_memory()


def _in_context(enter: Callable[[bytes], None], work: Callable[[], Any]) -> Callable[[], Any]:
    """`work`, for another thread to do with the context variables and the surroundings of this call."""

    def run() -> Any:
        enter(_SURROUNDINGS.get())
        return work()

    return functools.partial(contextvars.copy_context().run, run)
