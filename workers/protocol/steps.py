"""Which of a request's rows make each step's batch, when some of them are bad."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from workers.columns.column import Flags, Numbers

# What takes a bad row's place: nothing, the record that the worker found, or a good row of the same step.
Remedy: TypeAlias = Literal["nothing", "substitute", "repeat"]


class Steps(NamedTuple):
    """Step i has rows bounds[i] to bounds[i + 1]."""

    bounds: Numbers
    remedy: Remedy = "nothing"

    def rows(self, step: int, is_good: Flags, has_record: Flags) -> Numbers:
        """A step with no good row keeps one that has a substitute, if there is one, so as not to be empty."""
        rows = np.arange(*self.bounds[step : step + 2])
        if self.remedy == "substitute":
            kept: Numbers = rows[has_record[rows]]
        elif not is_good[rows].any():
            kept = rows[has_record[rows]][:1]
        else:
            kept = repeating_good(rows, is_good) if self.remedy == "repeat" else rows[is_good[rows]]
        return kept


def repeating_good(rows: Numbers, is_good: Flags) -> Numbers:
    """The bad rows are filled with the good ones in turn. With no good ones, they stay."""
    good, filled = rows[is_good[rows]], rows.copy()
    if len(good):
        filled[~is_good[rows]] = np.resize(good, len(rows) - len(good))
    return filled
