"""Whether an image that a map returned still shows the view that its crop, scale and flip describe."""

from collections.abc import Sequence

import numpy as np

from workers.columns.column import Array

_MOST_CHANNELS = 4
_ALIKE, _MIRRORED, _MARGIN = 0.5, 0.9, 0.02  # correlations


def keeps_view(pairs: Sequence[tuple[Array, Array]]) -> bool:
    """For some images before and after. Values, types and layouts may change, but pixels may not move."""
    likenesses = []
    for before, after in ((_gray(before), _gray(after)) for before, after in pairs):
        if before.shape != after.shape:
            return False
        if before.size == 0 or before.min() == before.max():  # which would look the same after any move
            continue
        flips = (before[::y, ::x] for y in (1, -1) for x in (1, -1))
        mirrors = [each for flipped in flips for each in (flipped, flipped.T)]
        likeness = _correlation(before, after)
        mirrored = max(_correlation(each, after) for each in mirrors if each.shape == after.shape)
        if mirrored > max(likeness + _MARGIN, _MIRRORED):
            return False
        likenesses.append(abs(likeness))
    return not likenesses or float(np.median(likenesses)) > _ALIKE


def _gray(image: Array) -> Array:
    if image.dtype.hasobject or image.ndim < 2:
        return np.zeros((0, 0))
    values = np.nan_to_num(image.astype(np.float32))
    if values.ndim == 3 and values.shape[-1] <= _MOST_CHANNELS:
        values = np.moveaxis(values, -1, 0)
    gray: Array = values.mean(axis=tuple(range(values.ndim - 2)))
    return gray


def _correlation(one: Array, other: Array) -> float:
    one, other = one - one.mean(), other - other.mean()
    return float((one * other).mean() / (one.std() * other.std() or 1))
