"""Explains a user's module that hides `loader` or `workers`, which are common names.

It imports neither, and is also installed as `_shardloader_command`, so that it runs when they are hidden.
"""

import importlib.util
import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder

# A file that each of our packages has, and a user's is unlikely to.
_MARKS = {"loader": "ndarray_iter.py", "workers": "legacy_names.py"}


def check(package: str) -> None:
    """Raise if importing it would find something else. That is never run."""
    with suppress(ValueError):  # from a stand-in that has no spec
        if problem := _problem(package, importlib.util.find_spec(package)):
            raise ImportError(f"{problem} Rename it, or move it into a package of your own.", name=package)


def in_working_folder() -> str:
    """What is wrong there, if anything. Ray puts that folder first on the path of a job's actors."""
    with suppress(OSError):
        for package in reversed(_MARKS):
            if problem := _problem(package, PathFinder.find_spec(package, [os.getcwd()])):
                return problem
    return ""


def main() -> None:
    """The `loader` command."""
    try:
        for package in _MARKS:
            check(package)
    except ImportError as error:
        sys.exit(f"error: {error}")
    importlib.import_module("loader.cli").main()


def _problem(package: str, spec: ModuleSpec | None) -> str:
    if spec is None or spec.origin is None:
        return ""
    folder = os.path.dirname(spec.origin) if spec.submodule_search_locations else None
    if folder and os.path.exists(os.path.join(folder, _MARKS[package])):
        return ""
    return f"{folder or spec.origin} hides Shardloader's own package {package!r}."
