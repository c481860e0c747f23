"""Some of a dataset's records under new numbers. `select`, `split` and `filter` resolve to this."""

import functools
import hashlib
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Numbers
from workers.columns.random import Rows
from workers.common.errors import DataError
from workers.common.terminal import warn
from workers.ops.base import DERIVED, Context, Names, Op, Resolver, Transform, digest_of, same_records_from
from workers.ops.repeats import Repeats, repeats_in
from workers.orders.layout import Layout
from workers.orders.mix import Mixture
from workers.orders.shuffle import Ordering
from workers.orders.subset_layout import subset_layout
from workers.protocol.messages import Result
from workers.readers.shard_cache import Pin


@dataclass(frozen=True, eq=False, kw_only=True)
class Subset(Transform):
    """`records` are the child's numbers for its records. Of a mix, they are in ascending order."""

    records: Numbers = field(default_factory=lambda: np.arange(0))
    repeats: Repeats | None = field(default=None, metadata=DERIVED)  # in a worker

    def __str__(self) -> str:
        return f"part of {self.child}"

    @property
    def has_items(self) -> bool:
        return self.child.has_items

    def described(self, resolver: Resolver) -> Op:
        return replace(self, schema=self.child.schema)

    @property
    def count(self) -> int:
        return len(self.records)

    @functools.cached_property
    def layout(self) -> Layout:
        return subset_layout(self.child.layout, self.records)

    @functools.cached_property
    def fingerprint(self) -> str:
        quotas = f" {self.mixture.terms}" if self.mixture else ""
        return digest_of(f"subset {self.child.fingerprint} {self.cache_terms()}{quotas}")

    @functools.cached_property
    def mixture(self) -> Mixture | None:
        return self.child.mixture.subset(self.records) if self.count and self.child.mixture else None

    def order(self, shuffle: bool, seed: int, window: int, lanes: int = 1) -> Ordering:
        return Op.order(self, shuffle, seed, window, lanes)

    def source_of(self, name: str) -> Op | None:
        return same_records_from(self, name)

    def child_records(self, records: Numbers) -> Iterator[tuple[Op, Numbers, Numbers]]:
        return super().child_records(self.records[records])

    def sources_of(self, records: Numbers) -> Numbers | None:
        return self.child.sources_of(self.records[records])

    @functools.cached_property
    def _repeats(self) -> Repeats | None:
        return repeats_in(self.records, self)

    def for_workers(self, names: Names) -> Op:
        child = self.child.for_workers(names)
        return replace(self, children=(child,), schema=self.schema.only(names), repeats=self._repeats)

    def cache_terms(self) -> object:
        return hashlib.blake2b(self.records.data, digest_size=16).hexdigest()

    def lineage_terms(self) -> object:
        return None

    def pin(self, records: Numbers, upcoming: Numbers, context: Context) -> list[Pin]:
        return self.child.pin(self.records[records], upcoming, context)

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        rows = self.repeats.applied(rows) if self.repeats else rows
        return context.read(self.child, rows.renumbered(self.records[rows.records]), allocate)

    def error_at(self, record: int, problem: str, context: Context) -> DataError:
        return self.child.error_at(int(self.records[record]), problem, context)


class Choice(Subset):
    """A subset whose records are chosen when it is first counted."""

    @abstractmethod
    def choose(self, resolver: Resolver) -> Numbers: ...

    def counted(self, resolver: Resolver) -> Op:
        subset = Subset(children=self.children, records=np.ascontiguousarray(self.choose(resolver), "<i8"))
        before, after = self.child.mixture, subset.mixture
        if before and after and (lost := after.quotas.count(0) - before.quotas.count(0)):
            warn(
                f"{type(self).__name__.lower()} leaves no records of {lost:,} of the sources in the mix of "
                f"{self.child}. The other sources share their weight.",
                stacklevel=2,
            )
        return subset
