"""Runs a user's function with the global generators seeded by the record, and restores them afterwards."""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from workers.functions.base import Instance, Instances, UserFunction, Watched
from workers.functions.code import Code

Value = TypeVar("Value")

# The generators are the whole process's, and two loaders may run in it.
_lock = threading.RLock()


class _Generator(NamedTuple):
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    next_draw: Callable[[], object]

    def has_moved_since(self, key: int) -> bool:
        """Since it was seeded by the key. This is quicker than comparing states."""
        found = self.next_draw()
        self.seed(key)
        return found != self.next_draw()


def torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


# Each is seeded differently, since all three are the same algorithm.
_GENERATORS = {
    "random": _Generator(
        lambda key: random.seed(key << 2 | 2),
        random.getstate,
        random.setstate,
        random.random,
    ),
    "numpy": _Generator(
        lambda key: np.random.seed([key & 0xFFFFFFFF, key >> 32, 3, 0]),
        lambda: np.random.get_state(legacy=False),
        lambda state: np.random.set_state(state),
        lambda: np.random.random(),
    ),
    "torch": _Generator(
        lambda key: torch_generator().manual_seed(key),
        lambda: torch_generator().get_state(),
        lambda state: torch_generator().set_state(state),
        lambda: torch_generator().get_state().numpy().tobytes(),
    ),
}


def _imported() -> dict[str, _Generator]:
    return {name: each for name, each in _GENERATORS.items() if name != "torch" or torch_generator()}


@contextmanager
def seeded(key: int | None = None) -> Iterator[None]:
    """The generators are restored afterwards. With a key, they start from it."""
    with _lock:
        states = [(each, each.get_state()) for each in _imported().values()]
        try:
            if key is not None:
                _seed_all(key)
            yield
        finally:
            for each, state in states:
                each.set_state(state)


def with_no_draws(work: Callable[[], Value]) -> Value | None:
    """None if it drew from a global generator."""
    with seeded(0):
        value = work()
        return None if any(each.has_moved_since(0) for each in _imported().values()) else value


def _seed_all(key: int) -> None:
    for each in _imported().values():
        each.seed(key)


class SeededFunction(UserFunction):
    """For where nothing else draws meanwhile: in a Ray worker, or inline while the trainer waits."""

    def __init__(self, code: Code) -> None:
        super().__init__(code)
        self._instances = Instances(code)
        self._may_read_generators = code.may_read_generators
        self._reseeded: list[Callable[[int], object]] = []

    @contextmanager
    def running(self, epoch: int) -> Iterator[Instance]:
        with seeded(), self._instances.in_use(epoch, _seeded_instance) as instance:
            yield instance

    def watched(self, key: int, work: Callable[[], Any], is_reseeding: bool = False) -> Watched:
        generators = _imported()
        _seed_all(key)
        known = [name for name in generators if name in self.drawn or self._may_read_generators]
        self._reseeded = [generators[name].seed for name in known]
        watched = generators.keys() - known if is_reseeding else generators
        value = work()
        drawn = frozenset(name for name in watched if generators[name].has_moved_since(key))
        return Watched(value, drawn, is_void=len(_imported()) > len(generators))

    def seed(self, key: int) -> None:
        _seed_all(key)

    def reseed(self, key: int) -> None:
        for seed in self._reseeded:
            seed(key)


def _seeded_instance(code: Code) -> Instance:
    _seed_all(0)
    return Instance(code)
