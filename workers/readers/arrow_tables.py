"""What Parquet and Arrow IPC share: pyarrow reading through us, and its batches as blocks."""

import bisect
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from workers.columns.column import Numbers, first_true
from workers.common.errors import DamagedShardError, DataError, LoaderError
from workers.decoders.arrow_leaves import Leaves
from workers.decoders.arrow_sizes import bytes_between, may_expand
from workers.io.content import Content
from workers.readers.blocks import Block, Rows

# Small batches are joined, but not up to the 2 GiB that one of Arrow's arrays can hold.
_BLOCK_BYTES = 64 << 20

# pyarrow raises these as plain errors.
_PAST_A_LIMIT = re.compile(
    "Exceeded size limit|offset overflow|List index overflow|recursion depth|too deeply nested"
)
_UNSUPPORTED = re.compile("(?i)not (yet )?(supported|implemented)|not built|no decryption|encrypted")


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
    """A sound file that pyarrow can't read is reported as that."""
    import pyarrow as pa

    try:
        yield
    except (LoaderError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError, IndexError, OverflowError, TypeError, KeyError) as error:
        where = f" in records {rows.start:,} to {rows.stop - 1:,}" if rows else ""
        cause, library = str(error).strip().partition("\n")[0].rstrip("."), f"pyarrow {pa.__version__}"
        kind = DataError
        if isinstance(error, pa.ArrowCapacityError) or _PAST_A_LIMIT.search(cause):
            problem = (
                f"since it is past a limit of {library}: {cause}. Write smaller groups, or fewer columns"
            )
        elif isinstance(error, pa.ArrowNotImplementedError) or _UNSUPPORTED.search(cause):
            problem = f"since it uses something that {library} lacks: {cause}. Write it without that"
        else:
            problem, kind = f"so it is cut off or damaged: {cause}. Copy or write it again", DamagedShardError
        raise kind(f"can't be read as {container}{where}, {problem}.", path=content.path) from None


def rows_of(batches: Iterable[Any], schema: Any, first: int, leaves: Leaves, content: Content) -> Rows:
    """`schema` serves if there are no batches, and `first` is the row of the file that they start at."""
    import pyarrow as pa

    due, blocks = _measured(batches, first, content), list[Block]()
    while due or not blocks:
        group: list[Any] = []
        size = 0.0
        while due and (not group or (size + due[0][1] <= _BLOCK_BYTES and due[0][0].schema == schema)):
            batch, nbytes = due.popleft()
            group.append(batch)
            size, schema = size + nbytes, batch.schema
        table = pa.Table.from_batches(group, schema)
        blocks.append(Block(first, leaves.parts(table)))
        first += table.num_rows
    return Rows(blocks, leaves.names, leaves.defaults, leaves.units)


def _measured(batches: Iterable[Any], first: int, content: Content) -> deque[tuple[Any, float]]:
    """Each with its size once decoded. All are held to the limits before any is decoded."""
    measured: deque[tuple[Any, float]] = deque()
    total, expands = 0.0, None
    for batch in batches:
        size = batch.get_total_buffer_size()
        if expands := may_expand(batch.schema) if expands is None else expands:
            size = max(size, bytes_between(batch, np.array([0, batch.num_rows]))[0])
        content.check_decompressed(int(total := total + size))
        if size > content.limits.record_size:
            _check_rows(batch, first, content)
        measured.append((batch, size))
        first += batch.num_rows
    return measured


def _check_rows(batch: Any, first: int, content: Content) -> None:
    sizes = bytes_between(batch, np.arange(batch.num_rows + 1))
    if (row := first_true(sizes > content.limits.record_size)) is not None:
        # It is the error of the whole shard, so it must not pass for one record's and be skipped.
        problem = (
            f"record {first + row} has {int(sizes[row]):,} bytes, {content.limits.exceeded('record_size')}"
        )
        raise DataError(problem, path=content.path)
