"""Packs a user's function for workers that may not be able to import the user's modules."""

import functools
import hashlib
import importlib
import io
import os
import pickle
import pkgutil
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from workers.columns.buffers import Memory
from workers.common.errors import ConfigError
from workers.functions.arrays import writable_copies
from workers.native import kernels
from workers.pickling.arrays import reduced_mapping, reduced_tensor
from workers.pickling.by_value import SCRIPT_NAMES, by_value
from workers.pickling.classes import name_of, note_original

_OURS = ("loader", "workers", "_shardloader_native")

_GLOBAL_GENERATORS = ("random:_inst", "numpy.random.mtrand:_rand", "torch:default_generator")

_MAKES_CLASS = "_make_skeleton"  # the start of the names of cloudpickle's functions that do

# Code that names one of these may use a global generator without moving it.
_READS_GENERATORS = re.compile(rb"(?<!_)get_?(rng_)?state|get_bit_generator|initial_seed|fork_rng")

_LEAST_BUFFER_BYTES = 64 << 10

# Two threads in `invalidate_caches` may delete the same entry, which raises a KeyError.
_import_path = threading.Lock()
os.register_at_fork(
    before=_import_path.acquire, after_in_parent=_import_path.release, after_in_child=_import_path.release
)


class Snapshot(NamedTuple):
    function: Any
    classes: dict[str, type]  # the copies that came with it, by name


@dataclass(eq=False)
class Code:
    """A function, or a class to make one from.

    folders: where the trainer has its own modules.
    buffers: the large arrays that the pickle leaves out.
    is_live: the function itself is run and not a snapshot, in the process that it came from.
    lasts_an_epoch: each epoch gets a new snapshot, so what the function changed in itself is undone.
    """

    key: str
    name: str
    pickled: Memory | str  # or why it can't be
    folders: tuple[str, ...]
    original: Any = field(default=None, repr=False)  # in the process that it came from
    buffers: tuple[Memory, ...] = ()
    is_live: bool = False
    lasts_an_epoch: bool = False

    def __getstate__(self) -> dict[str, Any]:
        self.require_pickled()
        return {each.name: getattr(self, each.name) for each in fields(self)} | {"original": None}

    def require_pickled(self) -> None:
        if isinstance(self.pickled, str):
            raise ConfigError(f"{self.name} can't be sent to the workers: {self.pickled}")

    @property
    def may_read_generators(self) -> bool:
        return isinstance(self.pickled, str) or bool(_READS_GENERATORS.search(self.pickled.data))

    def snapshot(self) -> Snapshot:
        """A new copy of the function as it was when it was given. If it can't be copied, the function."""
        if isinstance(self.pickled, str) or (self.is_live and self.original is not None):
            return Snapshot(self.original, {})
        # For what it imports only when it runs. All that it had imported already came with it.
        with _import_path:
            sys.path += [folder for folder in self.folders if folder not in map(os.path.abspath, sys.path)]
            importlib.invalidate_caches()
        buffers = writable_copies(self.key, self.buffers) if self.original is None else self.buffers
        try:
            return _Unpickler(io.BytesIO(self.pickled.data), buffers=buffers).snapshot()
        except Exception:
            if self.original is None:
                raise
            return Snapshot(self.original, {})


class _Unpickler(pickle.Unpickler):
    def snapshot(self) -> Snapshot:
        self._made: list[type] = []
        return Snapshot(self.load(), {name_of(kind): kind for kind in self._made})

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)

        def make_class(*arguments: Any) -> type:
            self._made.append(found(*arguments))
            return self._made[-1]

        return make_class if name.startswith(_MAKES_CLASS) else found


def packed(given: Callable[..., Any], wrap: Callable[[Any], Callable[..., Any]] = lambda fn: fn) -> Code:
    """It is pickled at once, so later changes to what it refers to don't change what it does."""
    function = wrap(given)
    code = _packed(function, getattr(function, "__name__", type(function).__name__), holds_data=False)
    if not isinstance(code.pickled, str):
        return code
    advice = "Give a class that makes such things in its __init__, or use executor='threads' or workers=0."
    return replace(code, pickled=f"{code.pickled}. {advice}", original=wrap(_with_own_variables(given)))


