"""Runs a user's function with the global generators seeded by the record, and restores them afterwards."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from workers.functions.base import Instance, UserFunction

# The generators are the whole process's, and two loaders may run in it.
_generators = threading.RLock()


class SeededFunction(UserFunction):
    """For where nothing else draws meanwhile: in a Ray worker, or inline while the trainer waits."""

    _instance: Instance | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        with _generators:
            torch = torch_generator()
            states = random.getstate(), np.random.get_state(), torch and torch.get_state()
            try:
                if self._instance is None:
                    _seed_generators(0)
                    self._instance = Instance(self.code)
                yield
            finally:
                random.setstate(states[0])
                np.random.set_state(states[1])
                if torch:
                    torch.set_state(states[2])

    def __call__(self, argument: Any, keys: list[int], is_batch: bool) -> Any:
        assert self._instance is not None
        torch = torch_generator()
        _seed_generators(keys[0])
        returned = self._instance(argument, keys, is_batch)
        # If the call imported torch, its generator was unseeded.
        return returned if torch_generator() is torch else self(argument, keys, is_batch)

    def has_drawn(self, key: int) -> bool:
        after = _next_draws()
        _seed_generators(key)
        return after != _next_draws()


def torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _seed_generators(key: int) -> None:
    """Each differently, since all three are the same algorithm."""
    random.seed(key << 2 | 2)
    np.random.seed([key & 0xFFFFFFFF, key >> 32, 3, 0])
    if torch := torch_generator():
        torch.manual_seed(key)


def _next_draws() -> tuple[Any, ...]:
    torch = torch_generator()
    return random.random(), np.random.random(), torch and torch.get_state().numpy().tobytes()
