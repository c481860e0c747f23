"""Runs a user's function so that its random draws depend on the record, and not on what ran before."""

import importlib
import inspect
import pickle
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workers.columns.buffers import Memory
from workers.common.errors import ConfigError

KEPT = "kept"

# The generators are the whole process's, and two loaders may run in it.
_generators = threading.RLock()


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
                "things in its __init__, or use workers=0."
            )


class Sieve:
    """A filter's test of one record, as a function of many rows."""

    __module__ = "workers.user_code"  # its pickle is part of the key that verdicts are cached under

    def __init__(self, test: Callable[..., Any]) -> None:
        self.__name__ = getattr(test, "__name__", type(test).__name__)
        self._test: Any = test

    def __call__(self, rows: dict[str, Any]) -> dict[str, Any]:
        if inspect.isclass(self._test):
            self._test = self._test()
        records = (dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True))
        return {KEPT: np.array([bool(self._test(record)) for record in records])}


class UserFunction:
    """Set up once in each process."""

    def __init__(self, code: Code) -> None:
        self.name = code.name
        self.draws_in_batches = False
        try:
            with kept_generators():
                _seed_generators(0)
                function: Any = code.original or _unpickled(code)
                made: Any = function() if inspect.isclass(function) else function
        except Exception as error:
            raise ConfigError(
                f"{code.name} can't be set up. Every node needs what it imports.\n{told(error)}"
            ) from None
        self._function = made
        self._takes_rng = _takes_rng(made)

    def __call__(self, argument: Any, keys: list[int], is_batch: bool) -> Any:
        """Within `kept_generators`. The global generators follow the first key."""
        _seed_generators(keys[0])
        if not self._takes_rng:
            return self._function(argument)
        rngs = [np.random.default_rng([key, 1]) for key in keys]
        return self._function(argument, **{self._takes_rng: rngs if is_batch else rngs[0]})

    def has_drawn(self, key: int) -> bool:
        """Whether the call with this first key used a global generator."""
        after = _next_draws()
        _seed_generators(key)
        return after != _next_draws()


@contextmanager
def kept_generators() -> Iterator[None]:
    """With workers=0 they are the trainer's own."""
    with _generators:
        torch = _torch_generator()
        states = random.getstate(), np.random.get_state(), torch and torch.get_state()
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            if torch:
                torch.set_state(states[2])


def has_torch() -> bool:
    return _torch_generator() is not None


def told(error: BaseException) -> str:
    """The traceback, from the user's first frame."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("workers."):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _seed_generators(key: int) -> None:
    """Each differently, since all three are the same algorithm."""
    random.seed(key << 2 | 2)
    np.random.seed([key & 0xFFFFFFFF, key >> 32, 3, 0])
    if torch := _torch_generator():
        torch.manual_seed(key)


def _next_draws() -> tuple[Any, ...]:
    torch = _torch_generator()
    return random.random(), np.random.random(), torch and torch.get_state().numpy().tobytes()


def _unpickled(code: Code) -> Any:
    # For what it imports only when it runs. All that it had imported already came with it.
    sys.path += [folder for folder in code.folders if folder not in sys.path]
    importlib.invalidate_caches()
    assert not isinstance(code.pickled, str)
    return pickle.loads(code.pickled.data)


def _takes_rng(function: Callable[..., Any]) -> str | None:
    """The name of its second parameter, if that has no default or is called rng."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None
    named = [p for p in parameters[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return next((p.name for p in named if p.default is p.empty or p.name in ("rng", "rngs")), None)
