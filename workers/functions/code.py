"""Packs a user's function for workers that may not be able to import the user's modules."""

import functools
import hashlib
import importlib
import io
import os
import pickle
import pkgutil
import site
import sys
import sysconfig
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from workers.columns.buffers import Memory
from workers.common.errors import ConfigError

# The last two are pickled by value anyway.
_OURS = ("loader", "workers", "_shardloader_native", "__main__", "__mp_main__")

_GLOBAL_GENERATORS = ("random:_inst", "numpy.random.mtrand:_rand", "torch:default_generator")

_registering = threading.Lock()


@dataclass(eq=False)
class Code:
    """A function, or a class to make one from. `folders` are where the trainer has its own modules."""

    key: str
    name: str
    pickled: Memory | str  # or why it can't be
    folders: tuple[str, ...]
    original: Any = field(default=None, repr=False)  # in the process that it came from

    def __getstate__(self) -> dict[str, Any]:
        self.require_pickled()
        return vars(self) | {"original": None}

    def require_pickled(self) -> None:
        if isinstance(self.pickled, str):
            raise ConfigError(
                f"{self.name} can't be sent to the workers: {self.pickled}. Give a class that makes such "
                "things in its __init__, or use executor='threads' or workers=0."
            )

    def snapshot(self) -> Any:
        """A new copy of the function as it was when it was given. If it can't be copied, the function."""
        if isinstance(self.pickled, str):
            return self.original
        # For what it imports only when it runs. All that it had imported already came with it.
        sys.path += [folder for folder in self.folders if folder not in map(os.path.abspath, sys.path)]
        importlib.invalidate_caches()
        try:
            return pickle.loads(self.pickled.data)
        except Exception:
            if self.original is None:
                raise
            return self.original


def packed(given: Callable[..., Any], wrap: Callable[[Any], Callable[..., Any]] = lambda fn: fn) -> Code:
    """It is pickled at once, so later changes to what it refers to don't change what it does."""
    function = wrap(given)
    name = getattr(function, "__name__", type(function).__name__)
    folders = tuple(path for path in map(os.path.abspath, sys.path) if not is_installed(path))
    try:
        pickled = _pickled(function, _own_modules())
    except Exception as error:
        try:  # the workers may have those modules all the same
            pickled = _pickled(function, [])
        except Exception:
            return Code(os.urandom(16).hex(), name, f"{error}", folders, wrap(_with_own_variables(given)))
    key = hashlib.blake2b(pickled, digest_size=16).hexdigest()
    return Code(key, name, np.frombuffer(pickled, np.uint8), folders, function)


def _with_own_variables(function: Callable[..., Any]) -> Callable[..., Any]:
    """As near to a snapshot as can be had without pickling. It shares the objects that they hold."""
    if not isinstance(function, FunctionType):
        return function
    cells = []
    for cell in function.__closure__ or ():
        try:
            cells.append(CellType(cell.cell_contents))
        except ValueError:  # a variable with no value yet
            cells.append(cell)
    copy = FunctionType(
        function.__code__, dict(function.__globals__), None, function.__defaults__, tuple(cells)
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


def _pickled(function: Callable[..., Any], by_value: list[ModuleType]) -> bytes:
    import cloudpickle

    names = (name for name in _GLOBAL_GENERATORS if name.partition(":")[0] in sys.modules)
    generators = {id(pkgutil.resolve_name(name)): name for name in names}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if id(value) in generators:  # as after `from random import choice`; a copy would never be seeded
                return pkgutil.resolve_name, (generators[id(value)],)
            if isinstance(value, type):
                return _untracked(super().reducer_override(value))
            if not isinstance(value, CodeType):
                return super().reducer_override(value)
            # From 3.1.3, cloudpickle drops the file's name, which a traceback needs to show the user's lines.
            make, parts = self.dispatch_table[CodeType](value)
            return make, tuple(value.co_filename if part == "<dynamic-code>" else part for part in parts)

    with _registering:
        registered = cloudpickle.list_registry_pickle_by_value()
        added = [module for module in by_value if module.__name__ not in registered]
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            Pickler(output := io.BytesIO()).dump(function)
            return output.getvalue()
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)


def _untracked(reduced: Any) -> Any:
    """Given a class's id, cloudpickle would overwrite the user's class, or an earlier snapshot of it."""
    if reduced is NotImplemented or not reduced[0].__name__.startswith("_make_skeleton"):
        return reduced
    make, (*arguments, _, extra), *rest = reduced
    return make, (*arguments, None, extra), *rest


def _own_modules() -> list[ModuleType]:
    """Those that aren't installed. A package with compiled parts can't go by value."""
    modules = [m for name, m in sys.modules.copy().items() if type(m) is ModuleType and m.__name__ == name]
    files = [(m, m.__name__.partition(".")[0], vars(m).get("__file__")) for m in modules]
    paths = [(module, package, path) for module, package, path in files if isinstance(path, str)]
    left_out = {*_OURS, *(package for _, package, path in paths if not path.endswith(".py"))}
    return [module for module, package, path in paths if package not in left_out and not is_installed(path)]


def is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path or path.startswith(_standard_folders())


@functools.cache  # finding them is slow, and a trainer has thousands of modules to ask about
def _standard_folders() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), site.USER_SITE or "\0"
