"""One loader's connection to its workers."""

import pickle
import time
from concurrent.futures import Future, wait
from typing import Any, Protocol

import numpy as np

from loader.cluster.protocol import RankSettings, WorkerList
from loader.cluster.registration import Registration
from workers.common.errors import LoaderError
from workers.common.version import __version__
from workers.protocol.messages import Caller
from workers.protocol.status import WorkerLocation

_RENEWAL_SECONDS = 15.0
_LEAST_SHARED_BYTES = 64 << 10
_SILENT_SECONDS = 5.0
_SENDING_SECONDS = 60.0


class Cluster(Protocol):
    """All that a channel, and so the Ray executor, needs of Ray. `ClusterClient` documents it."""

    service: str
    where: WorkerLocation
    worker_list: WorkerList | None
    problem: LoaderError | None

    @property
    def is_connected(self) -> bool: ...
    def check_connected(self) -> None: ...
    def actor(self, number: int) -> Any | None: ...
    def put(self, array: Any) -> Any: ...
    def compare(self, registration: Registration, settings: RankSettings) -> None: ...
    def unregister(self, registration: Registration) -> None: ...


class Channel:
    """`renew` and `close` may be called from any thread."""

    def __init__(self, cluster: Cluster, registration: Registration) -> None:
        self.cluster = cluster
        self.registration = registration
        self._called_at: dict[Any, float] = {}  # by actor
        self._due: dict[Future[Any], Any] = {}  # with the actor that is to reply

    def share(self, tree: object) -> list[Any]:
        """References to its pickle and to each of its large arrays, which trees may have in common."""
        large: list[Any] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if (view := memoryview(buffer)).nbytes >= _LEAST_SHARED_BYTES:
                large.append(view.obj)
            return view.nbytes < _LEAST_SHARED_BYTES

        pickled = np.frombuffer(pickle.dumps(tree, protocol=5, buffer_callback=is_small), np.uint8)
        return list(map(self.cluster.put, [pickled, *large]))

    def call(self, actor: Any, method: str, *arguments: Any, shared: tuple[Any, ...] = ()) -> "Future[Any]":
        registration = self.registration
        caller = Caller(registration.job or str(self.cluster.where), registration.key)
        # Ray's own pickling takes several times as long, and would fail before versions are compared.
        parts = (
            caller,
            registration.timeout,
            registration.disk_cache,
            method,
            arguments,
            registration.surroundings,
        )
        message = pickle.dumps(parts, protocol=5)
        self._called_at[actor] = time.monotonic()
        reply: Future[Any] = actor.call.remote(__version__, message, *shared).future()
        return reply

    def expect(self, reply: "Future[Any]", actor: Any) -> None:
        """Notes a reply that may be large, since such a one aborts a process that is shutting Ray down."""
        due = self._due
        due[reply] = actor
        reply.add_done_callback(lambda done: due.pop(done, None))

    def renew(self) -> None:
        """Keeps the loader's trees open and its shards pinned in workers that it has not called lately."""
        for actor, at in self._called_at.copy().items():
            if at < time.monotonic() - _RENEWAL_SECONDS:
                self.call(actor, "renew")

    def close(self) -> None:
        """A worker that hears this answers at once all that it has of the loader's. Those are waited for."""
        actors = self._called_at.copy() if self.cluster.is_connected else {}
        closings = {actor: self.call(actor, "close") for actor in actors}
        self._called_at.clear()
        self.cluster.unregister(self.registration)
        due = {reply: closings[actor] for reply, actor in self._due.copy().items() if actor in closings}
        heard = wait(set(due.values()), _SILENT_SECONDS).done  # the others are frozen or cut off
        wait([reply for reply, closing in due.items() if closing in heard], _SENDING_SECONDS)
