"""Which block follows which in one lane of a source, and what a worker has to be told of each."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from loader.streams.sources import Source
from workers.orders.blocks import Group, groups_of
from workers.orders.passes import Passes
from workers.protocol.blocks import Block
from workers.protocol.messages import NO_SPANS

# A group with fewer blocks is fetched in time by the blocks that are asked for ahead.
_LEAST_BLOCKS_TO_FETCH_AHEAD = 4


class Address(NamedTuple):
    passes: int = 0
    group: int = 0
    block: int = 0


class Addresses(ABC):
    @abstractmethod
    def _sizes(self, passes: int) -> list[int]:
        """The blocks in each group of a pass."""

    @abstractmethod
    def block(self, address: Address, omitted: Collection[int]) -> Block:
        """It may leave out the `omitted` files, which changes nothing else about it."""

    def holds(self, address: Address) -> bool:
        sizes = self._sizes(address.passes)
        return address.group < len(sizes) and address.block < sizes[address.group]

    def following(self, address: Address) -> Address:
        passes, group, block = address
        steps = (Address(passes, group, block + 1), Address(passes, group + 1))
        return next(filter(self.holds, steps), Address(passes + 1))

    def passes_done(self, address: Address) -> float:
        """Before that block."""
        sizes = self._sizes(address.passes)
        return address.passes + (sum(sizes[: address.group]) + address.block) / sum(sizes)


class FileAddresses(Addresses):
    """`seed` is None if nothing is shuffled. The files are then read one at a time."""

    def __init__(
        self, source: Source, sizes: tuple[int, ...], lane: int, lanes: int, seed: int | None
    ) -> None:
        self._source, self._lane, self._lanes, self._seed = source, lane, lanes, seed
        self._block_bytes, self._at_once = sizes[0], 1 if seed is None else sizes[1]
        self._groups = functools.lru_cache(3)(self._groups_in)
        self._sizes = functools.lru_cache(3)(self._sizes)  # type: ignore[method-assign]

    def block(self, address: Address, omitted: Collection[int]) -> Block:
        block = self._block(address, omitted)
        if block.blocks < _LEAST_BLOCKS_TO_FETCH_AHEAD or 2 * address.block < block.blocks:
            return block
        last = address._replace(block=block.blocks - 1)
        return replace(block, following=self._block(self.following(last), omitted))

    def _block(self, address: Address, omitted: Collection[int]) -> Block:
        group = self._groups(address.passes)[address.group]
        parts = tuple((file, share, shares) for file, share, shares in group.parts if file not in omitted)
        paths = {part[0]: self._source.paths[part[0]] for part in parts}
        listed = tuple(self._source.listed[file] for file in paths) if self._source.listed else ()
        return Block(self._lane, self._key(address.passes), parts, address.block, group.blocks, paths, listed)

    def _sizes(self, passes: int) -> list[int]:
        return [group.blocks for group in self._groups(passes)]

    def _key(self, passes: int) -> str | None:
        return None if self._seed is None else f"stream {self._seed} {passes}"

    def _groups_in(self, passes: int) -> list[Group]:
        """The lanes change places in each pass, so that none is left with the small files."""
        sizes, place = self._source.file_sizes, (self._lane + passes) % self._lanes
        assert sizes is not None
        return groups_of(sizes, place, self._lanes, self._key(passes), self._at_once, self._block_bytes)


class CountedAddresses(Addresses):
    def __init__(self, passes: Passes, sizes: tuple[int, ...], lane: int, seed: int | None) -> None:
        self._passes, self._lane, self._seed = passes, lane, seed
        self._window, self._count = sizes[0], passes.size(lane)
        self._blocks = -(-self._count // sizes[1])

    def block(self, address: Address, omitted: Collection[int]) -> Block:
        first = address.passes * self._count
        start, stop = (
            first + self._count * each // self._blocks for each in (address.block, address.block + 1)
        )
        records, epochs = self._passes.draws(self._lane, np.arange(start, stop))
        spans = np.concatenate([NO_SPANS, *self._passes.spans(self._lane, start, stop + self._window // 2)])
        key = None if self._seed is None else "counted"
        return Block(self._lane, key, number=address.block, records=records, epochs=epochs, spans=spans)

    def _sizes(self, passes: int) -> list[int]:
        return [self._blocks]
