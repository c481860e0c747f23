"""Memory that is used again and again, since fresh pages cost more than the copies made into them."""

import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Memory: TypeAlias = NDArray[np.uint8]
Allocate: TypeAlias = Callable[[int], Memory]

ALIGNMENT = 64  # as Arrow recommends
_SMALLEST_RECYCLED = 1 << 16  # malloc reuses smaller blocks by itself
_SMALLEST_POOLED, _MOST_SPARE = 1 << 20, 1.25


def fresh(size: int) -> Memory:
    return np.empty(size, np.uint8)


def _address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


class Arena:
    """Hands out aligned slices of one block, and fresh memory once that is full."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._start = _address(memory)
        self._used = -self._start % ALIGNMENT

    def allocate(self, size: int) -> Memory:
        if size > len(self._memory) - self._used:
            return fresh(size)
        start = self._used
        self._used += size + -size % ALIGNMENT
        return self._memory[start : start + size]

    def offset_of(self, array: NDArray[Any]) -> int | None:
        """Where in the block a contiguous array lies, if it does."""
        offset = _address(array) - self._start
        return offset if 0 <= offset <= len(self._memory) - array.nbytes else None


class OverBudget(BaseException):
    """Not an Exception, so that no reader takes it for a record's fault."""


class Budget:
    """Counts the memory that one request asks for, and stops it before that passes `most`."""

    def __init__(self, most: float = math.inf) -> None:
        self.most = most
        self.spent = 0
        self.peak = 0

    def spend(self, size: int) -> None:
        self.spent += size
        self.peak = max(self.peak, self.spent)
        if self.spent > self.most:
            raise OverBudget


@dataclass(slots=True)
class Counted:
    """An `Allocate` that spends from a budget."""

    allocate: Allocate
    budget: Budget

    def __call__(self, size: int) -> Memory:
        self.budget.spend(size)
        return self.allocate(size)


def budget_of(allocate: Allocate) -> Budget:
    """For code that also takes memory from elsewhere."""
    return allocate.budget if isinstance(allocate, Counted) else Budget()


class Block:
    """Memory of this process alone."""

    def __init__(self, size: int) -> None:
        self.memory = fresh(size)


AnyBlock = TypeVar("AnyBlock", bound=Block)


class Recycler(Generic[AnyBlock]):
    """Lends blocks, each again once the last view of it is gone.

    It remembers its last `keep` loans. A block that falls out of those, being surplus or long in use,
    is freed with its last view.
    """

    def __init__(self, make: Callable[[int], AnyBlock], keep: int) -> None:
        self._make = make
        self._keep = keep
        self._loans: dict[int, tuple[AnyBlock, weakref.ref[Memory]]] = {}  # by serial number
        self._serial = 0
        self._lock = threading.Lock()

    def lend(self, size: int) -> tuple[AnyBlock, Memory]:
        """A block of at least `size` bytes, and the view of all of it that keeps it on loan."""
        # Rounding up lets a block serve the similar sizes that follow. Untouched pages cost nothing.
        capacity = 1 << max(size - 1, 1).bit_length()
        with self._lock:
            block = self._take_free(capacity) or self._make(capacity)
            view = _own_view(block.memory)
            self._serial += 1
            self._loans[self._serial] = (block, weakref.ref(view))
            self._loans.pop(self._serial - self._keep, None)
        return block, view

    def allocate(self, size: int) -> Memory:
        return fresh(size) if size < _SMALLEST_RECYCLED else self.lend(size)[1][:size]

    def retire(self, block: Block) -> None:
        """Never lend this block again."""
        with self._lock:
            self._loans = {serial: loan for serial, loan in self._loans.items() if loan[0] is not block}

    def _take_free(self, capacity: int) -> AnyBlock | None:
        # The newest is the likeliest to be in the CPU's cache.
        for serial, (block, view) in reversed(self._loans.items()):
            if view() is None and capacity <= len(block.memory) <= 4 * capacity:
                del self._loans[serial]
                return block
        return None


class Pool:
    """Lends blocks of about the size that is asked for, each again once the last view of it is gone.

    Before it makes a block it frees as much that is unused, so it never has more than was once in use.
    """

    def __init__(self) -> None:
        self._loans: list[tuple[Memory, weakref.ref[Memory]]] = []
        self._lock = threading.Lock()

    @property
    def unused_bytes(self) -> int:
        return sum(len(block) for block, view in list(self._loans) if view() is None)

    def allocate(self, size: int) -> Memory:
        if size < _SMALLEST_POOLED:
            return fresh(size)
        with self._lock:
            unused = [loan for loan in self._loans if loan[1]() is None]
            fitting = [loan for loan in unused if size <= len(loan[0]) <= _MOST_SPARE * size]
            sizes = np.cumsum([len(block) for block, _ in unused])
            gone = set(map(id, fitting[:1] or unused[: np.searchsorted(sizes, size) + 1]))
            block = fitting[0][0] if fitting else fresh(size + size // 16)  # so that the next few may fit
            view = _own_view(block)
            self._loans = [
                *(loan for loan in self._loans if id(loan) not in gone),
                (block, weakref.ref(view)),
            ]
        return view[:size]


def _own_view(memory: Memory) -> Memory:
    """Through a memoryview, so that NumPy makes this array the base of every view taken from it."""
    return np.frombuffer(memory.data, np.uint8)
