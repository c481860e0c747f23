"""`RandAugment` and `TrivialAugmentWide`, which choose among the same 14 edits as torchvision's do."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from workers.codecs.images.geometry import Geometry
from workers.codecs.images.ops import Size
from workers.codecs.images.pixel_ops import PixelOp, chosen, edits_of
from workers.columns.column import Array, Numbers
from workers.columns.random import Draws
from workers.native import kernels

WarpInterpolation: TypeAlias = Literal["nearest", "bilinear"]

_CHOICES, _MOST_OPS, _MOST_BINS = 14, 100, 10_000


class _Limits(NamedTuple):
    """What the largest magnitude does."""

    shear: float
    shifts: Array  # each image's, as (y, x)
    degrees: float
    factor: float
    bits_lost: int


@dataclass(frozen=True)
class _Augment(PixelOp):
    warps = True
    _by_channel = ("fill",)

    def _check(self) -> None:
        self._set_number("num_magnitude_bins", 2, _MOST_BINS, Integral)
        self._set_interpolation(WarpInterpolation)
        vars(self)["fill"] = 0 if vars(self)["fill"] is None else vars(self)["fill"]
        self._set("fill", (1, 3, 4), 0, 255)

    def _edits(self, sizes: Numbers, strengths: Any, limits: _Limits, draws: Draws) -> Array:
        """One for each image. `strengths` are from 0 to 1."""
        choices = (draws.uniform(1)[:, 0] * _CHOICES).astype(np.int64)
        signed, edit = np.where(chosen(draws, 0.5), -strengths, strengths), kernels.Edit
        shear, factors = signed * limits.shear, 1 + signed * limits.factor
        down, across = np.trunc(signed * limits.shifts.T)
        angles, (y, x) = np.radians(signed * limits.degrees), (sizes.T - 1) / 2
        # Rounding hides their last bits, which differ by CPU.
        cos, sin = np.round([np.cos(angles), np.sin(angles)], 9)
        matrices = [
            (
                1,
                shear,
                shear / 2,
                0,
                1,
                0,
            ),  # about the top left corner, half a pixel from that pixel's centre
            (1, 0, 0, shear, 1, shear / 2),
            (1, 0, -across, 0, 1, 0),
            (1, 0, 0, 0, 1, -down),
            (cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y),
        ]
        style = (vars(self)["interpolation"] == "bilinear", *np.resize(vars(self)["fill"], 4))
        options: list[tuple[Any, ...]] = [
            (edit.NONE,),
            *((edit.WARP, *matrix, *style) for matrix in matrices),
            *((kind, factors) for kind in (edit.BRIGHTNESS, edit.SATURATION, edit.CONTRAST, edit.SHARPNESS)),
            (edit.POSTERIZE, np.round(8 - strengths * limits.bits_lost)),
            (edit.SOLARIZE, 255 * (1 - strengths)),
            (edit.AUTO_CONTRAST,),
            (edit.EQUALIZE,),
        ]
        edits: Array = np.sum([edits_of(choices == n, *option) for n, option in enumerate(options)], axis=0)
        return edits


@dataclass(frozen=True)
class RandAugment(_Augment):
    """Applies `num_ops` edits that are chosen at random, all of one `magnitude`. Warps pad with `fill`."""

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: WarpInterpolation = "nearest"
    fill: Size | None = None

    def __post_init__(self) -> None:
        self._check()
        self._set_number("num_ops", 0, _MOST_OPS, Integral)
        self._set_number("magnitude", 0, self.num_magnitude_bins - 1, Integral)

    def plan(self, geometry: Geometry, draws: Draws) -> None:
        limits = _Limits(0.3, 150 / 331 * geometry.sizes, 30, 0.9, 4)
        strength = self.magnitude / (self.num_magnitude_bins - 1)
        for _ in range(self.num_ops):
            geometry.edit(self._edits(geometry.sizes, strength, limits, draws))


@dataclass(frozen=True)
class TrivialAugmentWide(_Augment):
    """Applies one edit that is chosen at random, with a random magnitude. Warps pad with `fill`."""

    num_magnitude_bins: int = 31
    interpolation: WarpInterpolation = "nearest"
    fill: Size | None = None

    def __post_init__(self) -> None:
        self._check()

    def plan(self, geometry: Geometry, draws: Draws) -> None:
        limits = _Limits(0.99, np.full(geometry.sizes.shape, 32), 135, 0.99, 6)
        strengths = np.floor(draws.uniform(1)[:, 0] * self.num_magnitude_bins) / (self.num_magnitude_bins - 1)
        geometry.edit(self._edits(geometry.sizes, strengths, limits, draws))
