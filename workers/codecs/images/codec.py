"""The codec of `Image`: turns image files' bytes, or arrays of pixels, into cropped and resized pixels."""

import functools
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from workers.codecs.base import CachedRows, Codec
from workers.codecs.images import deep, pillow, probe
from workers.codecs.images.geometry import Geometry, Pass
from workers.codecs.images.image import Image
from workers.codecs.images.ops import IMAGE_OPS, Normalize, Resize
from workers.codecs.images.probe import Form, Sources
from workers.codecs.images.render import Target, render
from workers.codecs.images.views import keeps_view
from workers.columns.buffers import Allocate, Memory, fresh
from workers.columns.column import Array, Column, Numbers, even_column, offsets_of
from workers.columns.random import Draws, Rows
from workers.common.errors import ConfigError, RowError, suggest
from workers.common.limits import Limits
from workers.common.terminal import warn
from workers.native import kernels
from workers.schema.field import Field, Shape
from workers.schema.schema import Extra, FieldSpec, Schema

_PIXELS_PER_STORED_BYTE = 8
_PLANAR_PAYLOADS = ("datum", "record", "early_record", "record_proto", "image_record")


class ImageCodec(Codec):
    phase = "pictures"
    is_cached = True
    extras: tuple[Extra, ...] = (
        Extra("crop", np.dtype("float32"), (4,), keeps_view),
        Extra("scale", np.dtype("float32"), (2,), keeps_view),
        Extra("flip", np.dtype(bool), (2,), keeps_view),
    )
    config_keys = frozenset({"ops", "mode", "layout", "like", "exif"})
    ops = IMAGE_OPS

    def __init__(self, name: str, declared: Mapping[str, Any], stored: Schema, limits: Limits) -> None:
        image: Image = declared[name]
        self._image, self._stored, self._limits = image, stored[name], limits
        self._leader = image.like or name
        leaders = declared[self._leader].ops
        self._ops = image.ops or tuple(op for op in leaders if not isinstance(op, Normalize))
        self.is_random = any(op.is_random for op in self._ops)
        self._form = _form_of(self._stored, image.mode)
        self._keeps_depth = image.mode == "P" or (image.mode == "L" and image.dtype != np.uint8)
        # An image's fill is a colour, which would be a class in its mask or a distance in its depth map.
        self._deep_fill = image.fill or ((0,) if image.like and not image.ops else None)
        self._fill = self._deep_fill if self._keeps_depth and not _is_brightness(image) else image.fill
        self._table = _table(image)
        source, dtype, shape = self._stored.source, image.dtype, self._shape()
        pad = image.fill[0] if image.fill and image.mode == "P" and None in shape else None
        field = Field(source, dtype=dtype, shape=shape, pad=pad)
        self.spec = FieldSpec(name, field, source, dtype, dtype, shape, self._stored.default)
        fixed_size = math.prod(size or 0 for size in shape)
        self.row_bytes = (fixed_size or _PIXELS_PER_STORED_BYTE * stored.row_bytes) * dtype.itemsize

    def __repr__(self) -> str:
        """As the keys of released caches have it, unless those may be of numbers that were cut to 8 bits."""
        terms = f"image={self._image}, ops={self._ops}, draws_of={self._leader!r}, form={self._form!r}"
        return f"Picture({terms}{', keeps_depth=True' * self._keeps_depth})"

    @classmethod
    def check(cls, name: str, declared: Mapping[str, Any]) -> None:
        like = declared[name].like
        leaders = [other for other, each in declared.items() if isinstance(each, Image) and each.like is None]
        if like is not None and like not in leaders:
            raise ConfigError(
                f"Image {name!r} is like {like!r}, which is no Image with ops of its own beside it. "
                f"{suggest(like, leaders)}"
            )

    def geometry_of(self, stored: Column, rows: Rows) -> Geometry:
        """Without decoding."""
        return self._geometry(self._sources(stored).sizes, rows)[0]

    def decode(
        self, columns: Mapping[str, Column], rows: Rows, allocate: Allocate, cached: CachedRows | None
    ) -> tuple[Column, dict[str, Column]]:
        image, is_encoded, stored = self._image, self._form == Form.OTHER_FILE, columns[self.spec.name]
        sources = self._sources(stored)
        geometry, _ = self._geometry(sources.sizes, rows)
        offsets, width = offsets_of(geometry.sizes.prod(axis=1) * image.channels), image.dtype.itemsize
        memory = allocate(int(offsets[-1]) * width)
        target = Target(memory, offsets[:-1] * width, geometry.flips, image.layout == "CHW", self._table)
        is_deep = sources.table[:, 5] == Form.DEEP
        if not _are_bytes(self._fill) and any(step.fill for step in geometry.passes):
            is_deep[:] = True
        for row in np.flatnonzero(is_deep).tolist():
            fill = self._deep_fill[0] if self._deep_fill else None
            pixels = deep.render(self._numbers(stored, sources, row), geometry, row, image, fill)
            memory.view(image.dtype)[offsets[row] : offsets[row + 1]] = pixels.reshape(-1)
        left = np.flatnonzero(~is_deep)
        if cached and is_encoded:
            left = self._render_cached(cached, sources, rows, left, target)
        if len(left):
            render(sources, geometry.passes, left, image.mode, target)

        shapes = geometry.sizes.copy() if self.spec.varies else None
        if shapes is not None and image.mode != "P":
            shapes = np.insert(shapes, 0 if image.layout == "CHW" else 2, image.channels, axis=1)
        outputs = zip(self.extras, np.split(geometry.geometry(), [4, 6], axis=1), strict=True)
        extras = {
            e.name: even_column(values.astype(e.dtype).reshape(-1), values.shape[1]) for e, values in outputs
        }
        return Column(memory.view(image.dtype), offsets, shapes=shapes, valid=stored.valid), extras

    def _sources(self, stored: Column) -> Sources:
        if self._form != Form.OTHER_FILE:
            return probe.of_arrays(stored, self._stored.shape, self._form, self._image.mode)
        sources = probe.of_files(stored, self._image.mode, self._keeps_depth)
        return probe.upright(sources) if self._image.exif else sources

    def _numbers(self, stored: Column, sources: Sources, row: int) -> Array:
        """One row's whole image of one channel, as it is stored."""
        size = sources.sizes[row]
        if self._form != Form.OTHER_FILE:
            return stored.numbers(row).reshape(size)
        if sources.table[row, 5] == Form.DEEP:
            return sources.turned(
                pillow.decode_deep(sources.bytes_of(row), _is_brightness(self._image), row), row
            )
        whole = Target(fresh(int(size.prod())), np.zeros(len(stored), np.int64))
        render(sources, [Pass.of_all(sources.sizes)], np.array([row]), "P", whole)
        return whole.memory.reshape(size)

    def _shape(self) -> Shape:
        size: Shape = (None, None)
        if self._form != Form.OTHER_FILE:
            size = self._stored.shape[:2] if self._form == Form.INTERLEAVED else self._stored.shape[1:]
        for op in self._ops:
            if op.fixed_size:
                size = op.fixed_size
            elif isinstance(op, Resize) and None in size:
                size = (None, None)
            elif isinstance(op, Resize):
                try:
                    geometry = Geometry(np.array([size]), self._limits)
                    op.plan(geometry, Draws(np.zeros(1, np.uint64)))
                except RowError as bad_row:
                    raise ConfigError(f"{self._stored.name!r} {bad_row.problem}") from None
                size = tuple(geometry.sizes[0].tolist())
        if self._image.mode == "P":
            return size
        return (self._image.channels, *size) if self._image.layout == "CHW" else (*size, self._image.channels)

    def _geometry(self, sizes: Numbers, rows: Rows, divides: bool = False) -> tuple[Geometry, int]:
        """If it `divides`, also how many of its passes are the same in every epoch."""
        geometry = Geometry(sizes, self._limits, self._fill if _are_bytes(self._fill) else None)
        draws, fixed_passes = Draws(rows.keys(self._leader)), 0
        for op in (*self._ops, None):
            if divides and not fixed_passes and (op is None or op.is_random):
                fixed_passes = len(geometry.passes)
                geometry.divide()
            if op:
                op.plan(geometry, draws)
        return geometry, fixed_passes

    def _render_cached(
        self, cached: CachedRows, sources: Sources, rows: Rows, left: Numbers, target: Target
    ) -> Numbers:
        """Renders those of `left` that the cache has or has room for, and returns the others."""
        (cache, slots, usage), mode = cached, self._image.mode
        geometry, fixed = self._geometry(sources.sizes, rows, divides=True)
        sizes = geometry.passes[fixed - 1].window[:, 2:]
        lengths = sizes.prod(axis=1) * len(mode)
        hits = int(np.count_nonzero(cache.find(slots[left])))
        usage.cache_hits += hits
        usage.cache_misses += len(slots) - hits
        if hits < len(left):
            room = Target(cache.memory, np.zeros(len(slots), np.int64))
            room.starts[left] = cache.reserve(slots[left], lengths[left])
            for row in np.flatnonzero(room.starts)[:, None]:
                with suppress(RowError):  # it raises again when it is rendered as a miss
                    render(sources, geometry.passes[:fixed], row, mode, room)
                    cache.publish(slots[row], room.starts[row])
        places = cache.find(slots)
        kept = Sources.of(cache.memory, places, lengths, sizes, len(mode), Form.INTERLEAVED)
        render(kept, geometry.passes[fixed:], left[places[left] > 0], mode, target)
        return left[np.flatnonzero(places[left] == 0)]


