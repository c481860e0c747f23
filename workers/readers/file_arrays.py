"""Arrays that stay in their files, which each worker opens: memory maps, HDF5 and Zarr."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from workers.columns.buffers import Allocate, Memory
from workers.columns.column import Array, Column, Numbers
from workers.common.errors import DamagedShardError, DataError, UnreadableError
from workers.io.files import current_stamp, open_file
from workers.io.mappings import mapping_failure
from workers.native import kernels
from workers.schema.conform import Stored

_ADVICE = (
    "Keep it unchanged, under the same path on every node; or give np.array(x), which is sent to the workers"
)


@dataclass(frozen=True, eq=False)
class FileArray(ABC):
    """As a `StoredArray` of numbers. `dtype` has the file's byte order, and `shape` is a row's."""

    path: str
    count: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __getstate__(self) -> dict[str, Any]:
        """Without what it has opened."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def item_type(self) -> np.dtype[Any]:
        return self.dtype.newbyteorder("=")

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.count * self.row_bytes

    @abstractmethod
    def rows(self, rows: slice | Numbers) -> Array:
        """A copy."""

    def take(self, rows: Numbers, allocate: Allocate) -> Stored:
        values = allocate(len(rows) * self.row_bytes).view(self.item_type)
        values.reshape(len(rows), *self.shape)[:] = self.rows(rows)
        return self.stored(values, len(rows))

    def stored(self, values: Array, count: int) -> Stored:
        steps = np.arange(count + 1)
        dims = Column(np.tile(np.array(self.shape, np.int64), count), steps * len(self.shape))
        return Stored(Column(values, steps * math.prod(self.shape)), dims)

    def bytes_between(self, start: int, stop: int) -> Memory:
        first = start // self.row_bytes
        rows = np.ascontiguousarray(self.rows(slice(first, -(-stop // self.row_bytes))), self.item_type)
        return rows.reshape(-1).view(np.uint8)[start - first * self.row_bytes :][: stop - start]

    def contents(self) -> Iterator[Memory]:
        """What changes with any write to it."""
        yield np.frombuffer(ascii((self, current_stamp(self.path))).encode(), np.uint8)


@dataclass(frozen=True, eq=False)
class MappedArray(FileArray):
    """`ends` are the first and last bytes of its file's part, by which a worker knows it for the same."""

    offset: int
    strides: tuple[int, ...]
    ends: bytes

    def view_of(self, mapping: Memory) -> Array:
        return np.ndarray((self.count, *self.shape), self.dtype, mapping, self.offset, self.strides)

    @functools.cached_property
    def _mapping(self) -> Memory:
        try:
            with open_file(self.path) as file:
                if ends_of(self.view_of(mapping := file.map())) == self.ends:
                    return mapping
            problem = "is not the file that from_arrays was given an array of"
        except (TypeError, ValueError):
            problem = "is shorter than the array that from_arrays was given"
        except DataError as error:
            problem = error.args[0].partition(". Check")[0]
        raise UnreadableError(f"{problem}. {_ADVICE}.", path=self.path)

    def rows(self, rows: slice | Numbers) -> Array:
        kernels.catch_mapping_failures()
        found = self.view_of(mapping := self._mapping)[rows]
        found = found.copy() if isinstance(rows, slice) else found
        # The rest of the page that a shrunken file ends in reads as zeros, with no signal.
        stamp = current_stamp(self.path)
        if kernels.has_failed(mapping) or (stamp and stamp.size < len(mapping)):
            vars(self).pop("_mapping", None)
            raise mapping_failure(self.path, is_in_cache=False)
        return found


def ends_of(array: Array) -> bytes:
    return bytes(array.flat[:256].tobytes() + array.flat[-256:].tobytes())


@dataclass(frozen=True, eq=False)
class ChunkedArray(FileArray):
    """Reading a row costs all the `chunk_rows` of its chunks."""

    chunk_rows: int

    @abstractmethod
    @contextmanager
    def opened(self) -> Iterator[Any]: ...

    def rows(self, rows: slice | Numbers) -> Array:
        with self.opened() as array:
            if (array.shape[1:], array.dtype) != (self.shape, self.dtype) or array.shape[0] < self.count:
                raise UnreadableError(
                    f"no longer has the array that from_arrays was given. {_ADVICE}.", path=self.path
                )
            try:
                if isinstance(rows, slice):
                    return np.asarray(array[slice(*rows.indices(self.count))])
                return np.array([array[row] for row in rows.tolist()]).reshape(-1, *self.shape)
            except MemoryError:
                raise
            except Exception as error:  # each filter has its own
                kind = UnreadableError if getattr(error, "errno", None) else DamagedShardError
                raise kind(
                    f"has a chunk that can't be read: {error}. Copy it again.", path=self.path
                ) from None


@dataclass(frozen=True, eq=False)
class Hdf5Array(ChunkedArray):
    name: str

    @contextmanager
    def opened(self) -> Iterator[Any]:
        import h5py

        try:
            try:
                file = h5py.File(self.path, "r")
            except OSError:  # the trainer may still have it open for writing
                file = h5py.File(self.path, "r", locking=False)
            array = file[self.name]
        except (OSError, KeyError) as error:
            raise UnreadableError(f"can't be opened: {error}. {_ADVICE}.", path=self.path) from None
        with file:
            yield array


@dataclass(frozen=True, eq=False)
class ZarrArray(ChunkedArray):
    """`array` pickles as the place where it is stored."""

    array: Any

    @contextmanager
    def opened(self) -> Iterator[Any]:
        # Zarr would give its fill value for every chunk.
        if self.path.startswith("/") and not current_stamp(self.path):
            raise UnreadableError(f"is not there. {_ADVICE}.", path=self.path)
        yield self.array

    def contents(self) -> Iterator[Memory]:
        """Its chunks are files of their own, so there is no one time to go by."""
        step = self.chunk_rows * self.row_bytes
        return (
            self.bytes_between(start, min(start + step, self.nbytes)) for start in range(0, self.nbytes, step)
        )
