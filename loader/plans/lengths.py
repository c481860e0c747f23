"""The length of one field in every record, which is what length-aware planners work from."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from workers.columns.column import Array, Numbers, compacted
from workers.native import kernels
from workers.schema.padding import AxisRule

_UNPADDED = AxisRule(0)


@dataclass(frozen=True, eq=False)
class Lengths:
    """By record, in the least signed type that holds them.

    `widths` are what each would be padded to alone.

    measured: the fields, each with its axis, whose sizes add up to them. Empty if the records state them.
    scale: how many of them make one of the unit that the records state.
    parts: those of each field, if they are the sums over several.
    """

    values: Array
    rule: AxisRule = _UNPADDED
    measured: tuple[tuple[str, int], ...] = ()
    scale: int = 1
    parts: tuple["Lengths", ...] = ()

    def scaled(self, amount: float) -> int:
        """From the records' unit."""
        return amount * self.scale if isinstance(amount, int) else math.floor(round(amount * self.scale, 2))

    def stated(self, length: int | None) -> float | None:
        """In the records' unit."""
        return length if self.scale == 1 or length is None else length / self.scale

    def of(self, records: Numbers) -> Numbers:
        return self.values[records].astype(np.int64)

    @functools.cached_property
    def widths(self) -> Array:
        if self.parts:
            return compacted(np.array([part.widths for part in self.parts], np.int64).sum(axis=0))
        return self.values if self.rule.is_loose else compacted(self.rule.widths(self.values))

    @functools.cached_property
    def mean_width(self) -> float:
        return max(int(self.widths.sum(dtype=np.int64)) / max(len(self.widths), 1), 1.0)

    @functools.cached_property
    def digest(self) -> str:
        """Saved states hold it, so the way it is made never changes."""
        widths = self.widths.astype(self.widths.dtype.newbyteorder("<"), copy=False)
        return f"{kernels.crc32c(widths.view(np.uint8)):08x}"

    @property
    def nbytes(self) -> int:
        own = self.values.nbytes + (0 if self.widths is self.values else self.widths.nbytes)
        return own + sum(part.nbytes for part in self.parts)

    @property
    def widest(self) -> int:
        return self.rule.sizes[-1] if self.rule.sizes else int(self.widths.max(initial=0))
