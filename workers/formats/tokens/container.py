"""Reads token files in place: as windows of one length, or as whole documents."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from workers.columns.buffers import Allocate, Memory, fresh
from workers.columns.column import (
    Array,
    Column,
    Numbers,
    even_column,
    first_true,
    located,
    offsets_of,
    ranges,
)
from workers.common.errors import ConfigError, DataError, FileError, RowError
from workers.formats.tokens.index import Header, index_of, mask_path
from workers.formats.tokens.options import is_for_tokens, parsed
from workers.io.content import Content
from workers.io.files import open_file
from workers.native import kernels
from workers.orders.shuffle import grouped
from workers.protocol.catalog import Index
from workers.protocol.location import Location
from workers.protocol.messages import Result
from workers.protocol.results import up_to_error
from workers.readers.base import Reader
from workers.readers.file_shards import FileShards
from workers.readers.file_table import FileTable
from workers.readers.files import CatalogFiles
from workers.readers.shard_cache import Pin
from workers.schema.conform import Stored
from workers.schema.infer import golden_places
from workers.schema.packed import LOSS_MASK, packed_schema, plain_spec, segments_column, segments_name
from workers.schema.schema import Schema, Selection

FIELD = "tokens"

_FILES_SAMPLED = 8


class _Shard(NamedTuple):
    first: int  # token
    tokens: Memory
    mask: Memory

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + self.mask.nbytes


class _Spans(NamedTuple):
    """For each row: its file, and its tokens there."""

    files: Numbers
    firsts: Numbers
    counts: Numbers


@dataclass(frozen=True)
class _Tokens:
    name: str = "tokens"

    def recognises(self, content: Content) -> bool:
        """Any bytes could be tokens, even those that look compressed."""
        return is_for_tokens(content.options)

    def index(self, content: Content) -> Index:
        return index_of(content)

    def reader(self, files: CatalogFiles) -> Reader:
        return _TokenReader(files)


class _TokenReader(Reader):
    def __init__(self, files: CatalogFiles) -> None:
        self._files = files
        self._options = parsed(next((file.options for file in files.catalog.files if file.container), ""))
        self._shards = FileShards(files, self._load) if files.catalog.is_cached else None
        self._table = FileTable(files)
        self._headers: dict[int, Header] = {}
        # By file, once its header is known: the byte that its tokens start at, and what else it has.
        self._starts = np.full(len(files.catalog.files), -1)
        self._has_mask, self._has_bounds, self._eos_opens = np.zeros((3, len(self._starts)), bool)
        self._types = np.zeros(len(self._starts), "U1")

    def describe(self, selection: Selection) -> Schema:
        if selection.fields is not None:
            raise ConfigError("Token files have just their tokens. Leave out fields=.")
        filled = [number for number, file in enumerate(self._files.catalog.files) if file.count]
        headers = [self._header(filled[place]) for place in golden_places(len(filled), _FILES_SAMPLED)]
        dtype = np.dtype(headers[0].dtype if headers else self._options.dtype or np.int64)
        types = {FIELD: dtype} | ({LOSS_MASK: np.dtype(bool)} if any(h.has_mask for h in headers) else {})
        specs = [plain_spec(name, each, (self._options.length,)) for name, each in types.items()]
        catalog = self._files.catalog
        mean = sum(file.size for file in catalog.files) / max(catalog.count, 1)
        schema = packed_schema(specs) if self._options.length else Schema(tuple(specs), mean)
        return replace(schema, payload=TOKENS.name, takes_all=True)

    def pin(self, schema: Schema, records: Numbers, upcoming: Numbers) -> list[Pin]:
        self._table.read_ahead.ask(upcoming)
        return [self._shards.pin(records, upcoming, None)] if self._shards else []

    def read(self, schema: Schema, records: Numbers, allocate: Allocate, allows_missing: bool) -> Result:
        return up_to_error(
            lambda count: self._columns(schema, records[:count], allocate),
            len(records),
            lambda bad_row: self.place(bad_row, int(records[bad_row.row])),
        )

    def stored(self, schema: Schema, records: Numbers, allocate: Allocate) -> Mapping[str, Stored]:
        return {name: Stored(column) for name, column in self._columns(schema, records, allocate).items()}

    def place(self, bad_row: RowError, record: int) -> DataError:
        return self._files.place(bad_row, record)

    def locate(self, record: int) -> list[Location]:
        """A window has one for each document in it, whose number is known only if the files list them."""
        spans, path = self._spans(np.array([record])), self._files.path_of(record)
        number, firsts = int(spans.files[0]), spans.firsts
        header, bounds = self._header(number), self._files.index(number).numbers
        if self._options.length:
            schema = packed_schema([plain_spec(FIELD, np.dtype(header.dtype), (self._options.length,))])
            sizes = self._columns(schema, np.array([record]), fresh)[segments_name(FIELD)].values[::2]
            firsts = firsts + offsets_of(sizes)[:-1]
            records = located(bounds, firsts).tolist() if len(bounds) else [None] * len(firsts)
        else:
            records = [record - int(self._files.starts[number])]
        offsets = header.start + firsts * np.dtype(header.dtype).itemsize
        return [Location(str(path), *each) for each in zip(records, offsets.tolist(), strict=True)]

    def _header(self, number: int) -> Header:
        if number not in self._headers:
            header = Header.of(index := self._files.index(number))
            self._has_mask[number], self._has_bounds[number] = header.has_mask, len(index.numbers) > 0
            self._eos_opens[number], self._types[number] = header.eos_opens, np.dtype(header.dtype).char
            self._starts[number], self._headers[number] = header.start, header
        return self._headers[number]

    def _spans(self, records: Numbers) -> _Spans:
        files = self._files.files_of(records)
        within, (length, stride, *_) = records - self._files.starts[files], self._options
        for number in np.unique(files[self._starts[files] < 0]).tolist():
            try:
                self._header(number)
            except DataError as error:
                raise FileError(int((files == number).argmax()), error) from None
        if length and stride:
            return _Spans(files, within * stride, np.full(len(records), length))
        firsts, ends = np.empty((2, len(records)), np.int64)
        for number, rows in grouped(files):
            bounds = self._files.index(number).numbers
            firsts[rows], ends[rows] = bounds[within[rows]], bounds[within[rows] + 1]
        return _Spans(files, firsts, ends - firsts)

    def _columns(self, schema: Schema, records: Numbers, allocate: Allocate) -> dict[str, Column]:
        spans, columns = self._spans(records), {}
        for spec in schema.fields:
            dtype, is_mask = np.dtype(spec.dtype), spec.name == LOSS_MASK
            if not is_mask:
                self._check_alike(schema, spans.files)
            out = allocate(int(spans.counts.sum()) * dtype.itemsize)
            if self._shards:
                self._from_shards(records, spans, is_mask, dtype.itemsize, out)
            elif is_mask:
                self._from_masks(spans, out)
            else:
                self._from_files(records, spans, dtype.itemsize, out)
            columns[spec.name] = self._column(out.view(dtype), spans)
        if FIELD in schema.decoded:
            columns[segments_name(FIELD)] = self._segments(spans, columns[FIELD].values)
        return columns

    def _column(self, values: Array, spans: _Spans) -> Column:
        if self._options.length:
            return even_column(values, self._options.length)
        return Column(values, offsets_of(spans.counts), shapes=spans.counts[:, None])

    def _check_alike(self, schema: Schema, files: Numbers) -> None:
        """Raises for a file that is unlike those that were sampled for the schema."""
        is_other = self._types[files] != np.dtype(schema[FIELD].dtype).char
        has_lost_mask = self._has_mask[files] & (schema.takes_all and len(schema.fields) == 1)
        if (row := first_true(is_other | has_lost_mask)) is not None:
            what = f"tokens of {self._header(files[row]).dtype}" if is_other[row] else "a loss mask"
            problem = f"has {what}, unlike the other files. Make a Dataset of each kind, and concat them."
            raise FileError(row, DataError(problem, path=self._files.catalog.files[files[row]].path))

    def _load(self, content: Content, index: Index, records: range, wanted: None) -> _Shard:
        header, (length, stride, *_) = Header.of(index), self._options
        if length and stride:
            first, end = records.start * stride, (records.stop - 1) * stride + length
        else:
            first, end = index.numbers[[records.start, records.stop]].tolist()
        width = np.dtype(header.dtype).itemsize
        tokens, mask = content.read(header.start + first * width, header.start + end * width), fresh(0)
        if header.has_mask:
            with open_file(mask_path(content.path)) as file:
                file.read_into(mask := fresh(end - first), first)
        return _Shard(first, tokens, mask)

    def _from_shards(self, records: Numbers, spans: _Spans, is_mask: bool, width: int, out: Memory) -> None:
        assert self._shards is not None
        found = sorted(self._shards.get(records, None).items())
        sources = np.searchsorted([number for number, _ in found], self._shards.layout.shards_of(records))
        starts = spans.firsts - np.array([shard.first for _, shard in found], np.int64)[sources]
        arrays = [shard.mask if is_mask else shard.tokens for _, shard in found]
        if is_mask:
            is_absent = ~self._has_mask[spans.files]
            sources[is_absent], starts[is_absent] = len(arrays), 0
            arrays.append(np.ones(spans.counts.max(initial=0), np.uint8))
        kernels.gather(arrays, sources, starts * width, spans.counts * width, out)

    def _from_files(self, records: Numbers, spans: _Spans, width: int, out: Memory) -> None:
        starts, sizes = self._starts[spans.files] + spans.firsts * width, spans.counts * width
        self._table.read(records, lambda table, files, _: table.gather(files, starts, sizes, out))

    def _from_masks(self, spans: _Spans, out: Memory) -> None:
        """Every token counts in a file that has none."""
        out[:], places = 1, offsets_of(spans.counts).tolist()
        for number, rows in grouped(spans.files):
            try:
                if self._has_mask[number]:
                    with open_file(mask_path(self._files.catalog.files[number].path)) as file:
                        for row in rows.tolist():
                            file.read_into(out[places[row] : places[row + 1]], int(spans.firsts[row]))
            except DataError as error:
                raise FileError(rows[0], error) from None

    def _segments(self, spans: _Spans, tokens: Array) -> Column:
        length, rows = self._options.length or 1, len(spans.files)
        # Where documents open among all the rows' tokens, and how far into its first one each row starts.
        opens, into = [np.arange(rows) * length], np.zeros(rows, np.int64)
        if self._options.eos is not None:
            found = np.flatnonzero(tokens == self._options.eos)
            found += ~self._eos_opens[spans.files][found // length]
            opens.append(found[found < len(tokens)])
        for number, some in grouped(spans.files[listed := np.flatnonzero(self._has_bounds[spans.files])]):
            bounds, own = self._files.index(number).numbers, listed[some]
            firsts = spans.firsts[own]
            after = np.searchsorted(bounds, firsts, side="right")
            counts = np.searchsorted(bounds, firsts + length) - after
            into[own] = firsts - bounds[after - 1]
            opens.append(bounds[ranges(after, counts)] + np.repeat(own * length - firsts, counts))
        places = np.sort(np.concatenate(opens), kind="stable")
        places = places[np.diff(places, prepend=-1) > 0]
        bounds, starts = np.searchsorted(places, np.arange(rows + 1) * length), np.zeros_like(places)
        starts[bounds[:-1]] = into
        return segments_column(bounds, np.diff(places, append=len(tokens)), starts)


TOKENS = _Tokens()
