"""A worker as a Ray actor."""

import os
import pickle
import threading
import time
import traceback
from dataclasses import replace
from typing import Any

import numpy as np
import ray

from workers.buffers import Arena, Block, Recycler
from workers.columns import Array, Numbers
from workers.errors import DataError, LoaderError, WorkerError
from workers.indexes import Indexes
from workers.messages import (
    Catalog,
    Extent,
    FileSummary,
    Greeting,
    Parcel,
    Request,
    Schema,
    Selection,
    UnknownCatalogError,
)
from workers.segments import BorrowedSegments, SegmentAddress
from workers.version import __version__
from workers.worker import Worker

_TIDY_SECONDS = 0.5
_IDLE_CATALOG_SECONDS = 600.0


class Actor:
    def __init__(self) -> None:
        self._worker = Worker(Indexes())
        self._segments = BorrowedSegments()
        self._scratch = Recycler(Block, keep=2)
        threading.Thread(target=self._tidy, name="shardloader-tidy", daemon=True).start()

    def call(self, version: str, message: bytes) -> Any:
        """Run one of the methods below. Errors return as values, so they reach users unwrapped."""
        try:
            if version != __version__:
                raise WorkerError(
                    f"The trainer has shardloader {version}, but host {os.uname().nodename} has "
                    f"{__version__}. Install the same version on every node."
                )
            method, arguments = pickle.loads(message)
            return getattr(self, f"_{method}")(*arguments)
        except (LoaderError, UnknownCatalogError) as error:
            return error.with_traceback(None)
        except Exception:
            return WorkerError(f"A worker on host {os.uname().nodename} failed:\n{traceback.format_exc()}")

    def _greet(self, catalog: Catalog | None, may_scan: bool) -> Greeting:
        unindexed = [] if catalog is None or may_scan else self._worker.unindexed(catalog)
        if catalog is not None and not unindexed:
            self._worker.open(catalog)
        return Greeting(ray.get_runtime_context().get_node_id(), os.uname().nodename, os.getpid(), unindexed)

    def _index(self, paths: list[str], container: str | None) -> list[FileSummary | DataError]:
        return self._worker.index(paths, container)

    def _export_indexes(self, files: list[FileSummary]) -> list[Numbers]:
        return self._worker.export_indexes(files)

    def _adopt_indexes(self, files: list[FileSummary], indexes: list[Numbers]) -> None:
        self._worker.adopt_indexes(files, indexes)

    def _describe(self, catalog_key: str, selection: Selection) -> Schema:
        return self._worker.describe(catalog_key, selection)

    def _read(self, request: Request, capacity: int, address: SegmentAddress | None) -> Parcel:
        segment = self._segments.open(address) if address else None
        arena = Arena(self._scratch.lend(capacity)[1] if segment is None else segment)
        piece = self._worker.read(request, arena.allocate)
        arrays: dict[str, list[Extent | Array | None]] = {
            name: [array if segment is None else _placed(array, arena) for array in column.arrays()]
            for name, column in piece.columns.items()
        }
        transport = "object_store" if segment is None else "segment"
        return Parcel(replace(piece, columns={}, transport=transport), arrays)

    def _tidy(self) -> None:
        while True:
            time.sleep(_TIDY_SECONDS)
            self._segments.drop_abandoned()
            self._worker.drop_idle(_IDLE_CATALOG_SECONDS)


def _placed(array: Array | None, arena: Arena) -> Extent | Array | None:
    """The array's place in the segment, after a copy if need be. Ray carries what doesn't fit."""
    if array is None or array.size == 0:
        return array
    if arena.offset_of(array) is None:
        copy = arena.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
        np.copyto(copy, array)
        array = copy
    offset = arena.offset_of(array)
    return array if offset is None else Extent(offset, array.nbytes, array.dtype.str, array.shape)
