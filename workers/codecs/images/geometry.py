"""Plans crops, resizes and flips for many images at once, and folds them into as few passes as it can.

Sizes and corners have a row for each image, as (y, x).
"""

from dataclasses import dataclass, replace

import numpy as np

from workers.columns.column import Array, Flags, Numbers, first_true
from workers.common.errors import RowError
from workers.common.limits import Limits

_LONGEST_SIDE = 1 << 27


@dataclass(frozen=True)
class Pass:
    """Crop, resize, then keep a window, which may reach outside and is filled there."""

    crop: Numbers  # corner and size
    resized: Numbers
    window: Numbers
    interpolation: str | None = None  # None if it doesn't resize
    antialias: bool = True
    fill: tuple[int, ...] | None = None  # None if the window is inside

    @classmethod
    def of_all(cls, sizes: Numbers) -> "Pass":
        whole = np.hstack([np.zeros_like(sizes), sizes])
        return cls(whole, sizes, whole)


class Geometry:
    """Flips are applied in the last pass, so the pixels don't depend on how ops are split into passes.

    `fill`, if there is one, replaces that of every crop.
    """

    def __init__(self, sizes: Numbers, limits: Limits, fill: tuple[int, ...] | None = None) -> None:
        self._limits, self._fill = limits, fill
        self.passes = [Pass.of_all(self._checked(sizes))]
        self.flips: Flags = np.zeros(sizes.shape, bool)
        self._box: Array = self.passes[0].window.astype(float)  # the crop, in the source's pixels
        self.stored_sizes = sizes
        self._seen: Array = self._box.copy()  # the corners of what no crop has cut away, likewise

    @property
    def sizes(self) -> Numbers:
        return self.passes[-1].window[:, 2:]

    def crop(self, corners: Numbers, sizes: Numbers, fill: tuple[int, ...] = (0,)) -> None:
        sizes = self._checked(np.broadcast_to(sizes, self.sizes.shape))
        corners = np.where(self.flips, self.sizes - corners - sizes, corners)
        unit = self._box[:, 2:] / self.sizes
        self._box = np.hstack([self._box[:, :2] + corners * unit, sizes * unit])
        self._seen[:, :2] = np.maximum(self._seen[:, :2], self._box[:, :2])
        self._seen[:, 2:] = np.minimum(self._seen[:, 2:], self._box[:, :2] + self._box[:, 2:])
        is_padded = ((corners < 0) | (corners + sizes > self.sizes)).any()
        last = self.passes[-1]
        # Padding must not uncover what an earlier crop cut away.
        if last.fill or (is_padded and not np.array_equal(self.sizes, last.resized)):
            self.divide()
        last = self.passes[-1]
        window = np.hstack([last.window[:, :2] + corners, sizes])
        self.passes[-1] = replace(last, window=window, fill=(self._fill or fill) if is_padded else None)

    def resize(self, sizes: Numbers, interpolation: str, antialias: bool) -> None:
        sizes = self._checked(np.broadcast_to(sizes, self.sizes.shape))
        if self.passes[-1].interpolation or self.passes[-1].fill:
            self.divide()
        crop, window = self.passes[-1].window, Pass.of_all(sizes).window
        self.passes[-1] = Pass(crop, sizes, window, interpolation, antialias)

    def divide(self) -> None:
        self.passes.append(Pass.of_all(self.sizes))

    def geometry(self) -> Array:
        """Each row's crop (top, left, height, width), scale (y, x) and flip (y, x)."""
        return np.hstack([self._box, self.sizes / self._box[:, 2:], self.flips]).astype(np.float32)

    def moved(self, boxes: Array, rows: Numbers) -> Array:
        """Where what is left of some boxes lies in the result. They are left, top, right and bottom."""
        seen, crop, sizes = self._seen[rows, None], self._box[rows, None], self.sizes[rows, None]
        points = np.clip(boxes.reshape(-1, 2, 2)[..., ::-1], seen[..., :2], seen[..., 2:])
        points = np.clip((points - crop[..., :2]) * sizes / crop[..., 2:], 0, sizes)
        moved: Array = np.where(self.flips[rows, None], sizes - points[:, ::-1], points)
        return moved[..., ::-1].reshape(-1, 4)

    def _checked(self, sizes: Numbers) -> Numbers:
        pixels = sizes.prod(axis=1, dtype=float)
        is_over = (pixels > self._limits.pixels) | (sizes > _LONGEST_SIDE).any(axis=1)
        if (row := first_true(is_over | (sizes < 1).any(axis=1))) is not None:
            advice = f", {self._limits.exceeded('pixels')}" if is_over[row] else ". Remove the record."
            raise RowError(row, f"is an image of {sizes[row, 0]:,} by {sizes[row, 1]:,} pixels{advice}")
        return sizes
