"""`Boxes`, and its codec, which moves them as their image's crops, resizes and flips do."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, TypeAlias

import numpy as np

from workers.codecs.base import Codec, DecodeContext, Decoded, has_same_length
from workers.codecs.images.codec import ImageCodec
from workers.codecs.images.image import Image
from workers.codecs.images.recipe import check_can_follow
from workers.columns.buffers import Allocate
from workers.columns.column import Array, Column, first_true
from workers.columns.random import Rows
from workers.common.arguments import check_choice, explains_misspelling
from workers.common.errors import ConfigError, RowError, suggest
from workers.common.limits import Limits
from workers.schema.field import Field
from workers.schema.schema import Extra, FieldSpec, Schema

BoxFormat: TypeAlias = Literal["xyxy", "xywh", "cxcywh", "relative_xyxy", "relative_xywh", "relative_cxcywh"]

_FLOAT = np.dtype("float32")


@dataclass(frozen=True, init=False)
class Boxes:
    """Bounding boxes as float32 of shape (boxes, 4), which follow an image's ops and are clipped to it.

    source: its name in the records. It has four numbers for each box.
    like: the name of the `Image` beside it that they lie in.
    format: how they are stored: "xyxy" (left, top, right, bottom), "xywh" (left, top, width, height) or
        "cxcywh" (centre, width, height), in pixels; or with "relative_" in front, as shares of the image.
    to: the format to deliver them in, by default the same.
    min_size: a box survives if it is at least this many pixels wide and high in the result.

    Each box keeps its place, in line with its class. `batch.extras["keep"][name]` says which survive, and the
    others are zeros.
    """

    source: str | Field | None
    like: str
    format: BoxFormat
    to: BoxFormat
    min_size: float

    @explains_misspelling
    def __init__(
        self,
        source: str | Field | None = None,
        *,
        like: str,
        format: BoxFormat = "xyxy",
        to: BoxFormat | None = None,
        min_size: float = 1.0,
    ) -> None:
        if not isinstance(source, str | Field | None):
            raise ConfigError(f"The source of Boxes is {source!r}. Give its name in the records.")
        check_choice("format", format, BoxFormat)
        check_choice("to", to or format, BoxFormat)
        if not isinstance(min_size, Real) or not float(min_size) >= 0:
            raise ConfigError(f"min_size is {min_size!r}. Give a number of pixels, 0 or more.")
        vars(self).update(source=source, like=like, format=format, to=to or format, min_size=float(min_size))


class BoxesCodec(Codec):
    extras = (Extra("keep", np.dtype(bool), (None,), has_same_length),)
    config_keys = frozenset({"format", "to", "min_size"})

    def __init__(self, name: str, declared: Mapping[str, Any], stored: Schema, limits: Limits) -> None:
        self._boxes: Boxes = declared[name]
        self._image, given = ImageCodec(self._boxes.like, declared, stored, limits), stored[name]
        if (
            given.is_string
            or not given.shape
            or (len(given.shape) > 1 and given.shape[1:] not in ((4,), (None,)))
        ):
            raise ConfigError(
                f"Boxes {name!r} is read from {given.field}. It takes four numbers for each box."
            )
        field = Field(given.source, dtype=_FLOAT, shape=(None, 4), default=given.field.default)
        self.spec = FieldSpec(name, field, given.source, _FLOAT, _FLOAT, (None, 4), given.default)
        self.row_bytes, self.is_random = 256, self._image.is_random

    def __repr__(self) -> str:
        return f"{self._boxes} in {self._image}"

    @classmethod
    def check(cls, name: str, declared: Mapping[str, Any]) -> None:
        like, images = (
            declared[name].like,
            [other for other, each in declared.items() if isinstance(each, Image)],
        )
        if like not in images:
            raise ConfigError(
                f"Boxes {name!r} is like {like!r}, which is no Image beside it. {suggest(like, images)}"
            )
        leader = declared.get(declared[like].like, declared[like])
        check_can_follow(f"Boxes {name!r}", declared[like])
        if getattr(leader, "views", None):
            raise ConfigError(
                f"Boxes {name!r} is like {like!r}, which has several views. Declare an Image and its Boxes "
                "for each view. They are still decoded once."
            )

    def decode(
        self, columns: Mapping[str, Column], rows: Rows, allocate: Allocate, context: DecodeContext
    ) -> Decoded:
        stored, boxes = columns[self.spec.name], self._boxes
        is_odd = stored.counts % 4 != 0
        if stored.shapes is not None and stored.shapes.shape[1] > 1:
            is_odd |= (stored.counts > 0) & (stored.shapes[:, 1] != 4)
        if (row := first_true(is_odd)) is not None:
            raise RowError(row, "has a box that isn't four numbers. Correct the record.")
        if boxes.like not in columns:  # as a record that is read alone may have it
            raise RowError(0, f"has boxes, but {boxes.like!r} is missing. Filter such records out.")
        geometry = self._image.geometry_of(columns[boxes.like], rows)
        owners = np.repeat(np.arange(len(rows)), stored.counts // 4)
        corners = to_corners(stored.values.reshape(-1, 4), boxes.format, geometry.stored_sizes[owners])
        is_backward = ~((corners[:, 2] >= corners[:, 0]) & (corners[:, 3] >= corners[:, 1]))
        if (box := first_true(is_backward)) is not None:
            raise RowError(
                int(owners[box]),
                f"has {stored.values[4 * box : 4 * box + 4].tolist()}, which is no box in the format "
                f"{boxes.format!r}. Give Boxes the right format, such as 'xywh', or correct the record.",
            )
        moved = geometry.moved(corners, owners)
        sides = (moved[:, 2:] - moved[:, :2]).min(axis=1)
        keep = (sides >= boxes.min_size) & (sides > 0)
        values = allocate(4 * len(stored.values)).view(_FLOAT)
        values[:] = np.where(
            keep[:, None], _from_corners(moved, boxes.to, geometry.sizes[owners]), 0
        ).reshape(-1)
        counts = stored.counts[:, None] // 4
        column = Column(values, stored.offsets, shapes=np.hstack([counts, np.full_like(counts, 4)]))
        return replace(column, valid=stored.valid), {"keep": Column(keep, stored.offsets // 4, shapes=counts)}


def to_corners(boxes: Array, format: BoxFormat, sizes: Array) -> Array:
    """Left, top, right and bottom in pixels. `sizes` has each one's image's height and width."""
    first, second = np.hsplit(boxes.astype(np.float64), 2)
    if format.endswith("cxcywh"):
        first = first - second / 2
    corners: Array = np.hstack([first, second if format.endswith("xyxy") else first + second])
    return corners * np.tile(sizes[:, ::-1], 2) if format.startswith("relative") else corners


def _from_corners(corners: Array, format: BoxFormat, sizes: Array) -> Array:
    first, second = np.hsplit(
        corners / np.tile(sizes[:, ::-1], 2) if format.startswith("relative") else corners, 2
    )
    if format.endswith("xyxy"):
        return np.hstack([first, second])
    return np.hstack([(first + second) / 2 if format.endswith("cxcywh") else first, second - first])
