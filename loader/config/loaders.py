"""Makes a loader from a YAML file whose keys are the constructors' arguments."""

import os
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

from loader.batching import Buckets, Packed, TokenBudget
from loader.config.datasets import dataset_of
from loader.config.keys import Built, arguments, construct, one_of
from loader.config.yaml_text import Document, Place

_BATCHINGS = {each.__name__: each for each in (Buckets, TokenBudget, Packed)}


def build(
    make_loader: Callable[..., Built], path: str | os.PathLike[str], overrides: Mapping[str, Any]
) -> Built:
    document = Document(Path(path))
    if isinstance(document.content, dict) and "loaders" in document.content:
        raise document.error(
            (), "is a service's config. Start it with `loader serve`, and get its loaders by loader.connect."
        )
    options = loader_options(document, (), document.content, make_loader, overrides)
    return construct(document, (), make_loader, options | dict(overrides), overrides)


def loader_options(
    document: Document,
    place: Place,
    content: Any,
    make_loader: Callable[..., Any],
    given: Container[str] = (),
) -> dict[str, Any]:
    options = arguments(document, place, content, make_loader, given)
    if "dataset" not in given:
        options["dataset"] = dataset_of(document, (*place, "dataset"), options["dataset"])
    if (batching := options.get("batching")) is not None:
        options["batching"] = one_of(document, (*place, "batching"), batching, "batching", _BATCHINGS)
    return options
