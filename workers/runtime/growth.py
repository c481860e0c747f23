"""Notices a worker whose memory keeps growing while it runs users' code, so that it can be replaced."""

import functools
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from workers.common.arguments import byte_size
from workers.common.machine import core_count, memory_limit, private_bytes, return_free_memory
from workers.readers.shard_cache import cached_bytes

VARIABLE = "SHARDLOADER_MAX_WORKER_GROWTH"

_LEAST_DEFAULT = 1 << 30
_SHARE_OF_MEMORY = 1 / 4  # for all of a node's workers together, if it has one for each core
_LEAST_RISES = 4  # since a single rise is a model or a table being loaded


class Growth:
    """`excess` is how much it has grown, once that is too much."""

    def __init__(self) -> None:
        self.excess = 0
        self._grown = self._limit = 0
        self._least = _own_bytes()

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = _own_bytes()
        yield
        if (limit := _limit()) != self._limit:  # which another job has set
            self._limit, self._grown = limit, 0
        # No one request counts for more than its share.
        self._add(min(_own_bytes() - before, limit // _LEAST_RISES))
        if self._grown > limit:
            before = _own_bytes()
            gc.collect()
            return_free_memory()
            self._add(_own_bytes() - before)
            self.excess = self._grown if self._grown > limit else 0

    def _add(self, change: int) -> None:
        """What was freed between requests, as when a loader closed, shows only in the total."""
        self._grown = max(min(self._grown + change, _own_bytes() - self._least), 0)


def _own_bytes() -> int:
    return private_bytes() - cached_bytes()


def _limit() -> int:
    if given := os.environ.get(VARIABLE, "").strip():
        return byte_size(VARIABLE, given)
    return _default_limit()


@functools.cache
def _default_limit() -> int:
    return max(int(_SHARE_OF_MEMORY * memory_limit() / core_count()), _LEAST_DEFAULT)
