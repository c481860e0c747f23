"""Shared memory that a trainer owns and lends to the workers on its node.

A shared buffer is a memfd, so it has no name to clean up and vanishes with its last user.
"""

import os
import secrets
import weakref
from dataclasses import dataclass

from workers.columns.buffers import Block, Memory
from workers.native import kernels

SUPPORTED = hasattr(os, "memfd_create")


@dataclass(frozen=True)
class BufferAddress:
    """How another process finds a shared buffer. The name is a nonce: pids and descriptors get recycled."""

    pid: int
    descriptor: int
    name: str
    size: int

    @property
    def path(self) -> str:
        return f"/proc/{self.pid}/fd/{self.descriptor}"

    def is_at(self, path: str) -> bool:
        try:
            return os.readlink(path).startswith(f"/memfd:{self.name}")
        except OSError:
            return False


class SharedBuffer(Block):
    def __init__(self, size: int) -> None:
        name = f"shardloader-{secrets.token_hex(12)}"
        descriptor = os.memfd_create(name)
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size)
        self.memory = kernels.map_writable(descriptor, size)
        self.address = BufferAddress(os.getpid(), descriptor, name, size)


class BorrowedBuffers:
    """A worker's mappings of trainers' shared buffers, kept because mapping pages anew is slow."""

    def __init__(self) -> None:
        self._mapped: dict[BufferAddress, Memory] = {}

    def open(self, address: BufferAddress) -> Memory | None:
        """None if it can't be reached from here, as from another container or user."""
        memory = self._mapped.get(address)
        if memory is None and (memory := _map(address)) is not None:
            self._mapped[address] = memory
        return memory

    def drop_abandoned(self) -> None:
        """Unmap what its owner has closed, or left by dying. Safe to call from another thread."""
        for address in list(self._mapped):
            if not address.is_at(address.path):
                del self._mapped[address]


def _map(address: BufferAddress) -> Memory | None:
    # Checked before, so as never to open a stranger's file, and after, in case the number was just reused.
    if not address.is_at(address.path):
        return None
    try:
        with open(address.path, "r+b", buffering=0) as file:
            if not address.is_at(f"/proc/self/fd/{file.fileno()}"):
                return None
            return kernels.map_writable(file.fileno(), address.size)
    except OSError:
        return None
