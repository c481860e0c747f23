"""Lets the datasets and loaders that earlier releases pickled find their classes, which have since moved."""

import sys
from types import ModuleType

from loader.plans import base as plans
from loader.sources import arrays, blends, concat, files, layouts, mapped, pictures, subsets, zipped

_SUCCESSORS = {
    "array_source": [arrays],
    "blend_sources": [blends],
    "concat_source": [concat],
    "derived_sources": [mapped, pictures],
    "file_source": [files],
    "layouts": [layouts],
    "plan": [plans],
    "source": [files],
    "subset_source": [subsets],
    "zip_source": [zipped],
}


def register() -> None:
    for name, successors in _SUCCESSORS.items():
        former = sys.modules[f"loader.{name}"] = ModuleType(f"loader.{name}")
        for successor in successors:
            vars(former).update(
                {key: each for key, each in vars(successor).items() if isinstance(each, type)}
            )
