"""`serve`: starts a service from Python, so that its loaders can run the user's code."""

import inspect
import os
import pickle
from collections.abc import Mapping
from typing import Any

from loader.cluster.spec import NOT_HELD, ServiceSpec, WorkerSpec, service_name
from loader.dataset import Dataset
from loader.iterator import Loader, settings_of
from loader.serving.listening import listen_spec
from loader.serving.service import Service, start
from workers.common.errors import ConfigError, suggest


def serve(
    name: str,
    *,
    loaders: Mapping[str, Loader] | None = None,
    workers: int | Mapping[str, Any] | None = None,
    listen: str | None = None,
    tls_certificate: str | os.PathLike[str] | None = None,
    tls_key: str | os.PathLike[str] | None = None,
    allow_plaintext: bool = False,
    token: str | None = None,
    address: str | None = None,
    wait: float = 15.0,
) -> Service:
    """Start a service, as `loader serve` does from a config with these keys.

    On a cluster it outlives this process. With none, it runs on this machine until this process ends.

    loaders: those that trainers get with `connect`. Only their datasets and options are taken.
    workers: a number, or a dict such as {"min": 2, "max": 64, "labels": {"role": "data"}}.
    listen: the HOST:PORT at which the head serves trainers outside the cluster.
    tls_certificate, tls_key: PEM files. Beyond loopback it needs them, unless you set `allow_plaintext`.
    token: the secret that those trainers need. By default it is SHARDLOADER_SERVICE_TOKEN.
    address: the cluster's HEAD:6379. By default the Ray that this process is connected to, else RAY_ADDRESS.
    wait: seconds to wait for the next worker to start. With 0 it doesn't wait, nor try the loaders.
    """
    spec = ServiceSpec(service_name("name", name), _worker_spec(workers))
    spec.listen = listen_spec(listen, tls_certificate, tls_key, allow_plaintext, token)
    if not isinstance(loaders, Mapping | None):
        raise ConfigError(
            f"loaders is a {type(loaders).__name__}. Give a dict, as in {{'train': Loader(data, 64)}}."
        )
    spec.loaders = {key: _pickled(key, loader) for key, loader in (loaders or {}).items()}
    return start(spec, address, wait)


def _worker_spec(workers: int | Mapping[str, Any] | None) -> WorkerSpec:
    from loader.cluster.placement import check_labels

    given: Mapping[str, Any] = workers if isinstance(workers, Mapping) else {"count": workers}
    known = inspect.signature(WorkerSpec).parameters
    for key in given.keys() - known.keys():
        raise ConfigError(f"workers has no key {key!r}. {suggest(key, known)}")
    check_labels(given.get("labels") or {})
    return WorkerSpec(**given)


def _pickled(name: object, loader: object) -> bytes:
    if not (isinstance(name, str) and isinstance(loader, Loader) and isinstance(loader.dataset, Dataset)):
        raise ConfigError(
            f"loaders has a {type(loader).__name__} under {name!r}. Give a Loader of a Dataset there."
        )
    settings, options = settings_of(loader), {"dataset": loader.dataset}
    for key, parameter in inspect.signature(Loader).parameters.items():
        value = getattr(settings, key, parameter.default)
        if key not in ("dataset", "name") and value != parameter.default:
            if key in NOT_HELD:
                raise ConfigError(
                    f"Loader {name!r} has {key}={value!r}, which a service doesn't hold. Leave it out."
                )
            options[key] = value
    return pickle.dumps(options)
