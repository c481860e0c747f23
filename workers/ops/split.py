"""`Dataset.split`: one of several random parts. States depend on which records it gets, so that is fixed."""

from dataclasses import dataclass

import numpy as np

from workers.columns.column import Numbers, offsets_of
from workers.common.arguments import is_integer
from workers.common.errors import ConfigError
from workers.ops.base import Resolver
from workers.ops.subset import Choice
from workers.orders.mix import Mixture
from workers.orders.shuffle import permuted


@dataclass(frozen=True, eq=False, kw_only=True)
class Split(Choice):
    """Each of `sizes` is a share, a number of records, or None for the rest."""

    sizes: tuple[float | None, ...]
    seed: int
    part: int

    def choose(self, resolver: Resolver) -> Numbers:
        count, mixture, key = self.child.count, self.child.mixture, f"split {self.seed}"
        places, is_kept = self._places(count), np.zeros(count, bool)
        is_kept[_shuffled_evenly(mixture, key)[places] if mixture else permuted(places, count, key)] = True
        return np.flatnonzero(is_kept)

    def _places(self, count: int) -> Numbers:
        """This part's, in a shuffle of all the records."""
        given = [size if is_integer(size) else count * (size or 0.0) for size in self.sizes]
        rest = count - sum(given)
        slack = 0 if all(size is None or is_integer(size) for size in self.sizes) else 1e-6 * count
        if rest < -slack or (rest > slack and None not in self.sizes):
            raise ConfigError(
                f"split's sizes {list(self.sizes)} come to {sum(given):,.0f} records, but there are "
                f"{count:,}. Make them add up, or give None for the part that takes the rest."
            )
        counts = [max(rest, 0) if size is None else n for size, n in zip(self.sizes, given, strict=True)]
        ends = np.cumsum([0, *counts])
        start, stop = [*np.minimum(np.floor(ends[:-1] + 0.5), count), count][self.part : self.part + 2]
        return np.arange(int(start), int(stop))


def _shuffled_evenly(mixture: Mixture, key: str) -> Numbers:
    """With each source's records spread evenly through it, so that any part has its share of every source."""
    counts = np.array([source.layout.count for source in mixture.sources])
    # The seed also decides which sources' shares are rounded up.
    shifts = (permuted(np.arange(len(counts)), len(counts), f"{key} shifts") + 0.5) / len(counts)
    firsts, records, shares = offsets_of(counts), [], []
    for number in np.flatnonzero(counts).tolist():
        places = np.arange(counts[number])
        records.append(firsts[number] + permuted(places, len(places), f"{key} source {number}"))
        shares.append((places + shifts[number]) / len(places))
    shuffled: Numbers = np.concatenate(records)[np.argsort(np.concatenate(shares), kind="stable")]
    return shuffled
