"""Parquet. A shard is one or more row groups, of which only the wanted columns are fetched."""

import functools
import itertools
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from workers.columns.column import offsets_of
from workers.common.errors import DataError
from workers.decoders.arrow_leaves import Leaves
from workers.formats.parquet_int96 import unwrapped
from workers.formats.parquet_sizes import expansion_bounds
from workers.io.content import Content
from workers.orders.layout import cut
from workers.protocol.catalog import Index
from workers.readers.arrow_tables import SeekableContent, reporting_damage, rows_of
from workers.readers.blocks import Rows, Wanted
from workers.readers.tables import TableContainer

_MAGIC, _ENCRYPTED = b"PAR1", b"PARE"
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # and 8 for the rest, as for a string's offset
# Strings come in small batches, since only decoding shows how far a dictionary expands. Batches of numbers
# would only have to be joined again.
_BATCH_BYTES, _BATCH_ROWS, _NUMBERS_BATCH_ROWS = 32 << 20, 1 << 16, 1 << 20
_GLIMPSE_BYTES = 32 << 10
_FOOTER_CACHE_BYTES = 32 << 20


def _recognises(content: Content) -> bool:
    return content.head.startswith((_MAGIC, _ENCRYPTED))


def _index(content: Content) -> Index:
    """Its numbers are where each row group starts, in rows, and its blob is the footer."""
    size = content.size
    ending = content.whole()[-8:].tobytes() if content.compression else content.file.tail[-8:]
    length = int.from_bytes(ending[:4], "little") + 8
    if ending[4:] == _ENCRYPTED:
        raise DataError("is encrypted Parquet, which isn't read. Write it decrypted.", path=content.path)
    if ending[4:] != _MAGIC or length > size - len(_MAGIC):
        problem = "lacks the footer that ends a Parquet file, so it is cut off or was never closed"
        raise DataError(f"{problem}. Write it again.", path=content.path)
    content.check_decompressed(length)
    footer = content.read(size - length, size).copy()
    with reporting_damage(content, "Parquet"):
        metadata = _metadata(footer.tobytes())
        _check_chunks(metadata, content)
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        counts = np.array([group.num_rows for group in groups], np.int64)
        sizes = [_decoded_size(group) for group in groups]
        content.check_decompressed(max(sizes, default=0))
        if counts.min(initial=0) < 0 or counts.sum() != metadata.num_rows:
            raise ValueError("its row groups don't add up")
    return Index(offsets_of(counts), cut(offsets_of(sizes), counts), footer, is_random=False)


class _NothingWrongYetError(Exception):
    pass


class _Unread(SeekableContent):
    def read(self, size: int = -1) -> Any:
        raise _NothingWrongYetError


def _check_chunks(metadata: Any, content: Content) -> None:
    """pyarrow's `column` aborts the process on a damaged entry.

    Planning a read of them all raises instead.
    """
    import pyarrow.parquet as pq

    with suppress(_NothingWrongYetError):
        parquet = pq.ParquetFile(_Unread(content), metadata=metadata, pre_buffer=True)
        next(parquet.iter_batches(1, use_threads=False), None)


def _decoded_size(group: Any) -> int:
    """Roughly. Pages' own sizes are of values that are still packed."""
    size = 0
    for chunk in map(group.column, range(group.num_columns)):
        size += max(chunk.total_uncompressed_size, chunk.num_values * _WIDTHS.get(chunk.physical_type, 8), 0)
    return int(max(size, group.num_rows))


def _load(content: Content, index: Index, records: range, wanted: Wanted) -> Rows:
    import pyarrow.parquet as pq

    with reporting_damage(content, "Parquet", records):
        metadata, file = _kept_metadata(index.blob.tobytes()), SeekableContent(content)
        first = int(np.searchsorted(index.numbers, records.start, side="right")) - 1
        groups = list(range(first, int(np.searchsorted(index.numbers, records.stop)))) if records else []
        is_whole = not groups or records.stop == index.numbers[groups[-1] + 1]

        def opened(**options: Any) -> Any:
            options |= {"buffer_size": 0 if is_whole else _GLIMPSE_BYTES, "page_checksum_verification": True}
            return pq.ParquetFile(file, metadata=metadata, pre_buffer=False, **options)

        parquet = opened()
        names, with_defaults = dict(wanted.names), wanted.with_defaults
        leaves = Leaves(parquet.schema_arrow, names, with_defaults, content.limits, content.path)
        columns = [metadata.schema.column(number).path for number in leaves.numbers]
        chunks = [metadata.row_group(group).column(number) for group in groups for number in leaves.numbers]
        if is_whole:
            offsets = [filter(None, (c.dictionary_page_offset, c.data_page_offset)) for c in chunks]
            starts = np.array([min(each, default=0) for each in offsets], np.int64)
            file.fetch(starts, np.array([c.total_compressed_size for c in chunks], np.int64))
        size = max(sum(chunk.total_uncompressed_size for chunk in chunks), 1)
        may_expand = any(chunk.physical_type.endswith("BYTE_ARRAY") for chunk in chunks)
        most = min(len(records) * _BATCH_BYTES // size, _BATCH_ROWS) if may_expand else _NUMBERS_BATCH_ROWS
        bounds = expansion_bounds(opened, metadata, groups, leaves.numbers, len(records), is_whole, content)
        rows = max(min(len(records), most, bounds.batch_rows), 1)

        def read(**options: Any) -> Iterator[Any]:
            if bounds.dictionaries:
                options["read_dictionary"] = bounds.dictionaries
            reader = opened(**options) if options else parquet
            # Some releases can't make a batch of a nested column from two groups' dictionaries.
            runs = [[group] for group in groups] if bounds.dictionaries else [groups]
            batches = (reader.iter_batches(rows, run, columns, use_threads=False) for run in runs)
            return _first_rows(itertools.chain.from_iterable(batches), len(records))

        batches: Iterator[Any] = read() if groups and columns else iter(())
        if any(chunk.physical_type == "INT96" for chunk in chunks):
            unwrap = functools.partial(unwrapped, content, metadata.created_by or "")
            batches = map(unwrap, batches, read(coerce_int96_timestamp_unit="us"))
        schema = parquet.read_row_groups([], columns, use_threads=False).schema
        return rows_of(batches, schema, records.start, leaves, content)


def _first_rows(batches: Iterator[Any], count: int) -> Iterator[Any]:
    while count > 0:
        if (batch := next(batches, None)) is None:
            raise ValueError("it has fewer rows than its footer says")
        count -= batch.num_rows
        yield batch


def _metadata(footer: bytes) -> Any:
    import pyarrow as pa
    import pyarrow.parquet as pq

    return pq.read_metadata(pa.BufferReader(_MAGIC + footer))


_footers: LRUCache[Any, Any] = LRUCache(_FOOTER_CACHE_BYTES, lambda metadata: metadata.serialized_size)
_kept_metadata = cached(_footers, lock=threading.Lock())(_metadata)

PARQUET = TableContainer("parquet", _recognises, _index, _load)
