"""`Dataset.from_arrays`: records that are the rows of arrays."""

import functools
import hashlib
from dataclasses import dataclass, replace

from workers.ops.base import Context, Op, Resolver
from workers.ops.leaf import ReaderLeaf
from workers.orders.layout import Layout, cut_evenly
from workers.readers.arrays import ArrayTable
from workers.readers.base import Reader
from workers.readers.chunked_arrays import ChunkedReader, Chunks, chunked_layout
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

    @property
    def has_cached_shards(self) -> bool:
        return bool(self.table.chunked)

    @functools.cached_property
    def layout(self) -> Layout:
        if self.table.chunked:
            return chunked_layout(self.table)
        return Layout.of(cut_evenly(self.count, self.table.nbytes // max(self.count, 1)))

    @functools.cached_property
    def fingerprint(self) -> str:
        digests = []
        for array in self.table.arrays.values():
            last = max(array.nbytes - _SAMPLE_BYTES, 0)
            samples = [
                array.bytes_between(start, start + _SAMPLE_BYTES).tobytes() for start in (0, last // 2, last)
            ]
            sizes = b"%d %d " % (self.count, array.nbytes)
            digests.append(hashlib.blake2b(sizes + b"".join(samples)).digest())
        return hashlib.blake2b(b"".join(sorted(digests)), digest_size=16).hexdigest()

    def contents_key(self) -> str:
        digest = hashlib.blake2b(digest_size=16)
        for name, stored in self.table.arrays.items():
            digest.update(ascii((name, stored.item_type, stored.shape, stored.nbytes)).encode())
            for piece in stored.contents():
                digest.update(piece.data)
        return digest.hexdigest()

    def reader(self, context: Context) -> Reader:
        if not self.table.chunked:
            return self.table
        chunks = context.keep(self._chunks_key, lambda: Chunks(self.table))
        return ChunkedReader(self.table, chunks)

    @functools.cached_property
    def _chunks_key(self) -> str:
        """The same for ranks that share a worker."""
        return ascii((self.table.chunked, self.table.nbytes))
