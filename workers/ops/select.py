"""`Dataset.select`: the records that the user lists."""

from dataclasses import dataclass

import numpy as np

from workers.columns.column import Array, Numbers
from workers.common.errors import ConfigError, RangeError
from workers.ops.base import Resolver
from workers.ops.subset import Choice


@dataclass(frozen=True, eq=False, kw_only=True)
class Select(Choice):
    """`indices` are record numbers, a slice, or a boolean for each record."""

    indices: slice | Array

    def choose(self, resolver: Resolver) -> Numbers:
        given, count = self.indices, self.child.count
        if isinstance(given, slice):
            try:
                return np.arange(*given.indices(count))
            except (TypeError, ValueError) as error:
                raise ConfigError(f"select was given {given}: {error}.") from None
        if given.dtype == bool:
            if len(given) != count:
                raise ConfigError(
                    f"select was given {len(given):,} booleans for {count:,} records. Give one for each."
                )
            return np.flatnonzero(given)
        for extreme in (int(given.min()), int(given.max())) if len(given) else ():
            if not -count <= extreme < count:
                raise RangeError(
                    f"select was given {extreme}, but {self.child} has {count:,} records, from 0."
                )
        records: Numbers = given.astype(np.int64) % max(count, 1)
        return records
