"""An epoch's order: which record stands at each place."""

import hashlib
import struct
from dataclasses import dataclass

from workers.columns import Numbers
from workers.native import kernels


@dataclass(frozen=True)
class Order:
    """0..size-1, or a permutation of it for each epoch. It never changes between releases."""

    size: int
    shuffle: bool
    seed: int

    def records(self, epoch: int, places: Numbers) -> Numbers:
        records = places.copy()
        if self.shuffle:
            digest = hashlib.blake2b(f"order {self.seed} {epoch}".encode()).digest()
            kernels.permute(records, self.size, struct.unpack("<8Q", digest))
        return records
