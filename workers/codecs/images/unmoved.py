"""Whether an image that a map returned still shows the view that its crop, scale and flip describe."""

from collections.abc import Sequence

import numpy as np

from workers.columns.column import Array

_MOST_CHANNELS = 4
_TILES = 3  # along each side
_ALIKE, _MIRRORED, _MARGIN = 0.5, 0.9, 0.02  # correlations


def keeps_view(pairs: Sequence[tuple[Array, Array]]) -> bool:
    """For some images before and after. Values, types and layouts may change, but pixels may not move."""
    likenesses = []
    for before, after in ((_grey(before), _grey(after)) for before, after in pairs):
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
        likenesses.append(max(abs(likeness), _likeness_of_tiles(before, after)))
    return not likenesses or float(np.median(likenesses)) > _ALIKE


def keeps_views(pairs: Sequence[tuple[Array, Array]]) -> bool:
    """For images with several views, along their first axis."""
    if any(np.shape(before)[:1] != np.shape(after)[:1] for before, after in pairs):
        return False
    return keeps_view([pair for before, after in pairs for pair in zip(before, after, strict=True)])


def _likeness_of_tiles(before: Array, after: Array) -> float:
    """Which stays high if a part is blanked, as by cutout."""
    pairs = zip(_tiles(before), _tiles(after), strict=True)
    found = [abs(_correlation(one, other)) for one, other in pairs if one.size and one.std() and other.std()]
    return float(np.median(found)) if found else 0.0


def _tiles(image: Array) -> list[Array]:
    return [tile for band in np.array_split(image, _TILES) for tile in np.array_split(band, _TILES, axis=1)]


def _grey(image: Array) -> Array:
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