def _is_brightness(image: Image) -> bool:
    """Whether its values run from 0 to 1, before any `Normalize`."""
    return image.is_float and image.mode != "P"


def _are_bytes(fill: tuple[Any, ...] | None) -> bool:
    """Whether the native renderer can pad with it."""
    return all(isinstance(number, int) and 0 <= number <= 255 for number in fill or ())


def _table(image: Image) -> Memory:
    """Each channel's value for each byte. None is needed for uint8."""
    if image.dtype == np.uint8:
        return fresh(0)
    values = np.tile(np.arange(256, dtype=np.float32), (image.channels, 1))
    if _is_brightness(image):
        values /= 255
    if image.ops and isinstance(last := image.ops[-1], Normalize):
        values = (values - np.array(last.mean, np.float32)[:, None]) / np.array(last.std, np.float32)[:, None]
    return values.astype(image.dtype).reshape(-1).view(np.uint8)


def _form_of(spec: FieldSpec, mode: str) -> Form:
    form, *others = {_form_in(payload, spec, mode) for payload in spec.payloads}
    if others:
        raise ConfigError(
            f"Image {spec.name!r} is read from formats that order their pixels differently. Decode each "
            "dataset before you join them."
        )
    return form


def _form_in(payload: str, spec: FieldSpec, mode: str) -> Form:
    shape = spec.shape
    if spec.dtype is bytes and not shape:
        if not kernels.has_jpeg_decoder():
            _say_how_to_be_faster()
        return Form.OTHER_FILE
    is_real = isinstance(spec.dtype, np.dtype) and spec.dtype.kind in "biuf"
    if mode == "P" and is_real and len(shape) == 2:
        return Form.INTERLEAVED
    if str(spec.dtype) == "uint8" and len(shape) in (2, 3):
        may_be_planar = len(shape) == 3 and shape[0] in (1, 3, 4)
        if may_be_planar and (payload in _PLANAR_PAYLOADS or shape[2] not in (1, 2, 3, 4)):
            return Form.PLANAR_BGR if payload == "datum" else Form.PLANAR
        if len(shape) == 2 or shape[2] in (1, 2, 3, 4, None):
            return Form.INTERLEAVED
    if spec.dtype is str and not shape:
        raise ConfigError(
            f"Image {spec.name!r} is read from text. If that is a path, use "
            f"data.decode({spec.name}=Image(File({spec.source!r})))."
        )
    raise ConfigError(
        f"Image {spec.name!r} is read from {spec.field}. It takes one image file's bytes, or uint8 of "
        "shape (H, W), (H, W, C) or (C, H, W); or with mode='P', any numbers of shape (H, W). Give it a "
        "Field with that dtype and shape as its source."
    )


@functools.cache
def _say_how_to_be_faster() -> None:
    warn(
        "Shardloader was built without libjpeg-turbo, so Pillow decodes JPEG. For about twice the speed, "
        "install its headers (libjpeg-dev or libjpeg-turbo-devel) and reinstall with pip's --no-cache-dir.",
        stacklevel=2,
    )
