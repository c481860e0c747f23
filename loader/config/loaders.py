"""Makes a loader from a YAML file whose keys are the constructors' arguments."""

import os
from collections.abc import Callable, Container, Mapping
from typing import Any

from loader.batching import BATCHINGS
from loader.config.datasets import dataset_of
from loader.config.keys import Built, arguments, construct, one_of
from loader.config.yaml_text import Place, read_yaml


def build(
    make_loader: Callable[..., Built], path: str | os.PathLike[str], overrides: Mapping[str, Any]
) -> Built:
    top, content = read_yaml(path)
    if isinstance(content, dict) and "loaders" in content:
        raise top.error(
            "is a service's config. Start it with `loader serve`, and get its loaders by loader.connect."
        )
    options = loader_options(top, content, make_loader, overrides)
    return construct(top, make_loader, options | dict(overrides), overrides)


def loader_options(
    place: Place, content: Any, make_loader: Callable[..., Any], given: Container[str] = ()
) -> dict[str, Any]:
    options = arguments(place, content, make_loader, given)
    if options.get("collate") is not None:
        raise (place / "collate").error("collate can be given only in Python, as an override.")
    if "dataset" not in given:
        options["dataset"] = dataset_of(place / "dataset", options["dataset"])
    if (batching := options.get("batching")) is not None:
        options["batching"] = one_of(place / "batching", batching, "batching", BATCHINGS)
    return options