def packed_data(holder: object, name: str) -> Code:
    """For an object that may hold much data. Its large arrays aren't copied, and mapped ones go by path."""
    return _packed(holder, name, holds_data=True)


def _packed(function: Any, name: str, holds_data: bool) -> Code:
    folders = tuple(path for path in map(os.path.abspath, sys.path) if not is_installed(path))
    try:
        pickled, buffers = _pickled(function, _own_modules(), holds_data)
    except Exception as error:
        try:  # the workers may have those modules all the same
            pickled, buffers = _pickled(function, [], holds_data)
        except Exception:
            return Code(os.urandom(16).hex(), name, f"{error}", folders, function)
    digest = hashlib.blake2b(pickled, digest_size=16)
    for buffer in buffers:  # a CRC is ten times as quick
        digest.update(b"%d %d " % (len(buffer), kernels.crc32c(buffer)))
    return Code(digest.hexdigest(), name, np.frombuffer(pickled, np.uint8), folders, function, tuple(buffers))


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


def _pickled(function: Any, modules: list[ModuleType], holds_data: bool) -> tuple[bytes, list[Memory]]:
    import cloudpickle

    buffers: list[Memory] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= _LEAST_BUFFER_BYTES:
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return not is_large

    names = (name for name in _GLOBAL_GENERATORS if name.partition(":")[0] in sys.modules)
    generators = {id(pkgutil.resolve_name(name)): name for name in names}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if id(value) in generators:  # as after `from random import choice`; a copy would never be seeded
                return pkgutil.resolve_name, (generators[id(value)],)
            if isinstance(value, type):
                return _untracked(value, super().reducer_override(value))
            for reduce in (reduced_mapping, reduced_tensor) if holds_data else ():
                if (reduced := reduce(value)) is not NotImplemented:
                    return reduced
            if not isinstance(value, CodeType):
                return super().reducer_override(value)
            # From 3.1.3, cloudpickle drops the file's name, which a traceback needs to show the user's lines.
            make, parts = self.dispatch_table[CodeType](value)
            return make, tuple(value.co_filename if part == "<dynamic-code>" else part for part in parts)

    with by_value(modules):
        Pickler(output := io.BytesIO(), 5, is_in_band if holds_data else None).dump(function)
    return output.getvalue(), buffers


def _untracked(kind: type, reduced: Any) -> Any:
    """Given a class's id, cloudpickle would overwrite the user's class, or an earlier snapshot of it."""
    if reduced is NotImplemented or not reduced[0].__name__.startswith(_MAKES_CLASS):
        return reduced
    note_original(kind)
    make, (*arguments, _, extra), *rest = reduced
    if make.__name__.endswith("class") and kind.__qualname__ != kind.__name__:  # which it would leave out
        arguments[-1] = arguments[-1] | {"__qualname__": kind.__qualname__}
    return make, (*arguments, None, extra), *rest


def _own_modules() -> list[ModuleType]:
    """Those that aren't installed, besides the script. A package with compiled parts can't go by value."""
    modules = [m for name, m in sys.modules.copy().items() if type(m) is ModuleType and m.__name__ == name]
    files = [(m, m.__name__.partition(".")[0], vars(m).get("__file__")) for m in modules]
    paths = [(module, package, path) for module, package, path in files if isinstance(path, str)]
    left_out = {*_OURS, *SCRIPT_NAMES, *(package for _, package, path in paths if not path.endswith(".py"))}
    return [module for module, package, path in paths if package not in left_out and not is_installed(path)]


def is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path or path.startswith(_standard_folders())


@functools.cache  # finding them is slow, and a trainer has thousands of modules to ask about
def _standard_folders() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), site.USER_SITE or "\0"
