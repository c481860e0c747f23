"""The length of one field in every record, which is what length-aware planners work from."""

import functools
from dataclasses import dataclass

import numpy as np

from workers.columns.column import Array, Numbers, compacted
from workers.native import kernels
from workers.schema.padding import AxisRule


@dataclass(frozen=True, eq=False)
class Lengths:
    """By record, in the least signed type that holds them.

    `widths` are what each would be padded to alone.
    """

    values: Array
    rule: AxisRule

    def of(self, records: Numbers) -> Numbers:
        return self.values[records].astype(np.int64)

    @functools.cached_property
    def widths(self) -> Array:
        return self.values if self.rule.is_loose else compacted(self.rule.widths(self.values))

    @functools.cached_property
    def mean_width(self) -> float:
        return max(int(self.widths.sum(dtype=np.int64)) / max(len(self.widths), 1), 1.0)

    @functools.cached_property
    def digest(self) -> str:
        """Saved states hold it, so the way it is made never changes."""
        return f"{kernels.crc32c(self.widths.astype(self.widths.dtype.newbyteorder('<')).view(np.uint8)):08x}"

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.rule.is_loose else self.widths.nbytes)

    @property
    def widest(self) -> int:
        return self.rule.sizes[-1] if self.rule.sizes else int(self.widths.max(initial=0))
