"""What Parquet and Arrow IPC share: pyarrow reading through us, and its batches as blocks."""

import bisect
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from workers.columns.column import Numbers
from workers.common.errors import DataError, LoaderError
from workers.decoders.arrow_columns import Leaves
from workers.io.content import Content
from workers.readers.tables import Block, Rows

# Small batches are joined, but not up to the 2 GiB that one of Arrow's arrays can hold.
_BLOCK_BYTES = 64 << 20


class SeekableContent(io.RawIOBase):
    """A file for pyarrow. Spans that were fetched beforehand cost no further request."""

    def __init__(self, content: Content) -> None:
        self._content = content
        self._at = 0
        self._starts: list[int] = []
        self._spans: list[memoryview] = []

    def fetch(self, starts: Numbers, sizes: Numbers) -> None:
        data, places = self._content.read_spans(starts, sizes)
        spans = sorted(zip(starts.tolist(), places.tolist(), sizes.tolist(), strict=True))
        self._starts = [start for start, _, _ in spans]
        self._spans = [data.data[place : place + size] for _, place, size in spans]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._content.size)[whence]
        return self._at

    def read(self, size: int = -1) -> Any:
        start, stop = self._at, self._content.size if size < 0 else self._at + size
        span = bisect.bisect_right(self._starts, start) - 1
        if span >= 0 and stop - self._starts[span] <= len(self._spans[span]):
            data = self._spans[span][start - self._starts[span] : stop - self._starts[span]]
        else:
            data = self._content.read(max(start, 0), stop).data
        self._at += len(data)
        return data


@contextmanager
def reporting_damage(content: Content, container: str, rows: range | None = None) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (LoaderError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError, IndexError, OverflowError, TypeError, KeyError) as error:
        where = f" in records {rows.start:,} to {rows.stop - 1:,}" if rows else ""
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise DataError(
            f"can't be read as {container}{where}, so it is cut off or damaged: {cause}. Copy or write it "
            "again.",
            path=content.path,
        ) from None


def rows_of(batches: Iterable[Any], schema: Any, first: int, leaves: Leaves, content: Content) -> Rows:
    """`schema` is the batches', and `first` is the row of the file that they start at."""
    import pyarrow as pa

    blocks: list[Block] = []
    waiting: list[Any] = []
    size = total = 0

    def close_block() -> None:
        nonlocal first, size
        table = pa.Table.from_batches(waiting, schema)
        blocks.append(Block(first, leaves.parts(table)))
        first, size = first + table.num_rows, 0
        waiting.clear()

    for batch in batches:
        nbytes = batch.get_total_buffer_size()
        if waiting and size + nbytes > _BLOCK_BYTES:
            close_block()
        waiting.append(batch)
        size, total = size + nbytes, total + nbytes
        content.check_decompressed(total)
    close_block()
    return Rows(blocks, leaves.names, leaves.defaults)
