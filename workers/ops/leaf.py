"""The bases of the ops that have no children."""

import functools
from abc import abstractmethod

from workers.columns.buffers import Allocate
from workers.columns.column import Array, Numbers
from workers.columns.random import Rows, digests_of, with_numbers
from workers.common.errors import DataError, RowError
from workers.ops.base import Context, Op
from workers.protocol.location import Location
from workers.protocol.messages import Result
from workers.readers.base import Reader
from workers.readers.shard_cache import Pin
from workers.schema.schema import FieldSpec


class Leaf(Op):
    @abstractmethod
    def contents_key(self) -> str:
        """Unlike the fingerprint, it changes with any write to the records."""

    @property
    def has_cached_shards(self) -> bool:
        return False

    def files(self) -> list[tuple[str, int]]:
        """For each file that has records, what identifies them wherever it lies, and how many they are."""
        return [(self.fingerprint, self.count)]

    def origins(self, records: Numbers) -> Array:
        """For each, two uint64 that identify its stored bytes. Only a write to its own file changes them."""
        return with_numbers(self._digests, records)

    @functools.cached_property
    def _digests(self) -> Array:
        return digests_of([self.contents_key()])

    def cache_terms(self) -> object:
        terms = self.count > 0 and self.contents_key(), self.schema.payload_name
        revised = [(spec.name, spec.unit) for spec in self.schema.fields if self._is_revised(spec)]
        return (*terms, revised) if revised else terms

    def _is_revised(self, spec: FieldSpec) -> bool:
        """Whether b43a76d may have misread it, so that what was cached from it can't be trusted."""
        name = self.schema.payload_name
        if name in ("json", "members") and "." in spec.source:
            return True
        may_be_rounded = spec.has_given_dtype or "float" in str(spec.stored)
        is_number = name in ("json", "parquet", "arrow", "npy") and not spec.is_string and not spec.shape
        return spec.unit is not None or (is_number and may_be_rounded)


class ReaderLeaf(Leaf):
    """It gets its records from a `Reader`."""

    phase = "decode"

    @abstractmethod
    def reader(self, context: Context) -> Reader: ...

    def pin(self, records: Numbers, upcoming: Numbers, context: Context) -> list[Pin]:
        return self.reader(context).pin(self.schema, records, upcoming)

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        return self.reader(context).read(self.schema, rows.records, allocate, context.request.allows_missing)

    def error_at(self, record: int, problem: str, context: Context) -> DataError:
        return self.reader(context).place(RowError(0, problem), record)

    def locate(self, record: int, context: Context) -> list[Location]:
        return self.reader(context).locate(record)
