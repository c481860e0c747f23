"""A user's function among an `Image`'s ops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workers.codecs.images.pixel_ops import PixelOp
from workers.columns.column import Array
from workers.common.errors import RowError
from workers.functions.code import Code, packed
from workers.functions.outline import outline_of


@dataclass(frozen=True, repr=False)
class Function(PixelOp):
    """It counts as random, since only running it could show that it isn't."""

    code: Code

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Function":
        return cls(packed(function))

    def __repr__(self) -> str:
        """The same in every process, since cache keys hold it."""
        return f"Function({self.code.name}, {outline_of(self.code.snapshot().function)})"

    def checked(self, returned: Any, channels: int) -> Array:
        """A copy, as (height, width, channels)."""
        pixels = np.asarray(returned)
        pixels = pixels[..., None] if pixels.ndim == 2 and channels == 1 else pixels
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (channels,):
            found = f"{pixels.dtype} of shape {pixels.shape}" if pixels.ndim else f"{returned!r:.80}"
            raise RowError(
                0,
                f"got {found} from {self.code.name}. Return uint8 of shape (height, width, {channels}), or "
                "do this in map.",
            )
        return pixels.copy()
