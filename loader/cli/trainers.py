"""Trainer processes for the commands to feed."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Self, TypeAlias

from loader import Loader, LoaderError, WorkerError

Train: TypeAlias = Callable[[Loader, Connection], None]

_EXIT_SECONDS = 10.0


class Trainers:
    """Runs `train(loader, connection)` in a process for each loader, and ends them all on leaving."""

    def __init__(self, train: Train, loaders: Sequence[Loader]) -> None:
        context = multiprocessing.get_context("spawn")
        self._connections: list[Connection] = []
        self._processes = []
        # They inherit this, so that Ctrl-C reaches only us, and prints no tracebacks of theirs.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            for _ in loaders:
                ours, theirs = context.Pipe()
                self._processes.append(context.Process(target=_trainer, args=(theirs,), daemon=True))
                self._processes[-1].start()
                self._connections.append(ours)
                theirs.close()
        finally:
            signal.signal(signal.SIGINT, handler)
        self._work = [(train, loader) for loader in loaders]

    def __enter__(self) -> Self:
        for connection, work in zip(self._connections, self._work, strict=True):
            connection.send(work)
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        for process in self._processes:
            process.join(0 if exception_type else _EXIT_SECONDS)
            process.kill()
        for process in self._processes:
            process.join()

    def receive(self, rank: int) -> Any:
        """A trainer's next message; None once it has finished. Raises the error that it met."""
        try:
            message = self._connections[rank].recv()
        except (EOFError, ConnectionError):
            self._processes[rank].join(_EXIT_SECONDS)
            raise WorkerError(
                f"Trainer {rank} ended with status {self._processes[rank].exitcode}. If it printed nothing, "
                "check whether the machine ran out of memory."
            ) from None
        if isinstance(message, LoaderError):
            raise message
        return message

    def messages(self) -> Iterator[tuple[int, Any]]:
        """Each message with its trainer's rank, as it comes, until all have finished."""
        ranks: dict[object, int] = {connection: rank for rank, connection in enumerate(self._connections)}
        while ranks:
            for connection in wait([c for c in self._connections if c in ranks]):
                if (message := self.receive(ranks[connection])) is None:
                    del ranks[connection]
                else:
                    yield ranks[connection], message

    def broadcast(self, message: Any) -> None:
        for connection in self._connections:
            with suppress(ConnectionError):  # `receive` will say what became of it
                connection.send(message)


def _trainer(connection: Connection) -> None:
    with suppress(EOFError, ConnectionError):  # the command has gone
        train, loader = connection.recv()
        try:
            with loader:
                train(loader, connection)
        except LoaderError as error:
            connection.send(error)
        else:
            connection.send(None)
