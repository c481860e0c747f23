"""Lets a user's class come back from a worker as itself.

A class that isn't installed reaches a worker as a copy. An object of that copy is pickled with the class's
name, which stands for the original in the trainer, and for its own copy in another of the user's functions.
"""

import functools
import pickle
import pkgutil
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from workers.pickling.by_value import SCRIPT_NAMES, by_value

# A copy goes with every pickle, for a process that has never seen the class. It must stay small.
_MOST_COPY_BYTES = 32 << 10

_KNOWN: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()

# The copies that came with the function which is running.
IN_USE: ContextVar[Mapping[str, type] | None] = ContextVar("classes", default=None)


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def note_original(kind: type) -> None:
    _KNOWN[name_of(kind)] = kind


def reduced_class(kind: type) -> Any:
    """NotImplemented for a class that any process can import."""
    name = name_of(kind)
    if kind.__module__ == "builtins" or (kind.__module__ not in SCRIPT_NAMES and _imported(name) is kind):
        return NotImplemented
    _KNOWN.setdefault(name, kind)
    return find_class, (name, _copy_of(kind))


def find_class(name: str, copy: bytes) -> type:
    found = (IN_USE.get() or {}).get(name) or _KNOWN.get(name) or _imported(name)
    if found is None and not copy:
        raise pickle.UnpicklingError(f"The class {name} is unknown here. Define it in an installed module.")
    return found or _KNOWN.setdefault(name, pickle.loads(copy))


def _imported(name: str) -> type | None:
    with suppress(ValueError, AttributeError):
        if name.partition(":")[0] in sys.modules and isinstance(found := pkgutil.resolve_name(name), type):
            return found
    return None


@functools.lru_cache(256)
def _copy_of(kind: type) -> bytes:
    import cloudpickle

    with suppress(Exception), by_value():
        if len(copy := cloudpickle.dumps(kind)) <= _MOST_COPY_BYTES:
            return bytes(copy)
    return b""
