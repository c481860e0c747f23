"""The roots of the trees that read a stream's blocks. They are in no dataset."""

import threading
import weakref
from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np
from cachetools import LRUCache

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Numbers
from workers.columns.random import Rows, hashed
from workers.common import threads
from workers.common.errors import DataError
from workers.ops.base import Context, Names, Op, Read, Resolver, Transform
from workers.ops.file_groups import OpenGroup
from workers.ops.files import Files
from workers.ops.given import over
from workers.ops.leaf import Leaf
from workers.ops.steps import applied, good_rows, keyed
from workers.orders.layout import Layout
from workers.protocol.blocks import ORIGINS, Block, Dropped, origins_column
from workers.protocol.messages import Result
from workers.readers.shard_cache import Pin

_GROUPS_KEPT = 2  # by each lane: the one that it is in, and the next


class _Kept:
    """What a worker keeps between the requests for one tree's blocks."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_lane: dict[int, LRUCache[object, object]] = {}
        self.groups: weakref.WeakValueDictionary[object, OpenGroup] = weakref.WeakValueDictionary()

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

    def _group(self, block: Block, kept: _Kept) -> OpenGroup:
        with kept.lock:
            group = kept.groups.setdefault(key := (block.parts, block.lane), OpenGroup(self.sampled, block))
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


@dataclass(frozen=True, eq=False, kw_only=True)
class Finish(Transform):
    """Puts packed rows, which the trainer has made, through the ops that come after `pack`."""

    def described(self, resolver: Resolver | None = None) -> Op:
        return replace(self, schema=self.child.schema)

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        given, block = context.request.given, context.request.block
        assert given is not None and block is not None
        return context.read(over(self.child, given.columns, block.paths), rows, allocate)
