"""A service in a process of its own, for the benchmarks of trainers outside the cluster."""

import multiprocessing
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from loader import Loader, serve


class Served:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self.url: str = pipe.recv()

    def status(self) -> dict[str, Any]:
        self._pipe.send("status")
        status: dict[str, Any] = self._pipe.recv()
        return status


@contextmanager
def served(loader: Loader, **options: Any) -> Iterator[Served]:
    """It holds the loader as "train", and listens on loopback."""
    os.environ.setdefault("SHARDLOADER_SERVICE_TOKEN", secrets.token_hex(16))
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, loader, {"listen": "127.0.0.1:0"} | options))
    process.start()
    theirs.close()
    try:
        yield Served(ours)
    finally:
        ours.send("stop")
        process.join()


def _serve(pipe: Connection, loader: Loader, options: dict[str, Any]) -> None:
    with serve("bench", loaders={"train": loader}, **options) as service:
        pipe.send(service.url)
        while pipe.recv() == "status":
            pipe.send(service.status())
