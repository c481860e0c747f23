"""What follows from an `Image` and its stored field, before any record is read."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from workers.codecs.images.forms import form_of
from workers.codecs.images.function import Function
from workers.codecs.images.geometry import Geometry
from workers.codecs.images.image import Image, last_erasings
from workers.codecs.images.ops import ImageOp, Normalize, RandomResizedCrop, Resize
from workers.codecs.images.probe import Form
from workers.columns.buffers import Memory, fresh
from workers.columns.random import Draws
from workers.common.errors import ConfigError, RowError, suggest
from workers.common.limits import Limits
from workers.schema.field import Shape
from workers.schema.schema import FieldSpec


class Recipe:
    """`ops` are done on bytes. Then `table` converts those, and `erasings` are done on the output."""

    def __init__(self, name: str, declared: Mapping[str, Any], stored: FieldSpec, limits: Limits) -> None:
        self.image: Image = declared[name]
        image, self.name, self.stored, self.limits = self.image, name, stored, limits
        self.leader = image.like or name
        self.erasings = last_erasings(image)
        self.ops = _ops_of(image, declared)[: -len(self.erasings) or None]
        self.views: int | None = declared[self.leader].views
        self.is_followed = any(getattr(each, "like", None) == name for each in declared.values())
        self.form = form_of(stored, image.mode)
        self.keeps_depth = image.mode == "P" or (image.mode == "L" and image.dtype != np.uint8)
        self.is_brightness = image.is_float and image.mode != "P"  # from 0 to 1, before any `Normalize`
        # An image's fill is a colour, which would be a class in its mask or a distance in its depth map.
        self.deep_fill = image.fill or ((0,) if image.like and not image.ops else None)
        self.fill = self.deep_fill if self.keeps_depth and not self.is_brightness else image.fill
        self.fills_bytes = all(isinstance(number, int) and 0 <= number <= 255 for number in self.fill or ())
        self.table, self.size = self._table(), self._size()
        if self.views and None in self.size:
            raise ConfigError(
                f"Image {name!r} has views, which must all be of one size. Give it an op with a fixed size, "
                "such as RandomResizedCrop(224)."
            )

    @property
    def fixed_ops(self) -> tuple[ImageOp, ...]:
        """Those before the first that may differ from one epoch to the next."""
        return tuple(itertools.takewhile(lambda op: not op.is_random, self.ops))

    @property
    def functions(self) -> list[Function]:
        return [op for op in self.ops if isinstance(op, Function)]

    @property
    def shape(self) -> Shape:
        image, views = self.image, (self.views,) if self.views else ()
        if image.mode == "P":
            return (*views, *self.size)
        return (
            (*views, image.channels, *self.size)
            if image.layout == "CHW"
            else (*views, *self.size, image.channels)
        )

    def without_functions(self) -> "Recipe":
        other = copy.copy(self)
        other.ops = tuple(op for op in self.ops if not isinstance(op, Function))
        return other

    def _size(self) -> Shape:
        size: Shape = (None, None)
        if self.form != Form.OTHER_FILE:
            size = self.stored.shape[:2] if self.form == Form.INTERLEAVED else self.stored.shape[1:]
        for op in self.ops:
            if op.fixed_size:
                size = op.fixed_size
            elif isinstance(op, Resize) and None in size:
                size = (None, None)
            elif isinstance(op, Resize):
                try:
                    geometry = Geometry(np.array([size]), self.limits)
                    op.plan(geometry, Draws(np.zeros(1, np.uint64)))
                except RowError as bad_row:
                    raise ConfigError(f"{self.stored.name!r} {bad_row.problem}") from None
                size = tuple(geometry.sizes[0].tolist())
        return size

    def _table(self) -> Memory:
        """Each channel's value for each byte. None is needed for uint8."""
        if self.image.dtype == np.uint8:
            return fresh(0)
        values = np.tile(np.arange(256, dtype=np.float32), (self.image.channels, 1))
        if self.is_brightness:
            values /= 255
        if last := self.image.normalize:
            values = (values - np.array(last.mean, np.float32)[:, None]) / np.array(last.std, np.float32)[
                :, None
            ]
        return values.astype(self.image.dtype).reshape(-1).view(np.uint8)


def check_image(name: str, declared: Mapping[str, Any]) -> None:
    image: Image = declared[name]
    leaders = [other for other, each in declared.items() if isinstance(each, Image) and each.like is None]
    if image.like is not None:
        if image.like not in leaders:
            raise ConfigError(
                f"Image {name!r} is like {image.like!r}, which is no Image with ops of its own beside it. "
                f"{suggest(image.like, leaders)}"
            )
        if image.views not in (None, declared[image.like].views):
            raise ConfigError(
                f"Image {name!r} is like {image.like!r}, and so has its views. Leave out views=."
            )
        if not image.ops:
            check_can_follow(f"Image {name!r}", declared[image.like])
    if image.reduce and not isinstance(
        next(iter(_ops_of(image, declared)), None), Resize | RandomResizedCrop
    ):
        raise ConfigError(
            f"Image {name!r} has reduce=True, which needs to know the size that is wanted. Put Resize or "
            "RandomResizedCrop first among its ops."
        )
    if image.reduce and image.mode == "P":
        raise ConfigError(
            f"Image {name!r} has reduce=True, which would blend a mask's numbers. Leave it out."
        )


def check_can_follow(follower: str, leader: Image) -> None:
    for op in (op for op in leader.ops if op.warps):
        raise ConfigError(
            f"{follower} can't follow {type(op).__name__}, which shears and rotates. Use ColorJitter "
            "instead, or transform both in map."
        )


def _ops_of(image: Image, declared: Mapping[str, Any]) -> tuple[ImageOp, ...]:
    if image.ops or not image.like:
        return image.ops
    return tuple(op for op in declared[image.like].ops if not (isinstance(op, Normalize) or op.edits_pixels))
