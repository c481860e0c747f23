"""`Dataset.from_arrays`: records that are the rows of arrays in memory."""

import functools
import hashlib
from dataclasses import dataclass, replace

from workers.ops.base import Context, Op, Resolver
from workers.ops.leaf import ReaderLeaf
from workers.orders.layout import Layout, cut_evenly
from workers.readers.arrays import ArrayTable
from workers.readers.base import Reader
from workers.schema.schema import Selection

# Saved states identify arrays by these samples, so their places and size never change.
_SAMPLE_BYTES = 4096


@dataclass(frozen=True, eq=False, kw_only=True)
class Arrays(ReaderLeaf):
    table: ArrayTable
    selection: Selection

    def __str__(self) -> str:
        return f"arrays {', '.join(map(repr, self.table.arrays))}"

    def described(self, resolver: Resolver) -> Op:
        return replace(self, schema=self.table.describe(self.selection))

    @property
    def count(self) -> int:
        return self.table.count

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout.of(cut_evenly(self.count, self.table.nbytes // max(self.count, 1)))

    @functools.cached_property
    def fingerprint(self) -> str:
        digests = []
        for values in (array.values for array in self.table.arrays.values()):
            last = max(len(values) - _SAMPLE_BYTES, 0)
            samples = [values[start : start + _SAMPLE_BYTES].tobytes() for start in (0, last // 2, last)]
            sizes = b"%d %d " % (self.count, len(values))
            digests.append(hashlib.blake2b(sizes + b"".join(samples)).digest())
        return hashlib.blake2b(b"".join(sorted(digests)), digest_size=16).hexdigest()

    def contents_key(self) -> str:
        digest = hashlib.blake2b(digest_size=16)
        for name, stored in self.table.arrays.items():
            digest.update(ascii((name, stored.item_type, stored.shape, len(stored.values))).encode())
            for array in (stored.values, stored.offsets, stored.shapes):
                digest.update(b"" if array is None else array.reshape(-1).data)
        return digest.hexdigest()

    def reader(self, context: Context) -> Reader:
        return self.table
