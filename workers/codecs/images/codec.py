"""The codec of `Image`: turns image files' bytes, or arrays of pixels, into cropped and resized pixels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from workers.codecs.base import Codec, DecodeContext, Decoded
from workers.codecs.images import deep, pillow, probe
from workers.codecs.images.caching import cached_as, render_cached
from workers.codecs.images.drawing import Drawing
from workers.codecs.images.function import Function
from workers.codecs.images.geometry import Geometry
from workers.codecs.images.image import IMAGE_OPS
from workers.codecs.images.probe import Form, Sources
from workers.codecs.images.recipe import Recipe, check_image
from workers.codecs.images.render import Job, render, whole
from workers.codecs.images.unmoved import keeps_view, keeps_views
from workers.columns.buffers import Allocate
from workers.columns.column import Array, Column, even_column, offsets_of
from workers.columns.random import Rows
from workers.common.errors import RowError
from workers.common.limits import Limits
from workers.schema.field import Field
from workers.schema.schema import Extra, FieldSpec, Schema

_PIXELS_PER_STORED_BYTE = 8
_EXTRAS = (("crop", "float32", 4), ("scale", "float32", 2), ("flip", "bool", 2))


class ImageCodec(Codec):
    phase = "pictures"
    config_keys = frozenset({"ops", "mode", "layout", "like", "exif", "views", "reduce"})
    ops = IMAGE_OPS

    def __init__(self, name: str, declared: Mapping[str, Any], stored: Schema, limits: Limits) -> None:
        self._recipe = recipe = Recipe(name, declared, stored[name], limits)
        image, source, shape = recipe.image, recipe.stored.source, recipe.shape
        pad = image.fill[0] if image.fill and image.mode == "P" and None in shape else None
        field = Field(source, dtype=image.dtype, shape=shape, pad=pad)
        self.spec = FieldSpec(name, field, source, image.dtype, image.dtype, shape, recipe.stored.default)
        fixed_size = math.prod(size or 0 for size in shape)
        self.row_bytes = (fixed_size or _PIXELS_PER_STORED_BYTE * stored.row_bytes) * image.dtype.itemsize
        self.is_random = any(op.is_random for op in (*recipe.ops, *recipe.erasings))
        self.shares = ascii((image.source or name, source, image.mode, image.exif, recipe.keeps_depth))
        views, still_holds = ((recipe.views,), keeps_views) if recipe.views else ((), keeps_view)
        self.extras = tuple(
            Extra(each, np.dtype(dtype), (*views, n), still_holds) for each, dtype, n in _EXTRAS
        )

    def __repr__(self) -> str:
        """As the keys of released caches have it, unless those may be of numbers that were cut to 8 bits."""
        recipe = self._recipe
        terms = f"image={recipe.image}, ops={recipe.ops}, draws_of={recipe.leader!r}, form={recipe.form!r}"
        return f"Picture({terms}{', keeps_depth=True' * recipe.keeps_depth})"

    @classmethod
    def check(cls, name: str, declared: Mapping[str, Any]) -> None:
        check_image(name, declared)

    @classmethod
    def runs_user_code(cls, declaration: Any) -> bool:
        return any(isinstance(op, Function) for op in declaration.ops)

    def geometry_of(self, stored: Column, rows: Rows) -> Geometry:
        """Without decoding, and so without its functions."""
        return Drawing(self._recipe.without_functions(), self._sources(stored).sizes, rows).geometry

    def decode(
        self, columns: Mapping[str, Column], rows: Rows, allocate: Allocate, context: DecodeContext
    ) -> Decoded:
        return self.decode_together([self], columns, rows, allocate, context)[0]

    @classmethod
    def decode_together(
        cls,
        codecs: Sequence[Self],
        columns: Mapping[str, Column],
        rows: Rows,
        allocate: Allocate,
        context: DecodeContext,
    ) -> list[Decoded]:
        stored, recipes = columns[codecs[0].spec.name], [codec._recipe for codec in codecs]
        sources = codecs[0]._sources(stored)
        drawings = [Drawing(recipe, sources.sizes, rows) for recipe in recipes]
        jobs = [_after_deep(drawing, drawing.job(allocate), stored, sources) for drawing in drawings]
        kinds, left = list(map(cached_as, recipes)), []
        for kind in dict.fromkeys(kinds):
            own = [number for number, each in enumerate(kinds) if each == kind]
            some = [jobs[number] for number in own]
            if kind and (cached := context.cached(recipes[own[0]].name)):
                some = render_cached(cached, sources, rows, [recipes[number] for number in own], some)
            left += some
        render(sources, left, recipes[0].image.mode, context.dataset)
        for drawing in drawings:
            drawing.finish(allocate, context)
        return [codec._decoded(drawing, stored) for codec, drawing in zip(codecs, drawings, strict=True)]

    def _sources(self, stored: Column) -> Sources:
        recipe, image = self._recipe, self._recipe.image
        if recipe.form != Form.OTHER_FILE:
            return probe.of_arrays(stored, recipe.stored.shape, recipe.form, image.mode)
        sources = probe.of_files(stored, image.mode, recipe.keeps_depth)
        return probe.upright(sources) if image.exif else sources

    def _decoded(self, drawing: Drawing, stored: Column) -> Decoded:
        image, sizes, views = self._recipe.image, drawing.geometry.sizes, drawing.per_source
        shapes = sizes.copy() if self.spec.varies else None
        if shapes is not None and image.mode != "P":
            shapes = np.insert(shapes, 0 if image.layout == "CHW" else 2, image.channels, axis=1)
        outputs = zip(self.extras, np.split(drawing.geometry.geometry(), [4, 6], axis=1), strict=True)
        extras = {
            e.name: even_column(each.astype(e.dtype).reshape(-1), views * each.shape[1])
            for e, each in outputs
        }
        offsets = offsets_of(sizes[::views].prod(axis=1) * views * image.channels)
        return Column(
            drawing.target.memory.view(image.dtype), offsets, shapes=shapes, valid=stored.valid
        ), extras


def _after_deep(drawing: Drawing, job: Job, stored: Column, sources: Sources) -> Job:
    """Renders the images whose numbers the native renderer can't hold, and gives the job for the others."""
    recipe, is_deep = drawing.recipe, sources.table[:, 5] == Form.DEEP
    if not recipe.fills_bytes and any(step.fill for step in job.passes):
        is_deep[:] = True
    for row in np.flatnonzero(is_deep).tolist():
        for op in (op for op in recipe.ops if op.edits_pixels):
            advice = "Give its Image mode='RGB' or dtype='uint8', or do this in map."
            raise RowError(row, f"has more than 8 bits, and {op} takes 8. {advice}", recipe.name)
        numbers, fill = (
            _numbers(recipe, stored, sources, row),
            recipe.deep_fill[0] if recipe.deep_fill else None,
        )
        for view in job.views[job.rows == row].tolist():
            try:
                pixels = deep.render(numbers, drawing.geometry, view, recipe.image, fill)
            except RowError as bad_row:
                raise RowError(row, bad_row.problem, recipe.name) from None
            job.target.memory[job.target.starts[view] :][: pixels.nbytes].view(pixels.dtype)[:] = (
                pixels.reshape(-1)
            )
    return replace(job, views=job.views[~is_deep[job.rows]])


def _numbers(recipe: Recipe, stored: Column, sources: Sources, row: int) -> Array:
    """One row's whole image of one channel, as it is stored."""
    if recipe.form != Form.OTHER_FILE:
        return stored.numbers(row).reshape(sources.sizes[row])
    if sources.table[row, 5] == Form.DEEP:
        return sources.turned(pillow.decode_deep(sources.bytes_of(row), recipe.is_brightness, row), row)
    return sources.turned(whole(sources, row, "P"), row)[..., 0]
