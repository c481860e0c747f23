"""Lays records of given lengths out in rows. States count such rows, so this never changes."""

from typing import Literal, TypeAlias

import numpy as np

from workers.columns.column import Numbers, located, offsets_of
from workers.native import kernels
from workers.schema.packed import Segments

Method: TypeAlias = Literal["best_fit", "concat"]


def cut_rows(lengths: Numbers, length: int, skipped: int = 0) -> Segments:
    """End to end, from item `skipped`. The last row may be short, and empty records are in none."""
    bounds = offsets_of(lengths) - skipped
    edges = np.arange(0, bounds[-1], length)
    opens = np.union1d(edges, bounds[(bounds >= 0) & (bounds < bounds[-1])])
    reads = located(bounds[:-1], opens)
    firsts = np.append(np.searchsorted(opens, edges), len(opens))
    return Segments(firsts, reads, opens - bounds[reads], np.diff(opens, append=bounds[-1])[: len(opens)])


def fit_rows(lengths: Numbers, length: int) -> Segments:
    """Each record whole, by best fit decreasing. The rows come in the order of their first records."""
    longest_first = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    bins = np.empty_like(longest_first)
    firsts = np.full(kernels.best_fit(lengths[longest_first], length, bins), len(lengths))
    np.minimum.at(firsts, bins, longest_first)
    reads = longest_first[np.lexsort((longest_first, firsts[bins]))]
    counts = np.bincount(bins, minlength=len(firsts))[np.argsort(firsts)]
    return Segments(offsets_of(counts), reads, np.zeros_like(reads), lengths[reads])
