"""Lends the memory that a result arrives in.

A worker on the trainer's node decodes straight into a shared buffer. From elsewhere the result comes through
Ray's object store, and is copied once.
"""

from contextlib import suppress
from typing import NamedTuple

from workers.columns.buffers import Block, Memory, Recycler
from workers.protocol import shared_memory
from workers.protocol.shared_memory import BufferAddress, SharedBuffer


class Loan(NamedTuple):
    """Memory in the trainer for one reply. A worker writes to it if it has and can open `address`."""

    block: Block
    memory: Memory
    address: BufferAddress | None = None


class Transport:
    def __init__(self, may_share: bool, workers: int) -> None:
        keep = 4 * workers + 16  # well over the chunks in flight and in the trainer
        self._may_share = may_share and shared_memory.SUPPORTED
        self._shared, self._private = Recycler(SharedBuffer, keep), Recycler(Block, keep)

    def lend(self, capacity: int, is_near: bool) -> Loan:
        if is_near and self._may_share:
            with suppress(OSError, MemoryError):  # a sandbox or a limit may forbid shared memory
                buffer, memory = self._shared.lend(capacity)
                return Loan(buffer, memory, buffer.address)
        return Loan(*self._private.lend(capacity))

    def retire(self, loan: Loan) -> None:
        """After a call that did not return, when its worker might yet write."""
        self._shared.retire(loan.block)
