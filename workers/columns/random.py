"""Random numbers that depend on the seed, the epoch, the record and what they are for, and nothing else."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workers.columns.column import Array, Numbers

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def mixed(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ numbers >> np.uint64(shift)) * np.uint64(factor)
    return numbers ^ numbers >> np.uint64(31)


def hashed(text: str) -> NDArray[np.uint64]:
    """One number, in an array."""
    return np.frombuffer(hashlib.blake2b(text.encode(), digest_size=8).digest(), "<u8")


def digests_of(texts: Iterable[str]) -> NDArray[np.uint64]:
    """A row of two numbers for each."""
    digests = (
        hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest() for text in texts
    )
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


def with_numbers(digests: NDArray[np.uint64], numbers: Numbers) -> NDArray[np.uint64]:
    """Other digests, which depend on a number each as well."""
    return mixed(digests + numbers.astype(np.uint64)[:, None] * _GOLDEN)


@dataclass(frozen=True)
class Rows:
    """Records to read, each with the epoch of the order that it was drawn from."""

    records: Numbers
    epochs: Numbers
    seed: int

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, some: slice | Numbers) -> "Rows":
        return Rows(self.records[some], self.epochs[some], self.seed)

    def renumbered(self, records: Numbers) -> "Rows":
        return Rows(records, self.epochs, self.seed)

    def repeated(self, repeats: Array, within: str) -> "Rows":
        """Gives draws of their own to the rows whose `repeats` aren't 0, by moving their epochs far away."""
        offsets = mixed(hashed(within) + repeats.astype(np.uint64) * _GOLDEN).view(np.int64)
        return Rows(self.records, self.epochs + np.where(repeats, offsets, 0), self.seed)

    def keys(self, purpose: str) -> NDArray[np.uint64]:
        """One for each row."""
        by_epoch = mixed(hashed(f"draws {self.seed} {purpose!a}") + self.epochs.astype(np.uint64) * _GOLDEN)
        return mixed(by_epoch + self.records.astype(np.uint64) * _GOLDEN)


class Draws:
    def __init__(self, keys: NDArray[np.uint64]) -> None:
        self._keys = keys
        self._taken = 0

    def uniform(self, count: int) -> Array:
        """The next `count` for each row, from 0 up to but not 1."""
        counters = np.arange(self._taken + 1, self._taken + count + 1, dtype=np.uint64)
        self._taken += count
        return (mixed(self._keys[:, None] + counters * _GOLDEN) >> np.uint64(11)) / 2.0**53
