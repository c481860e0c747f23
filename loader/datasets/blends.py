"""The sources of `Dataset.concat` and `Dataset.mix`, whose records are numbered through their members."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, TypeAlias

import numpy as np

from loader.datasets.base import GetExecutor, Source, digest_of
from loader.datasets.concat import ConcatSource
from loader.datasets.derived import DerivedSource
from loader.datasets.subsets import SubsetSource
from workers.columns.column import Numbers, located, offsets_of
from workers.common.arguments import check_choice
from workers.common.errors import ConfigError
from workers.ops.recipes import Origin
from workers.orders.mix import MixOrder, MixSourceOrder
from workers.orders.shuffle import Order, Ordering
from workers.schema.schema import Schema

Until: TypeAlias = Literal["first_exhausted", "all_exhausted"]


class BlendSource(DerivedSource):
    """Subsets of one dataset are read as one subset of it, so that a thousand classes cost one read."""

    def __init__(self, members: Sequence[Source]) -> None:
        self._members = members
        self._wholes = [each.inners[0] if isinstance(each, SubsetSource) else each for each in members]
        distinct = list(dict.fromkeys(self._wholes))
        if len(distinct) < len(members):
            inner: Source = SubsetSource(
                distinct[0] if len(distinct) == 1 else ConcatSource(distinct),
                _Rejoined(members, self._wholes),
            )
        else:
            self._wholes, inner = list(members), members[0] if len(members) == 1 else ConcatSource(members)
        super().__init__(inner)
        self._firsts: Numbers | None = None

    def fingerprint(self) -> str:
        """Of the members, since whether they are read as one depends on their being the same objects."""
        return ConcatSource(self._members).fingerprint()

    def origin(self) -> Origin:
        return self._inner.origin()

    def parts(self) -> list[Source]:
        return self._inner.parts()

    def sources_of(self, records: Numbers) -> Numbers:
        if self._firsts is None:
            self._firsts = offsets_of(np.array([member.count() for member in self._members]))
        return located(self._firsts, records)

    def _derived_schema(self, inner: Schema, get_executor: GetExecutor) -> Schema:
        return inner


@dataclass(frozen=True)
class _Rejoined:
    members: Sequence[Source]
    wholes: Sequence[Source]

    def __call__(self, source: Source, get_executor: GetExecutor) -> Numbers:
        firsts, parts = _firsts({whole: whole.count(get_executor) for whole in self.wholes}), []
        for member, whole in zip(self.members, self.wholes, strict=True):
            own = (
                member.picks(get_executor).records
                if isinstance(member, SubsetSource)
                else np.arange(whole.count())
            )
            parts.append(firsts[whole] + own)
        return np.concatenate(parts)


def _firsts(counts: dict[Source, int]) -> dict[Source, int]:
    return dict(zip(counts, offsets_of(np.array(list(counts.values()))).tolist(), strict=False))


class MixSource(BlendSource):
    def __init__(self, members: Sequence[Source], weights: Any, until: Until) -> None:
        check_choice("until", until, Until)
        super().__init__(members)
        self._weights = _weights(weights, len(members))
        self._until = until
        self._quotas: list[int] | None = None

    def is_mixed(self) -> bool:
        return True

    def fingerprint(self) -> str:
        return digest_of(f"mix {super().fingerprint()} {self._get_quotas()}")

    def order(self, shuffle: bool, seed: int, window: int) -> Ordering:
        """The window is shared out as the places are, so that all the sources' windows turn over together."""
        quotas, is_windowed, orders = self._get_quotas(), window < self.count(), []
        stored = _firsts({whole: whole.layout().stored_count for whole in self._wholes})
        first, total = 0, sum(quotas)
        for number, (member, quota) in enumerate(zip(self._members, quotas, strict=True)):
            if quota:
                share = -(-window * quota // total) if is_windowed else None
                order = Order(member.count(), shuffle, f"{seed} source {number}", share, member.layout())
                orders.append(MixSourceOrder(order, quota, first, stored[self._wholes[number]]))
            first += member.count()
        return MixOrder(orders, shuffle, seed)

    def _get_quotas(self) -> list[int]:
        """Each source's records in an epoch."""
        if self._quotas is None:
            ends = []
            for number, (member, weight) in enumerate(zip(self._members, self._weights, strict=True)):
                if weight and not member.count():
                    raise ConfigError(f"Source {number} of the mix, {member}, is empty. Give it weight 0.")
                ends += [member.count() / weight] if weight else []
            end = min(ends) if self._until == "first_exhausted" else max(ends)
            quotas = [max(round(end * weight), 1) if weight else 0 for weight in self._weights]
            if sum(quotas) >= 2**56:
                raise ConfigError("weights are so uneven that an epoch would never end. Raise the smallest.")
            self._quotas = quotas
        return self._quotas


def _weights(given: Any, count: int) -> list[Fraction]:
    weights = [1] * count if given is None else given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(weights, list | tuple) or len(weights) != count:
        raise ConfigError(f"weights is {given!r:.80}. Give a list with one for each of the {count} datasets.")
    for number, weight in enumerate(weights):
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise ConfigError(f"weights has {weight!r} for dataset {number}. Give a number, 0 or more.")
    if not any(weights):
        raise ConfigError("weights are all 0. Give at least one dataset a weight above 0.")
    # As written, so that 0.7 and 0.3 are the same mix as 7 and 3.
    return [Fraction(repr(float(weight))) for weight in weights]
