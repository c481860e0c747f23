"""What a user's function offers to the op that calls it."""

import functools
import inspect
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from workers.common.errors import ConfigError
from workers.functions.code import Code
from workers.functions.items import ItemSource
from workers.pickling.classes import IN_USE

_EPOCHS_KEPT = 2  # since requests for two overlap


class Watched(NamedTuple):
    """What some calls returned, and the libraries whose global generators they drew from.

    `is_void` if they imported torch, whose generator was then neither seeded nor watched.
    """

    value: Any
    drawn: frozenset[str] = frozenset()
    is_void: bool = False


class UserFunction(ABC):
    """A worker has one for each `Code`. Subclasses differ in what they do about the global generators.

    The attributes are what the calls so far have shown. They change how it is run, and never its results.
    """

    def __init__(self, code: Code) -> None:
        self.code = code
        self.rows_done = 0
        self.drawn: frozenset[str] = frozenset()
        self.has_drawn_lately = False
        self.takes_draws = False  # as its `rng` or `epoch`

    @abstractmethod
    def running(self, epoch: int) -> AbstractContextManager["Instance"]:
        """Sets the function up if need be. All calls are made within it."""

    @abstractmethod
    def watched(self, key: int, work: Callable[[], Any], is_reseeding: bool = False) -> Watched:
        """Runs `work` with the generators seeded by the key.

        `is_reseeding` if it calls `reseed`, whose generators then aren't watched.
        """

    def reseed(self, key: int) -> None:  # noqa: B027
        """Seeds just the generators that the function is known to use."""

    def seed(self, key: int) -> None:  # noqa: B027
        """Seeds all the generators."""

    def unwatched(self, work: Callable[[], Any]) -> Any:
        """Runs `work` with the generators as they are."""
        return work()


class Instance:
    """The function itself or, for a class, an object made from it."""

    def __init__(self, code: Code) -> None:
        try:
            function, self.classes = code.snapshot()
            self.function: Any = function() if _makes_functions(function) else function
            if isinstance(self.function, ItemSource):
                self.function.set_up()
        except Exception as error:
            advice = " Every node needs what it imports." * isinstance(error, ImportError)
            raise ConfigError(f"{code.name} can't be set up.{advice}\n{user_traceback(error)}") from error
        self._rng_name, self._takes_epoch = _extra_parameters(self.function)

    @property
    def takes_draws(self) -> bool:
        return self._takes_epoch or self._rng_name is not None

    def bound(self, epoch: int) -> Callable[[Any, int | list[int]], Any]:
        """As a function of its argument and its rows' keys. It gets `rng` and `epoch` if it takes them."""
        function = functools.partial(self.function, epoch=epoch) if self._takes_epoch else self.function
        if (name := self._rng_name) is None:
            return lambda argument, _: function(argument)
        return lambda argument, keys: function(argument, **{name: _rngs(keys)})


class Instances:
    """Keeps a function's instance, or one for each recent epoch if it lasts only that long."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._kept: LRUCache[int, Instance] = LRUCache(_EPOCHS_KEPT)

    @contextmanager
    def in_use(self, epoch: int, make: Callable[[Code], Instance]) -> Iterator[Instance]:
        if (key := epoch * self._code.lasts_an_epoch) not in self._kept:
            self._kept[key] = make(self._code)
        instance = self._kept[key]
        token = IN_USE.set(instance.classes)
        try:
            with instance.function.in_use() if isinstance(instance.function, ItemSource) else nullcontext():
                yield instance
        finally:
            IN_USE.reset(token)


def user_traceback(error: BaseException) -> str:
    """From the user's first frame."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("workers.", "loader.")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _makes_functions(given: Any) -> bool:
    """Any other class, such as `list`, is itself the function."""
    return inspect.isclass(given) and any("__call__" in vars(base) for base in given.__mro__)


def _rngs(keys: int | list[int]) -> Any:
    return list(map(_rngs, keys)) if isinstance(keys, list) else np.random.default_rng([keys, 1])


def _extra_parameters(function: Any) -> tuple[str | None, bool]:
    """The name of the one for `rng`, which has no default or is called that, and whether one is `epoch`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None, False
    named = [p for p in parameters[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    wanted = [p.name for p in named if p.default is p.empty or p.name in ("rng", "rngs")]
    return next((name for name in wanted if name != "epoch"), None), "epoch" in wanted
