import hashlib
import itertools
import struct
from collections import Counter

import numpy as np
import pytest

from workers.orders.shuffle import Order


def order(size, seed=0, epoch=0):
    return Order(size, True, seed).records(epoch, np.arange(size))


def as_documented(place, size, seed, epoch):
    """The definition in docs/epochs.md."""

    def mix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    keys = struct.unpack("<8Q", hashlib.blake2b(f"order {seed} {epoch}".encode()).digest())
    bits = max((size - 1).bit_length(), 8)
    lows, highs = 2 ** (bits // 2), 2 ** (bits - bits // 2)
    while True:
        high, low = divmod(place, lows)
        for first, second in zip(keys[::2], keys[1::2], strict=True):
            high ^= mix(low + first) % highs
            low ^= mix(high + second) % lows
        place = high * lows + low
        if place < size:
            return place


def is_plausible(counts, expected, freedom):
    """Chi-squared is within five standard deviations of its mean."""
    return abs(((np.asarray(counts) - expected) ** 2 / expected).sum() - freedom) < 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("size", sorted({0, 3} | {2**k + d for k in range(1, 19) for d in (-1, 0, 1)}))
def test_an_order_is_a_permutation(size):
    assert np.array_equal(np.sort(order(size, seed=size)), np.arange(size))


@pytest.mark.parametrize("size", [5, 257, 10**6, 2**32 + 1, 10**15, 2**63 - 1])
def test_the_kernel_follows_the_written_definition(size):
    places = [0, 1, size // 2, size - 1]
    found = Order(size, True, -7).records(3, np.array(places))
    assert found.tolist() == [as_documented(place, size, -7, 3) for place in places]


def test_golden_orders_never_change():
    assert order(10).tolist() == [9, 0, 2, 8, 5, 7, 4, 6, 1, 3]
    assert order(10, seed=1).tolist() == [2, 1, 8, 6, 9, 3, 7, 0, 4, 5]
    assert order(10, epoch=1).tolist() == [7, 8, 3, 2, 6, 0, 9, 1, 5, 4]
    assert Order(10**9, True, 42).records(7, np.arange(4)).tolist() == [
        127369316,
        309839934,
        2047381,
        491298143,
    ]
    assert hashlib.sha256(order(100_003).astype("<i8").tobytes()).hexdigest()[:16] == "6e4334b455452bb2"


def test_seed_and_epoch_are_not_interchangeable():
    orders = {tuple(order(50, seed, epoch)) for seed in (0, 1, 11) for epoch in (0, 1, 11)}
    assert len(orders) == 9


def test_every_permutation_of_five_is_equally_likely():
    counts = Counter(tuple(order(5, epoch=epoch).tolist()) for epoch in range(12_000))
    assert is_plausible([counts[p] for p in itertools.permutations(range(5))], 100, 119)


@pytest.mark.parametrize("size", [64, 256, 257])
def test_every_record_is_equally_likely_at_every_place(size):
    counts = np.zeros((size, size))
    for epoch in range(10 * size):
        counts[np.arange(size), order(size, epoch=epoch)] += 1
    assert is_plausible(counts * (size - 1) / size, 10 * (size - 1) / size, (size - 1) ** 2)


@pytest.mark.parametrize("size", [2**17, 2**17 + 1, 200_000])
@pytest.mark.parametrize("lag", [1, 2, 256, 512])
def test_a_record_says_nothing_of_those_after_it(size, lag):
    classes = order(size) * 16 // size  # as in files sorted by class
    pairs = np.bincount(classes[:-lag] * 16 + classes[lag:], minlength=256)
    assert is_plausible(pairs, (size - lag) / 256, 15**2)


def test_consecutive_epochs_are_unrelated():
    first, second = (order(100_000, epoch=epoch) * 16 // 100_000 for epoch in (0, 1))
    assert is_plausible(np.bincount(first * 16 + second), 100_000 / 256, 15**2)
