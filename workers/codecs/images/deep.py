"""Renders masks and depth maps whose numbers don't fit in a byte. It is the native renderer in NumPy."""

from typing import Any

import numpy as np

from workers.codecs.images.geometry import Geometry, Pass
from workers.codecs.images.image import Image
from workers.columns.column import Array, Numbers
from workers.common.errors import RowError
from workers.schema.casts import cast_into


def render(values: Array, geometry: Geometry, row: int, image: Image, fill: float | None) -> Array:
    """One image of one channel. `fill`, unless it is None, replaces that of the passes."""
    normalize = image.normalize
    is_mask, bounds = image.mode == "P", _bounds(values.dtype, image)
    held = values if normalize else _cast(values, image.dtype, row)
    if not is_mask or normalize:
        held = values.astype(np.float64)
    for step in geometry.passes:
        padding = (step.fill or (0,))[0] if fill is None else fill
        held = _passed(held, step, row, padding / 255 if image.is_float and not is_mask else padding, is_mask)
    if not is_mask and bounds:  # bicubic overshoots
        held = np.clip(held if image.is_float else np.floor(held + 0.5), *bounds)
    if normalize:
        held = (held - np.array(normalize.mean)) / np.array(normalize.std)
    return np.flip(held, tuple(np.flatnonzero(geometry.flips[row]))).astype(image.dtype, copy=False)


def _bounds(stored: np.dtype[Any], image: Image) -> tuple[int, int] | None:
    if image.is_float or stored.kind not in "iu":
        # Files hold no float64, so that is 16 bits which were scaled as brightness.
        return (0, 1) if stored == np.float64 else None
    ranges = np.iinfo(stored), np.iinfo(image.dtype)
    return max(each.min for each in ranges), min(each.max for each in ranges)


def _cast(values: Array, dtype: np.dtype[Any], row: int) -> Array:
    out = np.empty(values.shape, dtype)
    if (changed := cast_into(out.reshape(-1), values.reshape(-1))) is not None:
        wider = values.dtype if values.dtype == np.uint64 else np.promote_types(values.dtype, np.int16)
        problem = f"has a pixel of {values.flat[changed]!s}, which {dtype} can't hold"
        raise RowError(row, f"{problem}. Give its Image dtype={wider.name!r}.")
    return out


def _passed(values: Array, step: Pass, row: int, fill: float, is_mask: bool) -> Array:
    top, left, height, width = step.crop[row]
    values, margins = values[top : top + height, left : left + width], []
    for axis in (0, 1):
        size, (first, count) = step.resized[row, axis], step.window[row, axis::2]
        outputs = np.arange(max(first, 0), min(first + count, size))
        margins.append(slice(max(-first, 0), max(-first, 0) + len(outputs)))
        inputs = values.shape[axis]
        centres = (outputs + 0.5) * (inputs / size)
        if is_mask or inputs == size or step.interpolation == "nearest":
            values = values.take(np.minimum(centres.astype(np.int64), inputs - 1), axis)
        else:
            spread = max(inputs / size, 1) if step.antialias else 1
            blended = _blended(values.swapaxes(0, axis), centres, spread, step.interpolation == "bicubic")
            values = blended.swapaxes(0, axis)
    if step.fill is None:
        return values
    padded = np.full(step.window[row, 2:], fill, values.dtype)
    padded[tuple(margins)] = values
    return padded


def _blended(values: Array, centres: Array, spread: float, is_cubic: bool) -> Array:
    """A row for each centre. It adds one tap at a time, since a matrix product rounds differently by CPU."""
    reach = (2 if is_cubic else 1) * spread
    firsts = np.maximum(centres - reach + 0.5, 0).astype(np.int64)
    sums, totals = np.zeros((len(centres), values.shape[1])), np.zeros((len(centres), 1))
    for tap in range(min(int(2 * reach) + 1, len(values))):
        inputs: Numbers = firsts + tap
        x = abs(inputs + 0.5 - centres) / spread
        weights = np.maximum(1 - x, 0)
        if is_cubic:
            outer = np.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0)
            weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)
        used = (weights != 0) & (inputs < len(values))  # a NaN with no weight must not spread
        with np.errstate(invalid="ignore"):
            sums[used] += weights[used, None] * values[inputs[used]]
        totals[used] += weights[used, None]
    blended: Array = sums / totals
    return blended
