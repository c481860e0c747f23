"""The cached shards of a catalog's files, and a sample of them for the schema."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from workers.columns.column import Numbers
from workers.common import threads
from workers.common.errors import DataError, UnreadableError
from workers.io.content import Content
from workers.io.files import Stamp, current_stamp
from workers.io.stores.base import Url
from workers.orders.layout import Layout
from workers.protocol.catalog import Index
from workers.readers.files import CatalogFiles
from workers.readers.shard_cache import LOADS_AT_ONCE, ShardCache, Value
from workers.schema.infer import SAMPLE_RECORDS, golden_places, spread

# Every trainer may take a sample, so it has to be a small share of the data.
_SAMPLED_SHARDS = 32
_SAMPLE_SHARE, _LEAST_SAMPLE_BYTES, _MOST_SAMPLE_BYTES = 1 / 64, 512 << 10, 32 << 20


class FileShards(ShardCache[Value]):
    """`load` is given a file, records within it, and what is wanted of them."""

    def __init__(self, files: CatalogFiles, load: Callable[[Content, Index, range, Any], Value]) -> None:
        super().__init__(Layout.of_files(files.catalog.files))
        self._files = files
        self._load_records = load

    def sample(self, wanted: Hashable) -> tuple[Numbers, dict[int, Value]]:
        """Some records for the schema, and as much of their shards as holds them.

        Damaged shards are left out, and raise when they are read in earnest, unless all are.
        """
        layout, total = self.layout, sum(file.size for file in self._files.catalog.files)
        budget = min(max(_SAMPLE_SHARE * total, _LEAST_SAMPLE_BYTES), _MOST_SAMPLE_BYTES)
        found: dict[int, Value] = {}
        damage: dict[int, DataError] = {}

        def cost_of_taking(shard: int, count: int | None = None) -> int:
            try:
                found[shard], cost = self._read(shard, wanted, count)
            except UnreadableError:  # which may pass, and must not sway the schema
                raise
            except DataError as error:
                damage[shard], cost = error, 0
            return cost

        if total <= budget and layout.nbytes <= _MOST_SAMPLE_BYTES:
            records = spread(layout.count, layout.nbytes)
            threads.in_threads(cost_of_taking, self._distinct(records), LOADS_AT_ONCE)
        else:
            shards, taken, spent = golden_places(len(layout.sizes), _SAMPLED_SHARDS), [], 0
            for shard in shards:
                first, stop = layout.bounds[shard : shard + 2].tolist()
                affordable = int(budget / len(shards) * (stop - first) / max(layout.sizes[shard], 1))
                count = min(stop - first, max(affordable, 1), SAMPLE_RECORDS // len(shards))
                if spent >= budget and len(found) >= 2:
                    count = 0  # with no records, a shard may still show its columns
                spent += cost_of_taking(shard, count)
                taken.append(np.arange(first, first + count))
            records = np.sort(np.concatenate(taken))
        if damage and not found:
            raise damage[min(damage)]
        return records[np.isin(layout.shards_of(records), list(found))], found

    def _stamp(self, shard: int) -> Stamp | None:
        path = self._files.path_of(self.layout.bounds[shard])
        return None if isinstance(path, Url) else current_stamp(path)

    def _load(self, shard: int, wanted: Hashable) -> Value:
        return self._read(shard, wanted)[0]

    def _read(self, shard: int, wanted: Hashable, most: int | None = None) -> tuple[Value, int]:
        """With how many of the file's bytes that took."""
        first, stop = self.layout.bounds[shard : shard + 2].tolist()
        number = self._files.file_of(first)
        start = int(self._files.starts[number])
        with self._files.opened(number) as (content, index):
            try:
                value = self._load_records(content, index, range(first - start, stop - start)[:most], wanted)
            except MemoryError:
                problem = "has a shard that is too large for this machine's memory"
                raise DataError(f"{problem}. Write smaller files or groups.", path=content.path) from None
            return value, content.file.bytes_read
