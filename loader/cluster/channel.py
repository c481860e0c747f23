"""One loader's connection to its workers."""

import pickle
import time
from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np

from loader.cluster.protocol import RankSettings, WorkerList
from loader.cluster.registration import Registration
from workers.common.errors import LoaderError
from workers.common.version import __version__
from workers.protocol.messages import Caller
from workers.protocol.status import Location

_RENEWAL_SECONDS = 15.0
_LEAST_SHARED_BYTES = 64 << 10


class Cluster(Protocol):
    """All that a channel, and so the Ray executor, needs of Ray. `ClusterClient` documents it."""

    service: str
    where: Location
    worker_list: WorkerList | None
    problem: LoaderError | None

    @property
    def is_connected(self) -> bool: ...
    def check_connected(self) -> None: ...
    def actor(self, number: int) -> Any | None: ...
    def put(self, array: Any) -> Any: ...
    def expect(self, reply: "Future[Any]", registration: Registration) -> None: ...
    def compare(self, registration: Registration, settings: RankSettings) -> None: ...
    def unregister(self, registration: Registration) -> None: ...


class Channel:
    """`renew` and `close` may be called from any thread."""

    def __init__(self, cluster: Cluster, registration: Registration) -> None:
        self.cluster = cluster
        self.registration = registration
        self._called_at: dict[Any, float] = {}  # by actor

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
        message = pickle.dumps((caller, registration.timeout, method, arguments), protocol=5)
        self._called_at[actor] = time.monotonic()
        reply: Future[Any] = actor.call.remote(__version__, message, *shared).future()
        return reply

    def renew(self) -> None:
        """Keeps the loader's trees open and its shards pinned in workers that it has not called lately."""
        for actor, at in self._called_at.copy().items():
            if at < time.monotonic() - _RENEWAL_SECONDS:
                self.call(actor, "renew")

    def close(self) -> None:
        for actor in self._called_at.copy() if self.cluster.is_connected else ():
            self.call(actor, "close")
        self._called_at.clear()
        self.cluster.unregister(self.registration)
