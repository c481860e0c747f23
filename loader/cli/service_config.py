"""Reads a service's YAML file: its name, its workers, and the loaders' settings that it holds."""

import os
import pickle
from pathlib import Path
from typing import Any

from loader.cluster.spec import ServiceSpec, WorkerSpec, service_name
from loader.config.keys import arguments, construct
from loader.config.loaders import loader_options
from loader.config.yaml_text import Document, Place
from loader.iterator import Loader

# These differ between trainers or runs, or follow from where the settings are held.
_NOT_HELD = ("service", "executor", "rank", "job")


def read_service(path: str | os.PathLike[str]) -> ServiceSpec:
    document = Document(Path(path))
    if isinstance(document.content, dict) and "dataset" in document.content:
        raise document.error(
            (), "is one loader's config. For a service, give a `name`, and put this under `loaders: train:`."
        )
    options = arguments(document, (), document.content, _top_level, {})
    spec = construct(document, (), _top_level, options, {})
    workers = options.get("workers") or {}
    if not isinstance(workers, dict):
        workers = {"count": workers}
    spec.workers = construct(
        document, ("workers",), WorkerSpec, arguments(document, ("workers",), workers, WorkerSpec, {}), {}
    )
    _check_labels(document, spec.workers.labels)
    for name, content in (options.get("loaders") or {}).items():
        spec.loaders[name] = _held_loader(document, ("loaders", name), content)
    return spec


def _top_level(
    name: str, workers: dict[str, Any] | str | None = None, loaders: dict[str, Any] | None = None
) -> ServiceSpec:
    return ServiceSpec(service_name("name", name))


def _check_labels(document: Document, labels: dict[str, str] | None) -> None:
    from loader.cluster.placement import check_labels  # and so Ray

    construct(document, ("workers",), check_labels, {"labels": labels or {}}, {})


def _held_loader(document: Document, place: Place, content: Any) -> bytes:
    for key in _NOT_HELD:
        if isinstance(content, dict) and key in content:
            raise document.error((*place, key), f"a service doesn't hold {key!r}. Remove it.")
    options = loader_options(document, place, content, Loader, {})
    construct(document, place, Loader, options, {})
    return pickle.dumps(options)
