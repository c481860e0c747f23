"""Checks shared by the public constructors."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import ParamSpec, TypeGuard, TypeVar, get_args

from workers.common.errors import ConfigError, suggest

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def explains_misspelling(init: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make an unknown keyword a ConfigError with a suggestion, and keep the signature as it is."""
    known = list(inspect.signature(init).parameters)[1:]
    owner = init.__qualname__.partition(".")[0]

    @functools.wraps(init)
    def checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for name in kwargs:
            if name not in known:
                raise ConfigError(f"{owner} has no option {name!r}. {suggest(name, known)}")
        return init(*args, **kwargs)

    return checked


def is_integer(value: object) -> TypeGuard[int]:
    """True for Python's and NumPy's integers, but not for booleans."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def whole_number(name: str, value: object, least: int = 0) -> int:
    if not is_integer(value) or value < least:
        raise ConfigError(f"{name} is {value!r}. Give a whole number, {least} or more.")
    return int(value)


def check_choice(name: str, value: object, choices: object) -> None:
    """`choices` is a Literal of strings."""
    if not isinstance(value, str) or value not in get_args(choices):
        raise ConfigError(f"{name} is {value!r}. {suggest(value, get_args(choices))}")


def byte_size(name: str, size: object) -> int:
    advice = "Give a number of bytes, or a size such as '512MiB'."
    if isinstance(size, bool):
        raise ConfigError(f"{name} is {size!r}. {advice}")
    if isinstance(size, str):
        import pydantic

        try:
            size = pydantic.TypeAdapter(pydantic.ByteSize).validate_python(size)
        except pydantic.ValidationError:
            raise ConfigError(f"{name} is {size!r}. {advice}") from None
    return whole_number(name, size, least=1)
