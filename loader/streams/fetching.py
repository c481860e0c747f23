"""Asks the workers for a lane's blocks, in order and ahead of need."""

import threading
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from loader.executors.base import Executor, Pending
from loader.streams.addresses import Address, Addresses
from workers.columns.buffers import fresh
from workers.ops.blocks import Blocks
from workers.protocol.messages import NO_SPANS, Request, Result
from workers.protocol.results import join

_LEAST_CAPACITY = 8 << 20


class Route(NamedTuple):
    """How one source's blocks get to the workers. `note` is shown each result."""

    executor: Executor
    tree: Blocks
    blank: Request
    is_cached: bool
    note: Callable[[list[Result]], None]


class _Asked(NamedTuple):
    address: Address
    request: Request
    pending: Pending


class Fetcher:
    """If a lane's shards have an owner, that only reads each block. Any worker then runs the ops on it."""

    def __init__(self, route: Route, addresses: Addresses) -> None:
        self._route, self.addresses = route, addresses
        self._reading, self._asked = deque[_Asked](), deque[_Asked]()
        self._next, self._omitted = Address(), frozenset[int]()
        self._capacity = _LEAST_CAPACITY

    @property
    def upcoming(self) -> Address:
        return next((each[0].address for each in (self._asked, self._reading) if each), self._next)

    def start_at(self, address: Address, omitted: Collection[int]) -> None:
        self.cancel()
        self._next, self._omitted = address, frozenset(omitted)

    def begin(self, depth: int) -> None:
        """Have so many blocks on their way, without waiting for any."""
        route = self._route
        has_owner = route.is_cached and route.executor.workers.own_shards
        reads_only = has_owner and route.tree.steps > 0
        while len(self._asked) + len(self._reading) < depth:
            block = replace(self.addresses.block(self._next, self._omitted), reads_only=reads_only)
            request = replace(
                route.blank, records=np.array([block.lane]), block=block, epoch=self._next.passes
            )
            asked = self._submit(self._next, replace(request, upcoming=NO_SPANS if has_owner else None))
            (self._reading if reads_only or self._reading else self._asked).append(asked)
            self._next = self.addresses.following(self._next)

    def ask_ahead(self, depth: int, stop: threading.Event) -> None:
        """Reading goes further ahead than the ops do, so that it is seldom waited for."""
        self.begin(depth)
        if self._reading and depth > 0:
            self.begin(2 * depth)
        self.pass_on(depth, stop)

    def pass_on(self, depth: int, stop: threading.Event) -> None:
        """Have the ops begun on so many of the blocks that are on their way."""
        while self._reading and len(self._asked) < depth:
            address, request, pending = self._reading[0]
            if request.block and request.block.reads_only:
                if (read := self._result(pending, stop)).error:
                    pending = _Failed(read)
                else:
                    block = replace(request.block, reads_only=False, following=None)
                    request = replace(request, block=block, given=read, upcoming=None)
                    pending = self._submit(address, request).pending
            self._reading.popleft()
            self._asked.append(_Asked(address, request, pending))

    def take(self, stop: threading.Event) -> tuple[Address, Result]:
        self.begin(1)
        self.pass_on(1, stop)
        result = self._result(self._asked[0].pending, stop)
        return self._asked.popleft().address, result

    def cancel(self) -> None:
        self._next = self.upcoming
        for queue in (self._reading, self._asked):
            while queue:
                queue.pop().pending.cancel()

    def _submit(self, address: Address, request: Request) -> _Asked:
        return _Asked(
            address, request, self._route.executor.submit(self._route.tree, request, self._capacity)
        )

    def _result(self, pending: Pending, stop: threading.Event) -> Result:
        self._route.note(results := pending.result(stop))
        # In powers of two, since only buffers of one size are used again.
        self._capacity = max(self._capacity, 2 << results[0].nbytes.bit_length())
        return join(results, fresh)


class _Failed(NamedTuple):
    outcome: Result

    def result(self, stop: threading.Event) -> list[Result]:
        return [Result({}, 0, self.outcome.error)]

    def cancel(self) -> None:
        """It is over."""
