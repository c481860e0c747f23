"""`Image`'s ops that change colours or blur. Each means what torchvision's of that name means."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from workers.codecs.images.geometry import Geometry
from workers.codecs.images.ops import ImageOp, Size
from workers.columns.column import Array, Flags
from workers.columns.random import Draws
from workers.common.errors import ConfigError
from workers.native import kernels

Range: TypeAlias = float | Sequence[float]

_MOST_FACTOR, _WIDEST_KERNEL = 1000, 9999


@dataclass(frozen=True)
class PixelOp(ImageOp):
    is_random = edits_pixels = True


def edits_of(is_chosen: Flags, kind: Any, *arguments: Any) -> Array:
    """One edit for each image, which is none for those that aren't chosen."""
    edits = np.zeros((len(is_chosen), 1, kernels.edit_size()))
    for place, numbers in enumerate((kind, *arguments)):
        edits[:, 0, place] = np.where(is_chosen, numbers, 0)
    return edits


def chosen(draws: Draws, p: float) -> Flags:
    return draws.uniform(1)[:, 0] < p


def between(bounds: Any, shares: Array) -> Array:
    found: Array = bounds[0] + (bounds[1] - bounds[0]) * shares
    return found


@dataclass(frozen=True)
class ColorJitter(PixelOp):
    """With probability `p`, changes these four by random amounts, in a random order.

    Each is a range of factors, or a number n for 1 - n to 1 + n. The hue turns by -n to n, of at most 0.5.
    """

    brightness: Range | None = None
    contrast: Range | None = None
    saturation: Range | None = None
    hue: Range | None = None
    p: float = 1.0

    def __post_init__(self) -> None:
        for name in ("brightness", "contrast", "saturation", "hue"):
            middle, least, most = (0, -0.5, 0.5) if name == "hue" else (1, 0, _MOST_FACTOR)
            vars(self)[name] = 0 if getattr(self, name) is None else getattr(self, name)
            if isinstance(getattr(self, name), Real):
                self._set_number(name, 0, most - middle)
                vars(self)[name] = (max(middle - getattr(self, name), least), middle + getattr(self, name))
            self._set_range(name, least, most)
        self._check_probability()

    def plan(self, geometry: Geometry, draws: Draws) -> None:
        is_chosen, edit = chosen(draws, self.p), kernels.Edit
        kinds = [
            (edit.BRIGHTNESS, self.brightness, 1),
            (edit.CONTRAST, self.contrast, 1),
            (edit.SATURATION, self.saturation, 1),
            (edit.HUE, self.hue, 0),
        ]
        edits = [
            edits_of(is_chosen & (bounds != (same, same)), kind, between(bounds, draws.uniform(1)[:, 0]))
            for kind, bounds, same in kinds
        ]
        order = np.argsort(draws.uniform(len(kinds)), axis=1, kind="stable")
        geometry.edit(np.take_along_axis(np.concatenate(edits, axis=1), order[..., None], axis=1))


@dataclass(frozen=True)
class RandomGrayscale(PixelOp):
    """With probability `p`, makes the image grey. It keeps its channels."""

    p: float = 0.1

    def __post_init__(self) -> None:
        self._check_probability()

    def plan(self, geometry: Geometry, draws: Draws) -> None:
        geometry.edit(edits_of(chosen(draws, self.p), kernels.Edit.GREY))


@dataclass(frozen=True)
class RandomSolarize(PixelOp):
    """With probability `p`, inverts the values of `threshold` or more, which is from 0 to 255."""

    threshold: float
    p: float = 0.5

    def __post_init__(self) -> None:
        self._set_number("threshold", 0, 256)
        if 0 < self.threshold < 1:
            raise ConfigError(
                f"RandomSolarize's threshold is {self.threshold}, but pixels are from 0 to 255 here. Give "
                f"{255 * self.threshold:g}."
            )
        self._check_probability()

    def plan(self, geometry: Geometry, draws: Draws) -> None:
        geometry.edit(edits_of(chosen(draws, self.p), kernels.Edit.SOLARIZE, self.threshold))


@dataclass(frozen=True)
class GaussianBlur(PixelOp):
    """With probability `p`, blurs by a sigma from a range. The kernel's (width, height) are odd."""

    kernel_size: Size
    sigma: Range = (0.1, 2.0)
    p: float = 1.0

    def __post_init__(self) -> None:
        self._set("kernel_size", (1, 2), 1, _WIDEST_KERNEL)
        if not np.all(np.array(self.kernel_size) % 2):
            raise ConfigError(f"GaussianBlur's kernel_size is {self.kernel_size}. Give odd numbers.")
        self._set("sigma", (1, 2), 1e-6, kind=Real)
        vars(self)["sigma"] = np.resize(self.sigma, 2)
        self._set_range("sigma", 1e-6)
        self._check_probability()

    def plan(self, geometry: Geometry, draws: Draws) -> None:
        is_chosen, sigmas = chosen(draws, self.p), between(self.sigma, draws.uniform(1)[:, 0])
        geometry.edit(edits_of(is_chosen, kernels.Edit.BLUR, sigmas, *np.resize(self.kernel_size, 2)))
