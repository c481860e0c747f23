"""A mix's sources and weights, and how many records each source gives in an epoch."""

import functools
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal, TypeAlias

import numpy as np

from workers.columns.column import Numbers, offsets_of
from workers.common.errors import ConfigError
from workers.orders.layout import Layout
from workers.orders.mix import MixOrder, MixSourceOrder
from workers.orders.shuffle import Order, Ordering
from workers.orders.subset_layout import subset_layout

Until: TypeAlias = Literal["first_exhausted", "all_exhausted"]


@dataclass(frozen=True)
class Source:
    """A member that is no mix itself. `size` is its records in an epoch, before they are rounded."""

    layout: Layout
    first_stored: int
    size: Fraction


@dataclass(frozen=True)
class Mixture:
    """Its records are numbered through its members. `first_stored` has where their stored records start."""

    members: tuple["Layout | Mixture", ...]
    first_stored: tuple[int, ...]
    weights: tuple[Fraction, ...]
    until: Until

    @property
    def count(self) -> int:
        return sum(member.count for member in self.members)

    @functools.cached_property
    def sources(self) -> list[Source]:
        """In order. A member that is a mix shares out its weight, and is exhausted by one of its epochs."""
        groups = [
            m.sources if isinstance(m, Mixture) else [Source(m, 0, Fraction(m.count))] for m in self.members
        ]
        sizes = [sum(source.size for source in group) for group in groups]
        ends = [size / weight for size, weight in zip(sizes, self.weights, strict=True) if size and weight]
        end = (min if self.until == "first_exhausted" else max)(ends, default=Fraction(0))
        return [
            Source(source.layout, first + source.first_stored, source.size * end * weight / (size or 1))
            for group, size, weight, first in zip(groups, sizes, self.weights, self.first_stored, strict=True)
            for source in group
        ]

    @functools.cached_property
    def quotas(self) -> list[int]:
        """Each source's records in an epoch."""
        quotas = [max(round(source.size), 1) if source.size else 0 for source in self.sources]
        if sum(quotas) >= 2**56:
            raise ConfigError("weights are so uneven that an epoch would never end. Raise the smallest.")
        if not any(quotas):
            raise ConfigError("Only sources with weight 0 have records left in the mix. Give one a weight.")
        return quotas

    def subset(self, records: Numbers) -> "Mixture":
        """With the same weights. `records` are in ascending order."""
        firsts = offsets_of(np.array([member.count for member in self.members]))
        parts = np.split(records, np.searchsorted(records, firsts[1:-1]))
        members = (
            member.subset(own - first) if isinstance(member, Mixture) else subset_layout(member, own - first)
            for member, own, first in zip(self.members, parts, firsts, strict=False)
        )
        return replace(self, members=tuple(members))

    def order(self, shuffle: bool, seed: int, window: int) -> Ordering:
        """The window is shared out as the places are, so that all the sources' windows turn over together."""
        first, total, is_windowed, orders = 0, sum(self.quotas), window < self.count, []
        for number, (source, quota) in enumerate(zip(self.sources, self.quotas, strict=True)):
            if quota:
                share = -(-window * quota // total) if is_windowed else None
                order = Order(source.layout.count, shuffle, f"{seed} source {number}", share, source.layout)
                orders.append(MixSourceOrder(order, quota, first, source.first_stored))
            first += source.layout.count
        return MixOrder(orders, shuffle, seed)
