"""The process that owns local mode's Ray, and ends it when its last client has gone.

Ray's processes die with the thread that started them, and attached processes die with Ray. So no
trainer can be the one to start it.
"""

import ctypes
import functools
import json
import os
import secrets
import selectors
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from loader.cluster.local import LOCK_NAME, LOG_NAME, SOCKET_NAME
from loader.cluster.ray_private import start_head
from loader.cluster.spec import UNNAMED, ServiceSpec
from workers.common.errors import WorkerError
from workers.common.machine import memory_limit
from workers.common.version import __version__

_PR_SET_CHILD_SUBREAPER = 36
_MOST_STORE_BYTES = 2 << 30
_MOST_STARTS = 3
_ENDING = threading.Event()


class Clients:
    """Keeps the clients' connections, and tells each where Ray is once that is known."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._clients: set[socket.socket] = set()
        self._announcement: bytes | None = None
        self._lock = threading.Lock()

    def announce(self, announcement: dict[str, str]) -> None:
        with self._lock:
            self._announcement = json.dumps(announcement).encode() + b"\n"
            for client in self._clients:
                self._greet(client)

    def serve_until_alone(self) -> None:
        selector = selectors.DefaultSelector()
        selector.register(self._listener, selectors.EVENT_READ)
        while events := selector.select(None if self._clients else 0):
            with self._lock:
                for key, _ in events:
                    if key.fileobj is self._listener:
                        client = self._listener.accept()[0]
                        selector.register(client, selectors.EVENT_READ, client)
                        self._clients.add(client)
                        self._greet(client)
                    else:  # clients never write, so this one has gone
                        selector.unregister(key.data)
                        self._clients.remove(key.data)
                        key.data.close()

    def _greet(self, client: socket.socket) -> None:
        if self._announcement:
            with suppress(OSError):
                client.sendall(self._announcement)


def main() -> None:
    folder = Path(sys.argv[1])
    workers, listener, lock = map(int, sys.argv[2:])
    for descriptor in (listener, lock):
        os.set_inheritable(descriptor, False)
    os.chdir(folder)
    _empty(folder, keep=(SOCKET_NAME, LOCK_NAME, LOG_NAME))  # what a killed predecessor left
    _adopt_orphans()
    if supervisor := os.fork():
        # This process only waits, to clear up if the other is killed: Ray's agents would linger.
        os.close(listener)
        signal.signal(signal.SIGTERM, lambda *_: os.kill(supervisor, signal.SIGTERM))
        if os.waitpid(supervisor, 0)[1]:
            _end_everything(folder)
        return
    _adopt_orphans()

    clients = Clients(socket.socket(fileno=listener))
    # In a thread that never ends, which leaves this one free to stop Ray even while it is starting.
    threading.Thread(target=_run_ray, args=(folder, workers, clients), daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        clients.serve_until_alone()
    finally:
        _end_everything(folder)


def _adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _run_ray(folder: Path, workers: int, clients: Clients) -> None:
    try:
        announcement = _ensure_token()
        announcement["address"] = _start_with_retries(folder, workers)
        _start_unnamed_service(workers, clients, announcement)
    except Exception as error:
        clients.announce({"error": str(error) if isinstance(error, WorkerError) else traceback.format_exc()})
    threading.Event().wait()


def _start_with_retries(folder: Path, workers: int) -> str:
    """Ray's processes have time limits of their own, which a busy machine can exceed."""
    import ray

    start = functools.partial(
        start_head,
        folder / "r",  # Ray opens its folder to all users, so it goes inside ours
        num_cpus=max(workers, 1),
        num_gpus=0,
        object_store_memory=max(min(_MOST_STORE_BYTES, memory_limit() // 8), 80 << 20),
        include_dashboard=False,
        log_to_driver=False,
    )
    for _ in range(_MOST_STARTS - 1):
        try:
            return start()
        except Exception as error:
            if isinstance(error, WorkerError) or _ENDING.is_set():
                raise
            traceback.print_exc()
            _kill_children()
            ray.shutdown()
    return start()


def _start_unnamed_service(workers: int, clients: Clients, announcement: dict[str, str]) -> None:
    """The workers first: a trainer can begin without their manager, which would only slow their start."""
    from loader.cluster.client import start_service
    from loader.cluster.placement import ServicePlacement

    spec = ServiceSpec(UNNAMED)
    started = list(map(ServicePlacement(spec).start, range(workers)))
    clients.announce(announcement)
    for status in [worker.status.remote(__version__).future() for worker in started]:
        status.exception()
    if started:
        start_service(spec)


def _ensure_token() -> dict[str, str]:
    """Ray keeps its token in the home folder. Where it can't, clients are given one."""
    store = Path(os.path.expanduser("~/.ray"))
    with suppress(OSError):
        store.mkdir(exist_ok=True)
    is_given = "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ
    if is_given or os.access(store, os.W_OK) or os.access(store / "auth_token", os.R_OK):
        return {}
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    return {"token": os.environ["RAY_AUTH_TOKEN"]}


def _kill_children() -> None:
    # Ray holds nothing that needs saving, and its own shutdown takes seconds.
    deadline = time.monotonic() + 10
    while (processes := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=0.2)


def _end_everything(folder: Path) -> NoReturn:
    _ENDING.set()
    _kill_children()
    # The lock goes last: once it has, a successor may be using the folder.
    _empty(folder, keep=(LOCK_NAME,))
    with suppress(OSError):
        (folder / LOCK_NAME).unlink()
        folder.rmdir()
    os._exit(0)


def _empty(folder: Path, keep: tuple[str, ...]) -> None:
    with suppress(FileNotFoundError):
        for entry in folder.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.name not in keep:
                entry.unlink(missing_ok=True)
