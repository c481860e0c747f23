"""Lets a pickle find a class under the name that an earlier release gave it."""

import functools
import pkgutil
import sys
from collections.abc import Mapping
from types import ModuleType


def register(modules: Mapping[str, Mapping[str, str]]) -> None:
    """For each former module, each of its classes with where that is now, as "module:name"."""
    for name, classes in modules.items():
        former = sys.modules[name] = ModuleType(name)
        vars(former)["__getattr__"] = functools.partial(_find, classes)


def _find(classes: Mapping[str, str], name: str) -> object:
    if name not in classes:
        raise AttributeError(name)
    return pkgutil.resolve_name(classes[name])


def moved_to(module: str, names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names.split()}
