"""Reads a service's config."""

import os
import pickle
from typing import Any

from loader.cluster.placement import check_labels
from loader.cluster.spec import NOT_HELD, ServiceSpec, WorkerSpec, service_name
from loader.config.keys import arguments, construct
from loader.config.loaders import loader_options
from loader.config.yaml_text import Place, read_yaml
from loader.iterator import Loader
from loader.serving.listening import listen_spec


def read_service(path: str | os.PathLike[str]) -> ServiceSpec:
    top, content = read_yaml(path)
    if isinstance(content, dict) and "dataset" in content:
        raise top.error(
            "is one loader's config. For a service, give a `name`, and put this under `loaders: train:`."
        )
    if isinstance(content, dict) and "token" in content:
        raise (top / "token").error("a config can't hold the token. Set SHARDLOADER_SERVICE_TOKEN instead.")
    options = arguments(top, content, _top_level)
    for key in options.keys() & {"tls_certificate", "tls_key"}:
        options[key] = options[key] and top.path.parent / os.path.expanduser(options[key])
    spec = construct(top, _top_level, options)
    workers = options.get("workers") or {}
    if not isinstance(workers, dict):
        workers = {"count": workers}
    workers = arguments(top / "workers", workers, WorkerSpec)
    spec.workers = construct(top / "workers", WorkerSpec, workers)
    construct(top / "workers", check_labels, {"labels": spec.workers.labels or {}})
    for name, section in (options.get("loaders") or {}).items():
        spec.loaders[name] = _pickled_loader(top / "loaders" / name, section)
    return spec


def _top_level(
    name: str,
    workers: dict[str, Any] | str | None = None,
    loaders: dict[str, Any] | None = None,
    listen: str | None = None,
    tls_certificate: str | None = None,
    tls_key: str | None = None,
    allow_plaintext: bool = False,
) -> ServiceSpec:
    return ServiceSpec(
        service_name("name", name), listen=listen_spec(listen, tls_certificate, tls_key, allow_plaintext)
    )


def _pickled_loader(place: Place, content: Any) -> bytes:
    for key in NOT_HELD:
        if isinstance(content, dict) and key in content:
            raise (place / key).error(f"a service doesn't hold {key!r}. Remove it.")
    options = loader_options(place, content, Loader)
    construct(place, Loader, options)
    return pickle.dumps(options)
