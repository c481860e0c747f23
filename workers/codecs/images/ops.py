"""The base of `Image`'s ops, and those that crop, resize, flip and normalise.

Each means what torchvision's of that name means. A size is (height, width), or one number for both.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, TypeAlias, get_args

import numpy as np

from workers.codecs.images.geometry import Geometry
from workers.columns.column import first_true
from workers.columns.random import Draws
from workers.common.arguments import is_integer
from workers.common.errors import ConfigError, RowError, suggest

Size: TypeAlias = int | Sequence[int]
Interpolation: TypeAlias = Literal["nearest", "bilinear", "bicubic"]

_TRIES = 10


@dataclass(frozen=True)
class ImageOp:
    is_random: ClassVar[bool] = False
    edits_pixels: ClassVar[bool] = False  # so it has draws of its own, and a mask doesn't follow it
    warps: ClassVar[bool] = False  # so it moves pixels in a way that a mask or a box can't follow
    _by_channel: ClassVar[tuple[str, ...]] = ()  # its arguments that may have a number for each channel

    def plan(self, geometry: Geometry, draws: Draws) -> None:
        """Add it to the geometry."""

    @property
    def fixed_size(self) -> tuple[int, ...] | None:
        """Of all its results, if they have one."""
        return None

    def _set(
        self, name: str, counts: tuple[int, ...], least: float, most: float = 2**27, kind: Any = Integral
    ) -> None:
        """Check an argument that is one or more numbers, and keep it as a tuple."""
        given = getattr(self, name)
        items = given.tolist() if hasattr(given, "tolist") else given
        items = tuple(items) if isinstance(items, list | tuple) else (items,)
        is_sound = all(
            isinstance(item, kind) and not isinstance(item, bool) and least <= item <= most for item in items
        )
        if len(items) not in counts or not is_sound:
            amount = " or ".join(map(str, counts)) + (" whole" if kind is Integral else "")
            bounds = f" of {least:g} or more" if least >= 0 else ""
            noun = "number" if counts == (1,) else "numbers"
            if most < 2**27:
                bounds = f" from {least:g} to {most:g}"
            raise ConfigError(f"{type(self).__name__}'s {name} is {given!r}. Give {amount} {noun}{bounds}.")
        vars(self)[name] = items

    def _set_number(self, name: str, least: float, most: float = 2**27, kind: Any = Real) -> None:
        self._set(name, (1,), least, most, kind)
        vars(self)[name] = (int if kind is Integral else float)(getattr(self, name)[0])

    def _set_range(self, name: str, least: float, most: float = 2**27) -> None:
        self._set(name, (2,), least, most, Real)
        if (given := getattr(self, name))[0] > given[1]:
            raise ConfigError(f"{type(self).__name__}'s {name} is {given!r}. Give the smaller number first.")

    def _check_probability(self) -> None:
        if not isinstance(p := vars(self)["p"], Real) or not 0 <= float(p) <= 1:
            raise ConfigError(f"{type(self).__name__}'s p is {p!r}. Give a probability from 0 to 1.")

    def _set_interpolation(self, choices: Any = Interpolation) -> None:
        given = vars(self)["interpolation"]
        name = vars(self)["interpolation"] = getattr(given, "value", given)  # torchvision's enum
        if name not in get_args(choices):
            raise ConfigError(f"interpolation is {given!r}. {suggest(given, get_args(choices))}")


def _pair(size: Any) -> tuple[int, ...]:
    return (*size, *size)[:2]


@dataclass(frozen=True)
class Resize(ImageOp):
    """To (height, width). One number is for the shorter side, and `max_size` then bounds the longer."""

    size: Size
    interpolation: Interpolation = "bilinear"
    max_size: int | None = None
    antialias: bool = True

    def __post_init__(self) -> None:
        self._set("size", (1, 2), 1)
        self._set_interpolation()
        most = self.max_size
        if most is not None and (self.fixed_size or not is_integer(most) or most <= np.max(self.size)):
            raise ConfigError(
                f"Resize's max_size is {most!r}. Give it with one number for size, and larger than that."
            )

    @property
    def fixed_size(self) -> tuple[int, ...] | None:
        return _pair(self.size) if np.size(self.size) == 2 else None

    def plan(self, geometry: Geometry, draws: Draws) -> None:
        sizes = np.array(self.size)
        if not self.fixed_size:
            sizes = sizes * geometry.sizes // geometry.sizes.min(axis=1, keepdims=True)
            longest = sizes.max(axis=1, keepdims=True)
            if self.max_size:
                shrunk = np.maximum(self.max_size * sizes // longest, 1)
                sizes = np.where(longest > self.max_size, shrunk, sizes)
        geometry.resize(sizes, self.interpolation, self.antialias)


@dataclass(frozen=True)
class _ToSize(ImageOp):
    size: Size

    def __post_init__(self) -> None:
        self._set("size", (1, 2), 1)

    @property
    def fixed_size(self) -> tuple[int, ...]:
        return _pair(self.size)


@dataclass(frozen=True)
class CenterCrop(_ToSize):
    """The middle, as (height, width) or one number for both. A smaller image is padded with zeros."""

    def plan(self, geometry: Geometry, draws: Draws) -> None:
        spare = geometry.sizes - self.fixed_size
        corners = np.where(spare < 0, -(-spare // 2), np.round(spare / 2))
        geometry.crop(corners.astype(np.int64), np.array(self.fixed_size))


@dataclass(frozen=True)
class RandomCrop(_ToSize):
    """A crop of (height, width), or one number for both, from a random place.

    `padding` is first added with `fill`: all round, as (sides, ends), or as (left, top, right, bottom).
    """

    padding: Size = 0
    pad_if_needed: bool = False
    fill: Size = 0
    is_random = True
    _by_channel = ("fill",)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["padding"] = 0 if self.padding is None else self.padding
        self._set("padding", (1, 2, 4), 0)
        self._set("fill", (1, 3, 4), 0, 255)

    def plan(self, geometry: Geometry, draws: Draws) -> None:
        left, top, right, bottom = np.resize(self.padding, 4)
        spare = geometry.sizes + np.array([top + bottom, left + right]) - self.fixed_size
        if not self.pad_if_needed and (row := first_true((spare < 0).any(axis=1))) is not None:
            raise RowError(
                row,
                f"is {tuple(geometry.sizes[row].tolist())}, too small for RandomCrop({self.fixed_size}). "
                "Resize it first, or give pad_if_needed=True.",
            )
        corners = (draws.uniform(2) * (abs(spare) + 1)).astype(np.int64) + np.minimum(spare, 0) - (top, left)
        geometry.crop(corners, np.array(self.fixed_size), tuple(np.ravel(self.fill).tolist()))


@dataclass(frozen=True)
class RandomResizedCrop(_ToSize):
    """A crop with a share of the area within `scale`, and a width over height within `ratio`, resized."""

    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    antialias: bool = True
    is_random = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("scale", (2,), 0, kind=Real)
        self._set("ratio", (2,), 0.001, 1000, kind=Real)
        self._set_interpolation()

    def plan(self, geometry: Geometry, draws: Draws) -> None:
        whole, (least, most) = geometry.sizes, self.scale
        areas = whole.prod(axis=1, keepdims=True) * (least + (most - least) * draws.uniform(_TRIES))
        low, high = map(math.log, self.ratio)
        ratios = np.exp(low + (high - low) * draws.uniform(_TRIES))
        tried = np.round(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2))).astype(np.int64)
        fits = ((tried > 0) & (tried <= whole[:, None])).all(axis=2)
        # If no try fits, it is the middle, as large as the ratio allows.
        central = np.round(whole[:, ::-1] * np.array([1 / min(self.ratio), max(self.ratio)]))
        central = np.clip(central, 1, whole).astype(np.int64)
        has_fit = fits.any(axis=1, keepdims=True)
        sizes = np.where(has_fit, tried[np.arange(len(whole)), fits.argmax(axis=1)], central)
        corners = np.where(has_fit, draws.uniform(2) * (whole - sizes + 1), (whole - sizes) // 2)
        geometry.crop(corners.astype(np.int64), sizes)
        geometry.resize(np.array(self.fixed_size), self.interpolation, self.antialias)


@dataclass(frozen=True)
class RandomFlip(ImageOp):
    """Left to right, or with `vertical` top to bottom, with probability `p`."""

    p: float = 0.5
    vertical: bool = False
    is_random = True

    def __post_init__(self) -> None:
        self._check_probability()

    def plan(self, geometry: Geometry, draws: Draws) -> None:
        geometry.flips[:, 0 if self.vertical else 1] ^= draws.uniform(1)[:, 0] < self.p


@dataclass(frozen=True)
class Normalize(ImageOp):
    """(value / 255 - mean) / std, with one number for all channels or one for each. Only erasing follows."""

    mean: float | Sequence[float]
    std: float | Sequence[float]
    _by_channel = ("mean", "std")

    def __post_init__(self) -> None:
        self._set("mean", (1, 3, 4), -(2**27), kind=Real)
        self._set("std", (1, 3, 4), 1e-9, kind=Real)
