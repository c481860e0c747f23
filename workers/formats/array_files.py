"""Files of one array, whose rows are the records: NumPy's npy and MNIST's IDX."""

import functools
import math
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from workers.columns.buffers import Allocate, Memory, fresh
from workers.columns.column import Array, Column, Numbers, gather, offsets_of
from workers.common.errors import DataError
from workers.decoders.npy import NPY_MAGIC, ArrayHeader, npy_header, npy_header_size
from workers.io.content import Content
from workers.native import kernels
from workers.orders.layout import cut_evenly
from workers.protocol.catalog import Index
from workers.readers.base import Reader
from workers.readers.blocks import Block, Loaded, Rows, Wanted
from workers.readers.file_table import FileTable
from workers.readers.files import CatalogFiles
from workers.readers.mapped_files import can_all_be_mapped
from workers.readers.scanning import too_large
from workers.readers.shard_cache import Pin
from workers.readers.tables import TableContainer, TableReader, check_no_other_columns
from workers.schema.conform import Stored
from workers.schema.schema import Schema
from workers.schema.take import Part, RowBytes, constant, row_bytes_of
from workers.schema.units import Unit

_Parse: TypeAlias = Callable[[bytes], ArrayHeader]

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def _is_idx(content: Content) -> bool:
    head = content.head
    return len(head) >= 8 and head[:2] == b"\0\0" and head[2] in _IDX_TYPES and 0 < head[3] <= 32


def _idx_header(data: bytes) -> ArrayHeader:
    if len(data) < 4 or data[2] not in _IDX_TYPES or len(data) < 4 + 4 * data[3]:
        raise ValueError("it has no whole IDX header")
    shape = struct.unpack_from(f">{data[3]}I", data, 4)
    return ArrayHeader(np.dtype(_IDX_TYPES[data[2]]), shape, False, 4 + 4 * len(shape))


def _index(parse: _Parse, content: Content) -> Index:
    """Its blob is the header."""
    try:
        head = content.head
        if head.startswith(NPY_MAGIC) and npy_header_size(head) > len(head):
            head = content.read(0, npy_header_size(head)).tobytes()
        header = parse(head)
        if not header.shape:
            raise ValueError("it holds one value, and records are an array's rows")
    except ValueError as error:
        raise DataError(f"can't be read: {error}. Save it again.", path=content.path) from None
    if len(header.shape) > content.limits.nesting + 1:
        problem = f"its rows have {len(header.shape) - 1} axes, {content.limits.exceeded('nesting')}"
        raise DataError(problem, path=content.path)
    count, row_bytes = header.shape[0], _row_bytes(header)
    if row_bytes > content.limits.record_size:
        raise too_large(content, row_bytes, 0, header.size)
    needed = header.size + count * row_bytes
    content.check_decompressed(needed if content.compression else count * (row_bytes == 0))
    size = sum(map(len, content.pieces())) if content.compression else content.size
    if size != needed:
        cause = "it is cut off" if size < needed else "something was added after the array"
        raise DataError(
            f"has {size:,} bytes, but its shape {header.shape} takes {needed:,}, so {cause}. Save it again.",
            path=content.path,
        )
    has_strings = any(header.dtype[name].base.kind in "SU" for name in header.dtype.names or ())
    is_random = not (_is_by_columns(header) or has_strings or header.dtype.kind in "SU")
    blob = np.frombuffer(head[: header.size], np.uint8)
    return Index(np.zeros(0, np.int64), cut_evenly(count, row_bytes), blob, is_random, row_bytes)


def _load(parse: _Parse, content: Content, index: Index, records: range, wanted: Wanted) -> Rows:
    header = parse(index.blob.tobytes())
    row_bytes = _row_bytes(header)
    start, stop = (header.size + row * row_bytes for row in (records.start, records.stop))
    if _is_by_columns(header):
        data = _transposed(content, header, records)
    elif len(records) == index.count and (content.compression or content.is_mappable):
        data = content.whole()[start:stop]
    else:
        data = content.read(start, stop)
    return _rows_of(header, data, records, content.path)


def _rows_of(header: ArrayHeader, data: Memory, records: range, path: str) -> Rows:
    dtype = header.dtype
    rows = np.ndarray((len(records), *header.shape[1:]), dtype, data)
    columns = {name: rows[name] for name in dtype.names} if dtype.names else {"data": rows}
    for name, column in columns.items():
        code_points = column.tobytes() if column.dtype.kind == "U" else b""
        if np.frombuffer(code_points, f"{column.dtype.str[0]}u4").max(initial=0) > sys.maxunicode:
            problem = "has text that isn't Unicode, so it is damaged. Save it again."
            raise DataError(problem, path=path, field=name)
    parts = {name: _part(column) for name, column in columns.items()}
    units = {name: part.unit for name, part in parts.items() if part.unit}
    return Rows([Block(records.start, parts)], list(parts), list(parts), units)


def _row_bytes(header: ArrayHeader) -> int:
    return math.prod(header.shape[1:]) * header.dtype.itemsize


def _is_by_columns(header: ArrayHeader) -> bool:
    return header.is_fortran and len(header.shape) > 1


