"""`RandomErasing`, which is an edit of bytes or, at the end of the ops, of an output of floats."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np

from workers.codecs.images.geometry import Geometry
from workers.codecs.images.pixel_ops import PixelOp, between, chosen, edits_of
from workers.codecs.images.render import Target
from workers.columns.column import Array, Numbers
from workers.columns.random import Draws
from workers.common.errors import ConfigError
from workers.native import kernels

_TRIES, _QUANTILES = 10, 4096


@dataclass(frozen=True)
class RandomErasing(PixelOp):
    """With probability `p`, fills a box. `scale` bounds its share of the area, and `ratio` height over width.

    `value` is one number, one for each channel, or "random". At the end of the ops of an image of floats it
    is in the output's units, and "random" is normal noise. Anywhere else it is from 0 to 255.
    """

    p: float = 0.5
    scale: Sequence[float] = (0.02, 0.33)
    ratio: Sequence[float] = (0.3, 3.3)
    value: float | Sequence[float] | Literal["random"] = 0
    _by_channel = ("value",)

    def __post_init__(self) -> None:
        self._check_probability()
        self._set_range("scale", 0, 1)
        self._set_range("ratio", 0.001, 1000)
        if not isinstance(self.value, str):
            self._set("value", (1, 3, 4), -(2**27), kind=Real)
        elif self.value != "random":
            raise ConfigError(f"RandomErasing's value is {self.value!r}. Give numbers, or 'random'.")

    def check_for_bytes(self) -> None:
        if self.value != "random" and not all(each in range(256) for each in np.ravel(self.value).tolist()):
            raise ConfigError(
                f"RandomErasing's value is {self.value}, but pixels are whole numbers from 0 to 255 there. "
                "Give those, or put it after Normalize."
            )

    def plan(self, geometry: Geometry, draws: Draws) -> None:
        boxes, keys = self._boxes(geometry.sizes, draws)
        values = (keys,) if self.value == "random" else (-1, *np.resize(self.value, 4))
        geometry.edit(edits_of(boxes[:, 2] > 0, kernels.Edit.ERASE, *boxes.T, *values))

    def erase(
        self, target: Target, sizes: Numbers, channels: int, dtype: np.dtype[Any], draws: Draws
    ) -> None:
        """In an output that has been rendered."""
        boxes, keys = self._boxes(sizes, draws)
        values = _normal_quantiles()[None] if self.value == "random" else np.reshape(self.value, (-1, 1))
        values = np.broadcast_to(values, (channels, values.shape[1])).astype(dtype, order="C")
        erasures = np.column_stack([target.starts, sizes, boxes, keys])
        kernels.erase(target.memory, erasures, values[..., None].view(np.uint8), target.is_planar)

    def _boxes(self, sizes: Numbers, draws: Draws) -> tuple[Numbers, Numbers]:
        """Each one's corner and size, which is 0 if it isn't chosen or no try fits; and a key for noise."""
        is_chosen = chosen(draws, self.p)
        areas = sizes.prod(axis=1, keepdims=True) * between(self.scale, draws.uniform(_TRIES))
        ratios = np.exp(between(list(map(math.log, self.ratio)), draws.uniform(_TRIES)))
        tried = np.round(np.sqrt(np.stack([areas * ratios, areas / ratios], axis=2))).astype(np.int64)
        fits = (tried < sizes[:, None]).all(axis=2) & is_chosen[:, None]
        sides = tried[np.arange(len(sizes)), fits.argmax(axis=1)] * fits.any(axis=1, keepdims=True)
        corners = (draws.uniform(2) * (sizes - sides + 1)).astype(np.int64)
        return np.hstack([corners, sides]), (draws.uniform(1)[:, 0] * 2**52).astype(np.int64)


@functools.cache
def _normal_quantiles() -> Array:
    normal = statistics.NormalDist()
    return np.array([normal.inv_cdf((n + 0.5) / _QUANTILES) for n in range(_QUANTILES)], np.float32)
