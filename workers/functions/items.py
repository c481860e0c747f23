"""Gets items from a user's object that has `__getitem__`."""

import functools
import inspect
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from workers.functions.library_settings import applied, library_settings

_MOST_SEARCHED = 256  # a larger container holds data, and no transforms

# An object that can't be pickled is shared by all the threads, with its open files.
_shared_lock = threading.RLock()


class ItemSource:
    """A worker runs a copy of this. Generators that the object keeps are seeded by the item's key."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.is_shared = False
        self._generators: list[Any] = []
        self._settings = library_settings()

    def set_up(self) -> None:
        self._generators = list(filter(_is_own_generator, attributes_of(self, set())))

    def in_use(self) -> AbstractContextManager[object]:
        """Entered around its calls."""
        return applied(self._settings)

    @property
    def gets_many(self) -> bool:
        return callable(getattr(self.dataset, "__getitems__", None)) and not self._generators

    def getter(self) -> Callable[[Any, int], Any]:
        """A function of an index and its key."""
        dataset = self.dataset
        return self._get if self._generators or self.is_shared else lambda index, _: dataset[index]

    def get_many(self, indices: list[Any]) -> Any:
        if not self.is_shared:
            return self.dataset.__getitems__(indices)
        with _shared_lock:
            return self.dataset.__getitems__(indices)

    @property
    def collates_plainly(self) -> bool:
        """Whether `collate` makes no draws, and uses no memory twice."""
        return False

    def collate(self, items: list[Any], key: int, lend: Callable[[int], Any]) -> Any:
        """For a subclass that makes its own batches. `lend` is that of a `CollatedWriter`."""
        return items

    def seed(self, key: int) -> None:
        for number, generator in enumerate(self._generators):
            _seed(generator, np.random.SeedSequence([key, 4, number]))

    def _get(self, index: Any, key: int) -> Any:
        self.seed(key)
        if not self.is_shared:
            return self.dataset[index]
        with _shared_lock:
            return self.dataset[index]


def attributes_of(value: Any, seen: set[int]) -> Iterator[Any]:
    """It, and all that its attributes lead to, in an order that is the same for every copy."""
    if not (id(value) in seen or inspect.ismodule(value) or inspect.isclass(value)):
        seen.add(id(value))
        yield value
        for member in _members(value):
            yield from attributes_of(member, seen)


def _is_own_generator(value: Any) -> bool:
    torch = sys.modules.get("torch")
    kinds = (np.random.Generator, np.random.RandomState, random.Random, *([torch.Generator] if torch else []))
    shared = (
        getattr(random.random, "__self__", None),
        np.random.mtrand._rand,
        torch and torch.default_generator,
    )
    return isinstance(value, kinds) and all(value is not each for each in shared)


def _members(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        members = value.values() if isinstance(value, dict) else value
        return list(members) if len(value) <= _MOST_SEARCHED else []
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__]
    return list(vars(value).values()) if inspect.getattr_static(value, "__dict__", None) else []


def _seed(generator: Any, sequence: np.random.SeedSequence) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(sequence).state
    else:
        seed = getattr(generator, "manual_seed", None) or generator.seed
        words = sequence.generate_state(2)
        seed(words if isinstance(generator, np.random.RandomState) else int(words.view(np.uint64)[0]))