def _transposed(content: Content, header: ArrayHeader, records: range) -> Memory:
    width, columns = header.dtype.itemsize, math.prod(header.shape[1:])
    size = len(records) * width
    starts = header.size + (np.arange(columns) * header.shape[0] + records.start) * width
    data, starts = content.read_spans(starts, np.full(columns, size))
    picked = np.concatenate([fresh(0), *(data[start : start + size] for start in starts.tolist())])
    rows = np.ndarray((len(records), *header.shape[1:]), header.dtype, picked, order="F")
    return np.ascontiguousarray(rows).reshape(-1).view(np.uint8)


def _part(rows: Array) -> Part:
    dims, per_row = constant(np.array(rows.shape[1:], np.int64)), math.prod(rows.shape[1:])
    if rows.dtype.kind in "SU":
        items = rows.reshape(-1).tolist()
        strings = [item.encode(errors="surrogatepass") for item in items] if rows.dtype.kind == "U" else items
        sizes = np.array(list(map(len, strings)), np.int64)
        offsets = offsets_of(sizes.reshape(len(rows), per_row).sum(axis=1))
        values = RowBytes(np.frombuffer(b"".join(strings), np.uint8), offsets=offsets)
        return Part(str if rows.dtype.kind == "U" else bytes, values, dims, row_bytes_of(sizes, per_row))
    unit = _unit_of(rows.dtype)
    dtype = np.dtype("i8").newbyteorder(rows.dtype.byteorder) if unit else rows.dtype
    width = per_row * dtype.itemsize
    if len(rows) > 1 and width and rows[:1].flags.c_contiguous and not rows.flags.c_contiguous:
        # A field of a structured array is picked out of each row as it is read.
        first = rows[:1].reshape(-1).view(np.uint8)
        data = np.lib.stride_tricks.as_strided(first, ((len(rows) - 1) * rows.strides[0] + width,), (1,))
        return Part(dtype, RowBytes(data, width, rows.strides[0]), dims, unit=unit)
    return Part(dtype, row_bytes_of(np.ascontiguousarray(rows), per_row), dims, unit=unit)


def _unit_of(dtype: np.dtype[Any]) -> Unit | None:
    if dtype.kind not in "Mm":
        return None
    name, count = np.datetime_data(dtype)
    return Unit("dates" if dtype.kind == "M" else "durations", name if count == 1 else f"{count}{name}")


class _ManyArraysReader(TableReader):
    """For more files than can be mapped. It copies out the rows' bytes, and reads those as one array."""

    def __init__(self, container: TableContainer, files: CatalogFiles, parse: _Parse) -> None:
        super().__init__(container, files)
        self._headers: list[ArrayHeader] = []  # one for each type and shape of row
        # For each file: the number of its header, where its rows start, and their size.
        self._places = np.zeros((len(files.catalog.files), 3), np.int64)
        numbers: dict[object, int] = {}

        def notice(number: int, index: Index) -> None:
            header = parse(index.blob.tobytes())
            kind = numbers.setdefault((header.dtype, header.shape[1:]), len(numbers))
            self._headers[kind : kind + 1] = [header]
            self._places[number] = kind, header.size, _row_bytes(header)

        self._table = FileTable(files, notice=notice)

    def pin(self, schema: Schema, records: Numbers, upcoming: Numbers) -> list[Pin]:
        self._table.read_ahead.ask(upcoming)
        return []

    def stored(self, schema: Schema, records: Numbers, allocate: Allocate) -> dict[str, Stored]:
        reading, (data, kinds) = self._reading(schema), self._table.read(records, self._gather)
        loaded: Loaded = []
        places, done = np.empty(len(records), np.int64), 0
        for kind in np.unique(kinds).tolist():
            rows = np.flatnonzero(kinds == kind)
            own = data if len(rows) == len(records) else gather([data], rows, fresh)
            path = self._files.path_of(records[rows[0]])
            loaded.append((done, _rows_of(self._headers[kind], own.values, range(len(rows)), path)))
            if schema.takes_all:
                check_no_other_columns(loaded[-1][1], reading.targets, int(rows[0]))
            places[rows], done = done + np.arange(len(rows)), done + len(rows)
        return reading.taken(loaded, places, allocate)

    def _gather(self, table: kernels.FileTable, files: Numbers, rows: Numbers) -> tuple[Column, Numbers]:
        kinds, starts, sizes = self._places[files].T
        table.gather(files, starts + rows * sizes, sizes.copy(), data := fresh(int(sizes.sum())))
        return Column(data, offsets_of(sizes)), kinds


@dataclass(frozen=True)
class _ArrayContainer(TableContainer):
    parse: _Parse

    def reader(self, files: CatalogFiles) -> Reader:
        if files.catalog.is_cached or can_all_be_mapped(files.catalog):
            return super().reader(files)
        return _ManyArraysReader(self, files, self.parse)


def _container(name: str, recognises: Callable[[Content], bool], parse: _Parse) -> TableContainer:
    index, load = functools.partial(_index, parse), functools.partial(_load, parse)
    return _ArrayContainer(name, recognises, index, load, parse)


NPY = _container("npy", lambda content: content.head.startswith(NPY_MAGIC), npy_header)
MNIST = _container("mnist", _is_idx, _idx_header)
