"""`Dataset.sample`: the same records, in an order that draws them by their weights."""

import functools
import hashlib
from dataclasses import dataclass, replace

from workers.columns.buffers import Allocate
from workers.columns.column import Array
from workers.columns.random import Rows
from workers.common.errors import ConfigError
from workers.ops.base import Context, Names, Op, Resolver, Transform, digest_of
from workers.orders.sample import SampleOrder
from workers.orders.shuffle import Ordering
from workers.protocol.messages import Result


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample(Transform):
    """`size` is the draws in an epoch, by default as many as there are records."""

    has_weights = True
    always_shuffles = True

    weights: Array
    size: int | None

    def __str__(self) -> str:
        return f"a sample of {self.child}"

    @property
    def has_items(self) -> bool:
        return self.child.has_items

    def counted(self, resolver: Resolver) -> Op:
        if len(self.weights) != self.count:
            raise ConfigError(
                f"sample was given {len(self.weights):,} weights, but {self.child} has {self.count:,} "
                "records. Give one for each record. By class, that is weights[data.column('label')]."
            )
        return self

    def described(self, resolver: Resolver) -> Op:
        return replace(self, schema=self.child.schema)

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest_of(f"sample {self.child.fingerprint} {self.weights_digest}")

    @functools.cached_property
    def weights_digest(self) -> str:
        return f"{hashlib.blake2b(self.weights.data, digest_size=16).hexdigest()} {self.size or self.count}"

    def order(self, shuffle: bool, seed: int, window: int, lanes: int = 1) -> Ordering:
        return SampleOrder(self.weights, self.size or self.count, self.layout, seed, window)

    def parts(self) -> list[Op]:
        return self.child.parts()

    def source_of(self, name: str) -> Op | None:
        return self.child.source_of(name)

    def for_workers(self, names: Names) -> Op:
        return self.child.for_workers(names)

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        return context.read(self.child, rows, allocate)
