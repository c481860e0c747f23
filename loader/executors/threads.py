"""The executor whose workers are threads of the trainer's process. Decoding releases the GIL."""

import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from loader.executors.base import Parts, Pending, StoppedError, Workers, seconds_left
from loader.executors.inline import LOCAL_INDEXER, InlineExecutor
from workers.columns.buffers import Block, Recycler
from workers.common import threads
from workers.common.machine import core_count, return_free_memory
from workers.functions.guarded import GuardedFunction, guard_numpy
from workers.functions.running import set_worker_number, user_call_in
from workers.io.remote_cache import RemoteCache
from workers.ops.base import Op
from workers.protocol.messages import Request, Result
from workers.runtime.worker import OpenTree, Worker

# With more, they mostly wait for the GIL.
_MOST_DEFAULT_THREADS = 8
_POLL_SECONDS = 0.05

# Threads share one queue and need no Ray call, so they can do with less in flight, which saves memory.
_CHUNK_BYTES, _CHUNKS_EACH = 24 << 20, 1.5


class ThreadExecutor(InlineExecutor):
    """The threads share one `Worker`, and so its open files and cached shards."""

    def __init__(self, count: int | None, timeout: float, disk_cache: RemoteCache | None = None) -> None:
        super().__init__(timeout, disk_cache)
        count = count or min(core_count(), _MOST_DEFAULT_THREADS)
        self._names = [f"thread{number}" for number in range(count)]
        self._worker = Worker(LOCAL_INDEXER, GuardedFunction)
        self._memory = Recycler(Block, keep=4 * len(self._names) + 16)
        self._tasks: SimpleQueue[Callable[[str], None] | None] = SimpleQueue()
        self._threads: list[int] = []
        self._started_in: int | None = None  # a process id, since threads don't survive a fork

    @property
    def workers(self) -> Workers:
        return Workers(self._names, len(self._names), self._retries, False, _CHUNK_BYTES, _CHUNKS_EACH)

    def open(self, tree: Op) -> OpenTree:
        if tree not in self._trees and tree.has_user_code:
            guard_numpy()
        return super().open(tree)

    def submit(self, tree: Op, request: Request, capacity: int, parts: int = 1) -> Pending:
        if self._started_in != os.getpid():
            self._started_in, self._tasks, self._threads = os.getpid(), SimpleQueue(), []
            threads.CLOSED_AT_EXIT.add(self)
            for name in self._names:
                threads.start(_serve, self._tasks, name, self._threads)
        shares = np.array_split(np.arange(len(request.records)), parts)
        requests = [request.part(rows) for rows in shares] if parts > 1 else [request]
        pendings = [_Pending(Future(), self._timeout, self._threads) for _ in requests]
        for each, pending in zip(requests, pendings, strict=True):
            self._tasks.put(functools.partial(_run, self._reading(tree, each, capacity), pending.outcome))
        return Parts(list(zip(pendings, shares, strict=True)))

    def close(self) -> None:
        """The threads end once they have finished what was submitted. Their cached shards go with them."""
        self._started_in, self._trees = None, {}
        for _ in self._names:
            self._tasks.put(None)


class _Pending(NamedTuple):
    outcome: "Future[Result]"
    timeout: float
    threads: list[int]  # the executor's

    def result(self, stop: threading.Event) -> list[Result]:
        deadline = time.monotonic() + self.timeout
        while not wait([self.outcome], _POLL_SECONDS).done:
            if stop.is_set():
                raise StoppedError
            if time.monotonic() > deadline:
                calls = [call for call in map(user_call_in, self.threads.copy()) if call]
                headline = f"No thread answered in {self.timeout:g} s."
                deadline = time.monotonic() + seconds_left(calls, self.timeout, headline)
        return [self.outcome.result()]

    def cancel(self) -> None:
        self.outcome.cancel()


def _run(read: Callable[[], Result], outcome: "Future[Result]", name: str) -> None:
    if outcome.set_running_or_notify_cancel():
        threads.settle(outcome, lambda: replace(read(), worker=name))


def _serve(tasks: "SimpleQueue[Callable[[str], None] | None]", name: str, started: list[int]) -> None:
    started.append(threading.get_ident())
    set_worker_number(int(name.removeprefix("thread")), threading.get_ident())
    while (task := tasks.get()) and not threads.EXITING.is_set():
        task(name)
        del task  # or its result's memory would stay lent while this thread waits
    return_free_memory()  # that the cached shards took, which Ray's workers may now need
