"""The roots of the trees that read a stream's blocks. They are in no dataset."""

import threading
import weakref
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from workers import formats
from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Numbers, offsets_of
from workers.columns.random import Rows, hashed
from workers.common import threads
from workers.common.errors import DataError, UnreadableError
from workers.indexing.catalogs import catalog_of
from workers.ops.base import Context, Names, Op, Read, Resolver, Transform
from workers.ops.files import Files
from workers.ops.given import over
from workers.ops.leaf import Leaf
from workers.ops.steps import applied, good_rows, keyed
from workers.orders.blocks import Part, slice_of
from workers.orders.layout import Layout
from workers.protocol.blocks import ORIGINS, Block, Dropped, origins_column
from workers.protocol.catalog import FileSummary
from workers.protocol.messages import NO_SPANS, Result
from workers.readers.base import Reader
from workers.readers.checked import CheckedReader
from workers.readers.shard_cache import Pin

_GROUPS_KEPT = 2  # by each lane: the one that it is in, and the next


class _Kept:
    """What a worker keeps between the requests for one tree's blocks."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_lane: dict[int, LRUCache[object, object]] = {}
        self.groups: weakref.WeakValueDictionary[object, _OpenGroup] = weakref.WeakValueDictionary()

    def keep(self, lane: int, key: object, value: object) -> None:
        with self.lock:
            self.by_lane.setdefault(lane, LRUCache(_GROUPS_KEPT))[key] = value


@dataclass(frozen=True, eq=False, kw_only=True)
class Blocks(Leaf):
    """Its records are lanes, so that each has an owner. Its last `steps` children are the stream's ops."""

    phase = "decode"

    lanes: int
    steps: int
    lane_bytes: int  # that a lane has to fetch at a time

    def described(self, resolver: Resolver) -> Op:
        return self

    def for_workers(self, names: Names) -> Op:
        return replace(self, children=tuple(child.for_workers(None) for child in self.children))

    @property
    def count(self) -> int:
        return self.lanes

    @property
    def layout(self) -> Layout:
        return Layout(np.arange(self.lanes + 1), np.full(self.lanes, self.lane_bytes), is_cached=True)

    @property
    def fingerprint(self) -> str:
        return "blocks"

    def contents_key(self) -> str:
        return self.fingerprint

    @property
    def has_cached_shards(self) -> bool:
        return True

    def pin(self, records: Numbers, upcoming: Numbers, context: Context) -> list[Pin]:
        block = context.request.block
        return self._pin(block, context.keep(self, _Kept), context) if block and len(records) else []

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        block, steps = context.request.block, self.children[len(self.children) - self.steps :]
        assert block is not None
        try:
            table = context.request.given or self._stored(block, context)
            for number, step in enumerate(() if block.reads_only else steps):
                table = applied(step, number, table, context, allocate if step is steps[-1] else fresh)
        except DataError as error:
            return Result({}, 0, error)
        return replace(table)  # since the worker fills in the rest

    def answer(self, read: Read, rows: Rows, allocate: Allocate, context: Context) -> Result:
        if context.request.crashers.keys() & set(rows.records.tolist()) and context.request.block:
            paths = ", ".join(context.request.block.paths.values()) or "a stream"
            return Result(
                {},
                0,
                DataError(f"A record of {paths} crashes the process that reads it. Mend or exclude that."),
            )
        return context.read(self, rows, allocate)

    def error_at(self, record: int, problem: str, context: Context) -> DataError:
        return DataError(f"in lane {record} of the stream, {problem}")

    @abstractmethod
    def _pin(self, block: Block, kept: _Kept, context: Context) -> list[Pin]: ...

    @abstractmethod
    def _stored(self, block: Block, context: Context) -> Result:
        """Its records as the source has them, with their origins."""


def _table(op: Op, rows: Rows, keys: Numbers, files: Numbers, records: Numbers, context: Context) -> Result:
    columns, kept, errors = good_rows(lambda some: context.read(op, some, fresh), rows)
    columns[ORIGINS] = origins_column(keys[kept], files[kept], records[kept])
    dropped = [Dropped(error, int(files[row]), int(records[row])) for row, error in errors.items()]
    return Result(columns, len(kept), dropped=dropped)


class CountedBlocks(Blocks):
    """Its first child is the source."""

    def _pin(self, block: Block, kept: _Kept, context: Context) -> list[Pin]:
        pins = self.children[0].pin(block.records, block.spans, context)
        kept.keep(block.lane, None, pins)
        return pins

    def _stored(self, block: Block, context: Context) -> Result:
        rows, places = Rows(block.records, block.epochs, context.request.seed), np.arange(len(block.records))
        keys = keyed(np.full(len(rows), block.number * self.lanes + block.lane), places)
        return _table(self.children[0], rows, keys, np.full(len(rows), -1), block.records, context)


