"""Keeps pyarrow from expanding Parquet's strings past the limits.

A footer gives the size of the pages, in which a string that repeats takes a few bits. A column that might
expand too far is read as a dictionary, so that it can be measured first. That is slower for ordinary text.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workers.decoders.arrow_sizes import bytes_between
from workers.io.content import Content

_FEWEST_ROWS = 256  # in a batch, for batches to cost less than measuring would


class Bounds(NamedTuple):
    dictionaries: list[int]  # the columns to read as such
    batch_rows: int


def expansion_bounds(
    opened: Callable[..., Any],
    metadata: Any,
    groups: list[int],
    numbers: list[int],
    rows: int,
    is_whole: bool,
    content: Content,
) -> Bounds:
    """For the first `rows` rows of some groups. `opened` makes a ParquetFile with the options it is given."""
    limits, dictionaries, batch_rows = content.limits, [], rows
    columns = {number: metadata.schema.column(number) for number in numbers}
    columns = {number: each for number, each in columns.items() if each.physical_type.endswith("BYTE_ARRAY")}
    fixed_bytes = 0
    for number, column in columns.items():
        chunks = [metadata.row_group(group).column(number) for group in groups]
        is_list = column.max_repetition_level > 0
        count = sum(chunk.num_values for chunk in chunks) if is_list else rows
        if column.physical_type == "FIXED_LEN_BYTE_ARRAY":
            content.check_decompressed(fixed_bytes := fixed_bytes + count * column.length)
            continue
        # All of a list's values may be in one row.
        allowed = min(limits.decompressed_size // len(columns), limits.record_size if is_list else 2**63)
        longest = max((chunk.total_uncompressed_size for chunk in chunks), default=0)
        if count * longest <= allowed:
            continue
        encodings = {encoding for chunk in chunks for encoding in chunk.encodings}
        if any(each.startswith("DELTA") for each in encodings):  # which pyarrow can't read as a dictionary
            if "DELTA_BYTE_ARRAY" in encodings:  # where a string may repeat the start of the one before
                batch_rows = min(batch_rows, allowed // max(longest, 1))
        elif not is_list and allowed // longest >= _FEWEST_ROWS and all(map(_is_mostly_plain, chunks)):
            batch_rows = min(batch_rows, allowed // longest)
        elif any(each.endswith("DICTIONARY") for each in encodings) and (
            not is_whole or count * _longest_entry(opened, groups, number, column.path) > allowed
        ):
            dictionaries.append(number)
    return Bounds(dictionaries, batch_rows)


def _is_mostly_plain(chunk: Any) -> bool:
    """Whether its data pages are too large to be just places in a dictionary, as with most text."""
    dictionary_bytes = chunk.data_page_offset - (chunk.dictionary_page_offset or 0)
    return bool(
        chunk.has_dictionary_page and chunk.total_compressed_size - dictionary_bytes > 8 * chunk.num_values
    )


def _longest_entry(opened: Callable[..., Any], groups: list[int], number: int, path: str) -> float:
    """In the column's dictionaries, each of which comes whole with its group's first value."""
    import pyarrow as pa

    parquet, longest = opened(read_dictionary=[number]), 0.0
    for group in groups:
        batch = next(parquet.iter_batches(1, [group], [path], use_threads=False), None)
        if batch is None:
            continue
        array = batch.column(0)
        while array.type.num_fields == 1:
            array = array.field(0) if pa.types.is_struct(array.type) else array.values
        if batch.num_columns > 1 or not pa.types.is_dictionary(array.type) or not len(array.dictionary):
            return np.inf
        entries = pa.RecordBatch.from_arrays([array.dictionary], ["entries"])
        longest = max(longest, bytes_between(entries, np.arange(len(entries) + 1)).max())
    return longest
