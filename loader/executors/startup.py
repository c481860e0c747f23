"""Serves a loader from threads until Ray, which takes seconds to start, has a worker ready."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future

from loader.cluster.connect import CONNECTION
from loader.cluster.protocol import RankSettings
from loader.cluster.registration import Registration
from loader.executors.base import Executor, Outcomes, Pending, Workers
from loader.executors.remote import RayExecutor
from loader.executors.threads import ThreadExecutor
from workers.common.limits import Limits
from workers.common.threads import result_of, settle
from workers.ops.base import Op
from workers.ops.files import Files
from workers.protocol.catalog import FileSummary, Index, Opening
from workers.protocol.messages import Request
from workers.schema.schema import Schema

# Importing Ray holds the GIL, so that waits for the first batch; but not for long.
_FIRST_BATCH_SECONDS = 1.0

# After this, Ray is used even with no worker ready, so that its executor says what is wrong.
_WORKERS_SECONDS = 30.0


class StartupExecutor(Executor):
    def __init__(self, threads: ThreadExecutor, ray: RayExecutor, loader: Registration) -> None:
        self._current: Executor = threads
        self._ray = ray
        self._loader = loader
        self._connected_at: Future[float] | None = None
        self._is_closed = False

    @property
    def workers(self) -> Workers:
        return self._current.workers

    def index(self, paths: list[str], opening: Opening) -> Outcomes:
        if self._loader.world_size > 1:  # Ray's workers scan each file once for all the ranks
            self._switch()
        return self._current.index(paths, opening)

    def indexes(self, files: list[FileSummary], limits: Limits) -> Iterator[Index]:
        return self._current.indexes(files, limits)

    def describe(self, files: Files) -> Schema:
        return self._current.describe(files)

    def open(self, tree: Op) -> None:
        self._current.open(tree)

    def submit(self, tree: Op, request: Request, capacity: int, parts: int = 1) -> Pending:
        if self._connected_at is None:
            self._connected_at = Future()
            # Not a daemon, since Python must not exit in the middle of attaching to Ray.
            threading.Thread(target=settle, args=(self._connected_at, self._connect), daemon=False).start()
        elif self._current is not self._ray and self._connected_at.done():
            is_overdue = time.monotonic() > self._connected_at.result() + _WORKERS_SECONDS
            # It is not connected if Python is exiting, and must not be then.
            if self._ray.is_connected and (self._ray.has_ready_worker(tree) or is_overdue):
                self._switch()
        return self._current.submit(tree, request, capacity, parts)

    def await_workers(self, tree: Op) -> None:
        self._switch()
        self._ray.await_workers(tree)

    def compare_ranks(self, settings: RankSettings, waits: bool) -> bool:
        if waits and self._connected_at:
            result_of(self._connected_at)
        return self._ray.is_connected and self._ray.compare_ranks(settings, waits)

    def close(self) -> None:
        self._is_closed = True
        self._current.close()
        self._ray.close()

    def _is_wanted(self) -> bool:
        return not self._is_closed and threading.main_thread().is_alive()

    def _connect(self) -> float:
        deadline = time.monotonic() + _FIRST_BATCH_SECONDS
        while not self._loader.stats.batches and time.monotonic() < deadline and self._is_wanted():
            time.sleep(0.05)
        if self._is_wanted() and CONNECTION.would_start_ray:
            CONNECTION.start_local(self._loader, self._is_wanted)
        if self._is_wanted():
            self._ray.connect()
        if self._is_closed:
            self._ray.close()
        return time.monotonic()

    def _switch(self) -> None:
        if self._current is not self._ray:
            self._current.close()
            self._current = self._ray
