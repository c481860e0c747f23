"""`Dataset.mix`: a concatenation whose order draws on the children by their weights."""

import functools
from dataclasses import dataclass
from fractions import Fraction

from workers.common.errors import ConfigError
from workers.ops.base import digest_of
from workers.ops.concat import Concat
from workers.orders.mix import Mixture, Until
from workers.orders.schedule import Phase


@dataclass(frozen=True, eq=False, kw_only=True)
class Mix(Concat):
    has_weights = True

    weights: tuple[float, ...]
    until: Until
    epoch_size: int | None = None
    reshuffles_shards: bool = False

    @functools.cached_property
    def fingerprint(self) -> str:
        records = Concat(children=self.children).fingerprint
        return digest_of(f"mix {records} {self.mixture.terms}")

    @functools.cached_property
    def mixture(self) -> Mixture:
        for number, (child, weight) in enumerate(zip(self.children, self.weights, strict=True)):
            if weight and not child.count:
                raise ConfigError(f"Source {number} of the mix, {child}, is empty. Give it weight 0.")
        stored = self.stored_bounds
        return Mixture(
            tuple(child.mixture or child.layout for child in self.children),
            tuple(stored[group] for group in self.groups or range(len(self.children))),
            # As written, so that 0.7 and 0.3 are the same mix as 7 and 3.
            tuple(Fraction(repr(weight)) for weight in self.weights),
            self.until,
            self.epoch_size,
            self.reshuffles_shards,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class NamedMix(Mix):
    """`weights` are those of its first rows, and `later` has each change to them with its global row.

    A loader orders it by workers/orders/named_mix.py, so that a state can go on in another mix.
    """

    names: tuple[str, ...]
    later: tuple[tuple[int, tuple[float, ...]], ...] = ()

    @property
    def phases(self) -> list[Phase]:
        changes = ((0, self.weights), *self.later)
        return [Phase(first, dict(zip(self.names, weights, strict=True))) for first, weights in changes]

    @functools.cached_property
    def fingerprint(self) -> str:
        records = Concat(children=self.children).fingerprint
        return digest_of(f"named mix {records} {self.mixture.terms} {self.names!a} {self.later}")