@dataclass(frozen=True, eq=False, kw_only=True)
class FileBlocks(Blocks):
    """`sampled` has the schema, and the catalog of the files that it was inferred from."""

    sampled: Files

    def _group(self, block: Block, kept: _Kept) -> "_OpenGroup":
        with kept.lock:
            group = kept.groups.setdefault(key := (block.parts, block.lane), _OpenGroup(self.sampled, block))
        kept.keep(block.lane, key, group)
        return group

    def _pin(self, block: Block, kept: _Kept, context: Context) -> list[Pin]:
        group = self._group(block, kept)
        if (following := block.following) and not (later := self._group(following, kept)).is_begun:
            later.is_begun = True
            threads.start(later.fetch, following, context)
        return [*group.pin(block, context), Pin([], [], lambda shards: None, keeps=group)]

    def _stored(self, block: Block, context: Context) -> Result:
        opened = self._group(block, context.keep(self, _Kept)).opened(context)
        files, records, _ = opened.slices(block)
        if block.key is None:
            keys, order = keyed(files, records), np.arange(len(records))
        else:
            order = np.argsort(keys := keyed(keyed(hashed(block.key).view(np.int64), files), records))
        rows = Rows(opened.numbered(files, records)[order], np.zeros_like(records), 0)
        context = replace(context, reader=lambda catalog: opened.reader)
        table = _table(opened.op, rows, keys[order], files[order], records[order], context)
        return replace(table, dropped=[*opened.bad_files * (block.number == 0), *table.dropped])


class _Opened(NamedTuple):
    """A group's files that have records. `firsts` are where each starts in `op`, by its number."""

    op: Files
    reader: Reader
    layouts: dict[int, Layout]
    firsts: dict[int, int]
    bad_files: list[Dropped]

    def slices(self, block: Block) -> tuple[Numbers, Numbers, Numbers]:
        """Each record's file and its number there, and the spans in `op` that are needed soon."""
        parts = [Part(*each) for each in block.parts if each[0] in self.layouts]
        slices = [
            slice_of(self.layouts[part.file], part, block.number, block.blocks, block.key) for part in parts
        ]
        files = np.repeat(np.array([part.file for part in parts], np.int64), [len(s.records) for s in slices])
        spans = (each.spans + self.firsts[part.file] for part, each in zip(parts, slices, strict=True))
        records = np.concatenate([np.arange(0), *(each.records for each in slices)])
        return files, records, np.concatenate([NO_SPANS, *spans])

    def numbered(self, files: Numbers, records: Numbers) -> Numbers:
        return records + np.array([self.firsts[file] for file in files.tolist()], np.int64)


class _OpenGroup:
    """For any number of threads. It indexes its files when they are first needed."""

    def __init__(self, sampled: Files, block: Block) -> None:
        self.is_begun = False
        self._sampled, self._paths = sampled, {part[0]: block.paths[part[0]] for part in block.parts}
        self._lock = threading.Lock()
        self._opened: _Opened | None = None
        self._pins: list[Pin] = []

    def opened(self, context: Context) -> _Opened:
        while not self._lock.acquire(timeout=threads.WAIT_SLICE):
            pass
        try:
            self.is_begun, self._opened = True, self._opened or self._open(context)
            return self._opened
        finally:
            self._lock.release()

    def pin(self, block: Block, context: Context) -> list[Pin]:
        try:
            opened = self.opened(context)
        except DataError:  # reading will say
            return []
        files, records, spans = opened.slices(block)
        self._pins = opened.op.pin(
            opened.numbered(files, records), spans, replace(context, reader=lambda _: opened.reader)
        )
        return self._pins

    def fetch(self, block: Block, context: Context) -> None:
        for pin in self.pin(block, context):
            pin.load()

    def _open(self, context: Context) -> _Opened:
        sampled, files, bad = self._sampled, dict[int, FileSummary](), list[Dropped]()
        outcomes = context.indexer.summarise_all(list(self._paths.values()), sampled.opening)
        for number, outcome in zip(self._paths, outcomes, strict=True):
            if isinstance(outcome := self._checked(outcome), FileSummary):
                files |= {number: outcome} if outcome.count else {}
            elif sampled.skips_bad_files and not isinstance(outcome, UnreadableError):
                bad.append(Dropped(outcome, number, -1, is_allowed=True))
            else:
                raise outcome
        catalog = catalog_of(tuple(files.values()), sampled.opening) if files else sampled.catalog
        op = replace(sampled, paths=tuple(file.path for file in catalog.files), indexed=catalog)
        reader = CheckedReader(formats.CONTAINERS[catalog.container], catalog, context.indexer.find)
        firsts = dict(zip(files, offsets_of([file.count for file in files.values()]).tolist(), strict=False))
        return _Opened(
            op, reader, {number: Layout.of_files([file]) for number, file in files.items()}, firsts, bad
        )

    def _checked(self, file: FileSummary | DataError) -> FileSummary | DataError:
        if isinstance(file, DataError):
            return file
        try:
            catalog_of((*self._sampled.catalog.files, file), self._sampled.opening)
        except DataError as error:  # it is of another format
            return error
        return file


@dataclass(frozen=True, eq=False, kw_only=True)
class Finish(Transform):
    """Puts packed rows, which the trainer has made, through the ops that come after `pack`."""

    def described(self, resolver: Resolver | None = None) -> Op:
        return replace(self, schema=self.child.schema)

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        given, block = context.request.given, context.request.block
        assert given is not None and block is not None
        return context.read(over(self.child, given.columns, block.paths), rows, allocate)
