"""`Service`: starting one and trying its loaders before any trainer does, and then looking after it."""

import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from loader.cluster import local_services
from loader.cluster.connect import CONNECTION, cluster_address, uses_ray
from loader.cluster.spec import ServiceSpec, default_local_workers
from loader.iterator import Loader, tree_session_of
from workers.common.errors import ConfigError

_POLL_SECONDS = 0.5
_LOCAL_WAIT_SECONDS = 120.0  # there is always room, however busy the machine
_LISTEN_SECONDS = 60.0

_LOCAL: set["Service"] = set()  # which end with this process


class Service:
    """A running service, as `serve` returns it. As a context manager, it is stopped at the end of the block.

    url: what outside trainers give to `connect`, or None if it doesn't listen.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.url: str | None = None

    def __repr__(self) -> str:
        return f"<Service {self.name!r}{f' at {self.url}' if self.url else ''}>"

    def status(self) -> dict[str, Any]:
        """As `loader status --json` prints it."""
        from loader.cluster import admin

        return admin.status(self.name)

    def wait(self) -> None:
        """Until it is stopped from elsewhere, as by `loader stop`."""
        from loader.cluster import admin

        while self.name in admin.running():
            time.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        """End it and its workers, unless that has been done."""
        from loader.cluster import admin

        if self in _LOCAL and CONNECTION.local_ray:
            local_services.unmark(CONNECTION.local_ray.folder, self.name)
        _LOCAL.discard(self)
        if uses_ray():
            with suppress(ConfigError):
                admin.stop(self.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class _AtExit:
    def close(self) -> None:
        for service in list(_LOCAL):
            service.stop()


_AT_EXIT = _AtExit()


def is_for_cluster(address: str | None) -> bool:
    return bool(cluster_address(address)) or (uses_ray() and not CONNECTION.is_local)


def start(
    spec: ServiceSpec, address: str | None, wait: float, show: Callable[[str, Loader], None] = lambda *_: None
) -> Service:
    """`show` is given each loader once it has been tried. After a failure, nothing new is left running."""
    from loader.cluster import admin

    service, is_local = Service(spec.name), not is_for_cluster(address)
    if is_local:
        local_services.require_unused(spec.name)
    CONNECTION.attach(address)
    is_new = spec.name not in admin.running()
    if is_local:
        assert CONNECTION.local_ray is not None
        local_services.mark(CONNECTION.local_ray.folder, spec.name)
        _LOCAL.add(service)
        CONNECTION.callers.add(_AT_EXIT)
        spec = replace(spec, workers=replace(spec.workers, cpus=0, labels=None))
    try:
        admin.start(spec, default_local_workers() if is_local else None)
        if spec.listen:
            head = admin.await_endpoint(spec.name, _LISTEN_SECONDS)
            service.url = f"{'grpc+tls' if spec.listen.tls else 'grpc'}://{head}/{spec.name}"
        if wait or is_local:
            admin.await_workers(spec.name, _LOCAL_WAIT_SECONDS if is_local else wait)
            _try_loaders(spec, len(admin.status(spec.name)["workers"]), show)
    except BaseException:
        if is_new:
            service.stop()
        raise
    return service


def _try_loaders(spec: ServiceSpec, workers: int, show: Callable[[str, Loader], None]) -> None:
    for name, pickled in spec.loaders.items():
        options = pickle.loads(pickled) | {"rank": 0, "world_size": 1, "workers": workers, "output": "numpy"}
        try:
            with Loader(**options, service=spec.name) as loader:
                tree_session_of(loader).await_workers()
                show(name, loader)
        except Exception as error:
            error.add_note(f"That is from the service's loader {name!r}.")
            raise
