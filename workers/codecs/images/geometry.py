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
    """Crop, resize, keep a window, which may reach outside and is filled there, then flip and edit."""

    crop: Numbers  # corner and size
    resized: Numbers
    window: Numbers
    interpolation: str | None = None  # None if it doesn't resize
    antialias: bool = True
    fill: tuple[int, ...] | None = None  # None if the window is inside
    flips: Flags | None = None
    edits: Array | None = None  # some for each image, in order, as workers/native/images/edits.h has them
    reduces: bool = False

    @classmethod
    def of_all(cls, sizes: Numbers) -> "Pass":
        whole = np.hstack([np.zeros_like(sizes), sizes])
        return cls(whole, sizes, whole)

    @property
    def reductions(self) -> Numbers:
        """The most, of 1, 2, 4 and 8, by which each crop can shrink and still be as large as its result."""
        if not self.reduces:
            return np.ones(len(self.crop), np.int64)
        spare = (self.crop[:, 2:] // self.resized).min(axis=1)
        found: Numbers = 1 << np.searchsorted([2, 4, 8], spare, side="right")
        return found


class Geometry:
    """Flips wait for an edit or the last pass, so the pixels don't depend on how ops are split into passes.

    `fill`, if there is one, replaces that of every crop.
    """

    def __init__(self, sizes: Numbers, limits: Limits, fill: tuple[int, ...] | None = None) -> None:
        self._limits, self._fill = limits, fill
        self.passes = [Pass.of_all(self._checked(sizes))]
        self.flips: Flags = np.zeros(sizes.shape, bool)
        self._flipped = self.flips.copy()  # by the passes so far
        self._box: Array = self.passes[0].window.astype(float)  # the crop, in the source's pixels
        self.stored_sizes = sizes
        self._seen: Array = self._box.copy()  # the corners of what no crop has cut away, likewise

    @property
    def sizes(self) -> Numbers:
        return self.passes[-1].window[:, 2:]

    def crop(self, corners: Numbers, sizes: Numbers, fill: tuple[int, ...] = (0,)) -> None:
        sizes = self._checked(np.broadcast_to(sizes, self.sizes.shape))
        mirrored, unit = self.sizes - corners - sizes, self._box[:, 2:] / self.sizes
        self._box = np.hstack(
            [self._box[:, :2] + np.where(self.flips, mirrored, corners) * unit, sizes * unit]
        )
        corners = np.where(self.flips ^ self._flipped, mirrored, corners)
        self._seen[:, :2] = np.maximum(self._seen[:, :2], self._box[:, :2])
        self._seen[:, 2:] = np.minimum(self._seen[:, 2:], self._box[:, :2] + self._box[:, 2:])
        is_padded = ((corners < 0) | (corners + sizes > self.sizes)).any()
        last = self.passes[-1]
        # Padding must not uncover what an earlier crop cut away.
        if (
            last.fill
            or last.edits is not None
            or (is_padded and not np.array_equal(self.sizes, last.resized))
        ):
            self.divide()
        last = self.passes[-1]
        window = np.hstack([last.window[:, :2] + corners, sizes])
        self.passes[-1] = replace(last, window=window, fill=(self._fill or fill) if is_padded else None)

    def resize(self, sizes: Numbers, interpolation: str, antialias: bool) -> None:
        sizes = self._checked(np.broadcast_to(sizes, self.sizes.shape))
        if (last := self.passes[-1]).interpolation or last.fill or last.edits is not None:
            self.divide()
        crop, window = self.passes[-1].window, Pass.of_all(sizes).window
        self.passes[-1] = Pass(crop, sizes, window, interpolation, antialias)

    def edit(self, edits: Array) -> None:
        last = self.finish()[-1]
        joined = edits if last.edits is None else np.concatenate([last.edits, edits], axis=1)
        self.passes[-1] = replace(last, edits=joined)

    def divide(self) -> None:
        self.passes.append(Pass.of_all(self.sizes))

    def finish(self) -> list[Pass]:
        """The passes, with the flips that were waiting."""
        if (flips := self.flips ^ self._flipped).any():
            if self.passes[-1].edits is not None:
                self.divide()
            self.passes[-1], self._flipped = replace(self.passes[-1], flips=flips), self.flips.copy()
        return self.passes

    def restart(self, sizes: Numbers) -> None:
        """From what a user's function made of the finished passes' result."""
        self.passes = [Pass.of_all(self._checked(sizes))]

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
