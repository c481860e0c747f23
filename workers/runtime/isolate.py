"""Reads in a child process, for a request that workers have died on, and finds the records to blame."""

import math
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

import numpy as np

from workers.columns.buffers import fresh
from workers.columns.column import Array
from workers.common.errors import WorkerError
from workers.functions.running import Running
from workers.indexing.indexer import Indexer
from workers.ops.base import Op
from workers.protocol.messages import Request, Result
from workers.runtime.worker import OpenTree, Worker

# A crash costs a new process and a clean read next to nothing, so suspects are split many ways at once.
_WAYS = 32


class _Crash(NamedTuple):
    cause: str


def read_isolated(tree: Op, request: Request) -> Result:
    """As `OpenTree.read`. The result's `crashers` are the records that crash when read alone, twice over."""
    started = time.perf_counter()
    child, request = _Child(tree), replace(request, upcoming=None, cache_bytes=0, most_bytes=math.inf)
    try:
        found: dict[int, str] = {}
        outcome = child.read(request)
        if isinstance(outcome, _Crash):
            suspects = np.unique(request.records, return_index=True)[1]
            found = dict(
                _crashers(child, replace(request, skips_bad=True, replaces_bad=False, steps=None), suspects)
            )
            outcome = child.read(replace(request, crashers=request.crashers | found))
    finally:
        child.end()
    if isinstance(outcome, _Crash):
        raise WorkerError(
            f"Reading {len(request.records):,} records at once ends the process ({outcome.cause}) on host "
            f"{os.uname().nodename}, and no one record is to blame. If memory is short there, lower "
            "batch_size or prefetch. workers=0 may show more."
        )
    return replace(outcome, crashers=found, seconds=time.perf_counter() - started)


def _crashers(child: "_Child", request: Request, suspects: Array) -> Iterator[tuple[int, str]]:
    """`suspects` are rows of the request."""
    for part in np.array_split(suspects, min(_WAYS, len(suspects))):
        outcome = child.read(request.part(part))
        if not isinstance(outcome, _Crash):
            continue
        if outcome.cause == signal.SIGBUS.name:
            raise WorkerError(
                f"Reading ends the process (SIGBUS) on host {os.uname().nodename}. That comes from a mapped "
                "file, such as an np.memmap in a map, whose storage has failed or which has shrunk. Check "
                "those files, and leave them unchanged."
            )
        if len(suspects) == 1:
            remedy = "Mend or remove the record, or pass over it with on_error='skip'."
            problem = f"crashes the process that reads it ({outcome.cause}). {remedy}"
            yield int(request.records[part[0]]), problem
        else:
            yield from _crashers(child, request, part)


class _Child:
    """A reading process, started anew after each crash. Not forked, since a worker has threads."""

    def __init__(self, tree: Op) -> None:
        self._tree = tree
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def read(self, request: Request) -> Result | _Crash:
        messages = [request] if self._running else [self._tree, request]
        process, pipe = self._running = self._running or _start()
        try:
            for message in messages:
                pipe.send(message)
            is_users = self._tree.has_user_code
            with Running(lambda: "a map is still running in a child process") if is_users else nullcontext():
                outcome: Result | Exception = pipe.recv()
        except (EOFError, ConnectionError):
            crash = _Crash(_cause(process.wait()))
            self.end()
            return crash
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def end(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            pipe.close()
            process.kill()
            process.wait()


def _start() -> "tuple[subprocess.Popen[bytes], Connection]":
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
    return process, ours


def _cause(status: int) -> str:
    with suppress(ValueError):
        return signal.Signals(-status).name
    return f"exit status {status}"


def _serve(pipe: Connection, parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError):
        tree = OpenTree(Worker(Indexer()), pipe.recv())
        while True:
            request = pipe.recv()
            try:
                pipe.send(tree.read(request, fresh))
            except Exception as error:  # an error of ours, which must not pass for a crash
                pipe.send(error)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
