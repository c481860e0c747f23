"""Tells two functions apart for a cache key, by their code and the plain values that it names.

A function's pickle won't do, since it changes when its file is moved or edited elsewhere, and holds all of
any object that the function refers to, such as a job's options with its rank among them.
"""

import functools
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from workers.functions.code import is_installed

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)


def outline_of(function: object) -> str:
    """The same in every process, and wherever the function's file lies."""
    return hashlib.blake2b(ascii(_Outliner().of_callable(function)).encode(), digest_size=16).hexdigest()


class _Outliner:
    def __init__(self) -> None:
        self._seen: dict[int, object] = {}  # which keeps each alive, so that no id is used twice

    def of_callable(self, value: object) -> object:
        """A class or an object stands for its methods, and for the attributes that those name."""
        if isinstance(value, FunctionType | MethodType | functools.partial):
            return self._of(value, frozenset())
        kind = value if inspect.isclass(value) else type(value)
        members = (getattr(each, "__func__", each) for base in kind.__mro__ for each in vars(base).values())
        methods = sorted(filter(_is_own_function, members), key=lambda method: method.__qualname__)
        names = frozenset(name for method in methods for name in _names_in(method.__code__))
        return kind.__qualname__, self._of(methods, names), self._of(kind, names), self._of(value, names)

    def _of(self, value: Any, names: frozenset[str]) -> object:
        """`names` are those in the code that refers to it."""
        match value:
            case _ if isinstance(value, _PLAIN):
                return value
            case tuple():
                return [self._of(each, names) for each in value]
            case set() | frozenset():
                return sorted(ascii(each) for each in value if isinstance(each, _PLAIN))
            case np.ndarray() if not value.dtype.hasobject:
                return value.shape, value.dtype.str, hashlib.blake2b(value.tobytes()).digest()
            case CodeType():
                return value.co_code, value.co_names, self._of(value.co_consts, names)
            case _ if id(value) in self._seen:
                return None
        self._seen[id(value)] = value
        match value:
            case list():
                return self._of(tuple(value), names)
            case functools.partial():
                used = frozenset(_names_in(getattr(value.func, "__code__", None)))
                return self.of_callable(value.func), self._of((value.args, *value.keywords.items()), used)
            case MethodType():
                return value.__name__, self.of_callable(value.__self__)
            case FunctionType():
                return self._of_function(value) if _is_own_function(value) else value.__qualname__
        members = value if type(value) is dict else getattr(value, "__dict__", {})
        if inspect.ismodule(value) and is_installed(members.get("__file__") or "site-packages"):
            return value.__name__
        return [(name, self._of(members[name], names)) for name in sorted(names) if name in members]

    def _of_function(self, function: FunctionType) -> object:
        names = frozenset(_names_in(function.__code__))
        used: list[Any] = [function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).items()]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable with no value yet
                used.append(cell.cell_contents)
        scope: Mapping[str, Any] = function.__globals__
        used += [scope[name] for name in sorted(names) if name in scope and not name.startswith("__")]
        return self._of(used, names)


def _names_in(code: CodeType | None) -> Iterator[str]:
    """Of globals and attributes, and any text, which may be a key."""
    yield from code.co_names if code else ()
    for constant in code.co_consts if code else ():
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _is_own_function(value: object) -> bool:
    return isinstance(value, FunctionType) and not is_installed(value.__code__.co_filename)
