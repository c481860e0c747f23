"""How a result's buffers get from a worker to the trainer."""

from contextlib import suppress
from typing import NamedTuple, Protocol

from workers.columns.buffers import Block, Memory, Recycler
from workers.protocol import shared_memory
from workers.protocol.shared_memory import BufferAddress, SharedBuffer


class Loan(NamedTuple):
    """Memory in the trainer for one reply. A worker writes to it if it has and can open `address`."""

    block: Block
    memory: Memory
    address: BufferAddress | None


class Transport(Protocol):
    def lend(self, capacity: int) -> Loan: ...

    def retire(self, loan: Loan) -> None:
        """After a call that did not return, when its worker might yet write."""


class SharedMemoryTransport:
    """The worker decodes straight into the trainer's shared memory."""

    def __init__(self, keep: int) -> None:
        self._segments = Recycler(SharedBuffer, keep)

    def lend(self, capacity: int) -> Loan:
        segment, memory = self._segments.lend(capacity)
        return Loan(segment, memory, segment.address)

    def retire(self, loan: Loan) -> None:
        self._segments.retire(loan.block)


class ObjectStoreTransport:
    """The buffers come in the reply, through Ray's object store, and are copied once."""

    def __init__(self, keep: int) -> None:
        self._blocks = Recycler(Block, keep)

    def lend(self, capacity: int) -> Loan:
        return Loan(*self._blocks.lend(capacity), address=None)

    def retire(self, loan: Loan) -> None:
        """No worker can write to it."""


class Transports:
    """Shared buffers for workers on the trainer's node, and otherwise the object store."""

    def __init__(self, may_share: bool, workers: int) -> None:
        keep = 4 * workers + 16  # well over the chunks in flight and in the trainer
        self._far: Transport = ObjectStoreTransport(keep)
        self._near = SharedMemoryTransport(keep) if may_share and shared_memory.SUPPORTED else self._far

    def lend(self, capacity: int, is_near: bool) -> Loan:
        if is_near:
            with suppress(OSError, MemoryError):  # a sandbox or a limit may forbid a shared buffer
                return self._near.lend(capacity)
        return self._far.lend(capacity)

    def retire(self, loan: Loan) -> None:
        self._near.retire(loan)
