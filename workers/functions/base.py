"""What a user's function offers to the op that calls it."""

import inspect
import traceback
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from workers.common.errors import ConfigError
from workers.functions.code import Code


class UserFunction(ABC):
    """A worker has one for each `Code`. Subclasses differ in what they do about the global generators."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.draws_in_batches = False

    @abstractmethod
    def running(self) -> AbstractContextManager[None]:
        """Sets the function up if need be. All calls are made within it."""

    @abstractmethod
    def __call__(self, argument: Any, keys: list[int], is_batch: bool) -> Any:
        """`keys` seed its draws, one for each record."""

    def has_drawn(self, key: int) -> bool:
        """Whether the last call, which had this first key, used a global generator."""
        return False


class Instance:
    """The function itself or, for a class, an object made from it. It is given `rng` if it takes one."""

    def __init__(self, code: Code) -> None:
        try:
            function: Any = code.snapshot()
            self._function: Any = function() if inspect.isclass(function) else function
        except Exception as error:
            advice = "Every node needs what it imports."
            raise ConfigError(f"{code.name} can't be set up. {advice}\n{user_traceback(error)}") from None
        self._rng_name = _rng_name(self._function)

    def __call__(self, argument: Any, keys: list[int], is_batch: bool) -> Any:
        if not self._rng_name:
            return self._function(argument)
        rngs = [np.random.default_rng([key, 1]) for key in keys]
        return self._function(argument, **{self._rng_name: rngs if is_batch else rngs[0]})


def user_traceback(error: BaseException) -> str:
    """From the user's first frame."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("workers."):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _rng_name(function: Any) -> str | None:
    """The name of its second parameter, if that has no default or is called rng."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None
    named = [p for p in parameters[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return next((p.name for p in named if p.default is p.empty or p.name in ("rng", "rngs")), None)
