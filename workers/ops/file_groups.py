"""The files that one lane of a stream has open in a worker."""

import threading
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workers import formats
from workers.columns.column import Numbers, offsets_of
from workers.common import threads
from workers.common.errors import DataError, UnreadableError
from workers.indexing.catalogs import catalog_of
from workers.io.stores.kept import keeping, stop_keeping
from workers.ops.base import Context
from workers.ops.files import Files
from workers.orders.blocks import Part, slice_of
from workers.orders.layout import Layout
from workers.protocol.blocks import Block, Dropped
from workers.protocol.catalog import FileSummary
from workers.protocol.messages import NO_SPANS
from workers.readers.base import Reader
from workers.readers.checked import CheckedReader
from workers.readers.shard_cache import Pin


class Opened(NamedTuple):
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


class OpenGroup:
    """For any number of threads. It indexes its files when they are first needed."""

    def __init__(self, sampled: Files, block: Block) -> None:
        self.is_begun = False
        self._sampled, self._paths = sampled, {part[0]: block.paths[part[0]] for part in block.parts}
        self._listed = block.listed
        self._lock = threading.Lock()
        self._opened: Opened | None = None
        self._pins: list[Pin] = []

    def opened(self, context: Context) -> Opened:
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

    def _open(self, context: Context) -> Opened:
        sampled, files, bad = self._sampled, dict[int, FileSummary](), list[Dropped]()
        paths = [] if self._listed else list(map(keeping, self._paths.values()))
        outcomes = context.indexer.summarise_all(paths, sampled.opening) or [*self._listed]
        for path in paths:
            stop_keeping(path)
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
        return Opened(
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
