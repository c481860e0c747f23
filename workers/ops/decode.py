"""Turns the columns that hold images into their pixels."""

import functools
from contextlib import suppress

import numpy as np

from workers.codecs.cache import DecodedCache
from workers.codecs.images import probe as forms
from workers.codecs.images.geometry import Geometry
from workers.codecs.images.image import Image
from workers.codecs.images.ops import Normalize
from workers.codecs.images.probe import Form, Sources
from workers.codecs.images.render import Target, render
from workers.columns.buffers import Allocate, Memory, fresh
from workers.columns.column import Column, Numbers, gather, offsets_of
from workers.columns.random import Draws, Rows
from workers.common.errors import RowError
from workers.ops.base import Stage, Transforming
from workers.ops.recipes import Picture, Pictured
from workers.protocol.messages import Result
from workers.protocol.status import Usage
from workers.schema.schema import GEOMETRY, Schema


class Picturing(Transforming):
    """`scratch` is for the images' files, which go no further."""

    def __init__(
        self,
        inner: Stage,
        recipe: Pictured,
        schema: Schema,
        cache: DecodedCache | None,
        scratch: Allocate,
        usage: Usage,
    ) -> None:
        super().__init__(inner)
        self._recipe = recipe
        self._stored = {spec.name: spec for spec in recipe.inner.schema.fields}
        self._delivered = {spec.name: spec for spec in schema.fields}
        self._cache = cache
        self._scratch = scratch
        self._usage = usage

    def read(self, rows: Rows, allocate: Allocate) -> Result:
        result = self._inner.read(rows, self._scratch)

        def make(count: int) -> dict[str, Column]:
            made: dict[str, Column] = {}
            for name, column in result.columns.items():
                if name in self._recipe.pictures:
                    made |= self._drawn(name, column.head(count), rows[:count], allocate)
                else:
                    made[name] = gather([column], np.arange(count), allocate)
            return made

        return self._up_to_error(make, rows[: result.rows], result.error)

    def read_one(self, row: Rows) -> dict[str, Column | None]:
        columns = self._inner.read_one(row)
        try:
            for name in self._recipe.pictures:
                if (column := columns[name]) is not None:
                    columns |= self._drawn(name, column, row, fresh)
        except RowError as bad_row:
            raise self._placed(bad_row, row) from None
        return columns

    def _drawn(self, name: str, column: Column, rows: Rows, allocate: Allocate) -> dict[str, Column]:
        try:
            return self._draw(name, column, rows, allocate)
        except RowError as bad_row:
            bad_row.field = name
            raise

    def _draw(self, name: str, column: Column, rows: Rows, allocate: Allocate) -> dict[str, Column]:
        picture = self._recipe.pictures[name]
        image, is_encoded = picture.image, picture.form == Form.OTHER_FILE
        sources = (
            forms.of_files(column, image.mode)
            if is_encoded
            else forms.of_arrays(column, self._stored[name].shape, picture.form, image.mode)
        )
        geometry, _ = self._geometry(picture, sources.sizes, rows)
        offsets, width = offsets_of(geometry.sizes.prod(axis=1) * image.channels), image.dtype.itemsize
        memory = allocate(int(offsets[-1]) * width)
        target = Target(memory, offsets[:-1] * width, geometry.flips, image.layout == "CHW", _table(image))
        left = np.arange(len(rows))
        if self._cache and is_encoded:
            left = self._draw_cached(self._cache, name, sources, rows, target)
        render(sources, geometry.passes, left, image.mode, target)

        shapes = None
        if self._delivered[name].varies:
            shapes = geometry.sizes.copy()
            if image.mode != "P":
                shapes = np.insert(shapes, 0 if image.layout == "CHW" else 2, image.channels, axis=1)
        table = geometry.geometry()
        return {
            name: Column(memory.view(image.dtype), offsets, shapes=shapes, valid=column.valid),
            name + GEOMETRY: Column(table.reshape(-1), np.arange(len(rows) + 1) * table.shape[1]),
        }

    def _geometry(
        self, picture: Picture, sizes: Numbers, rows: Rows, divides: bool = False
    ) -> tuple[Geometry, int]:
        """If it `divides`, also how many of its passes are the same in every epoch."""
        geometry, draws, fixed_passes = (
            Geometry(sizes, self._recipe.limits),
            Draws(rows.keys(picture.draws_of)),
            0,
        )
        for op in (*picture.ops, None):
            if divides and not fixed_passes and (op is None or op.is_random):
                fixed_passes = len(geometry.passes)
                geometry.divide()
            if op:
                op.plan(geometry, draws)
        return geometry, fixed_passes

    def _draw_cached(
        self, cache: DecodedCache, name: str, sources: Sources, rows: Rows, target: Target
    ) -> Numbers:
        """Those that the cache has or has room for. Gives the other rows."""
        pictures = self._recipe.pictures
        mode, slots = pictures[name].image.mode, rows.records * len(pictures) + list(pictures).index(name)
        geometry, fixed = self._geometry(pictures[name], sources.sizes, rows, divides=True)
        sizes = geometry.passes[fixed - 1].window[:, 2:]
        lengths = sizes.prod(axis=1) * len(mode)
        hits = int(np.count_nonzero(cache.find(slots)))
        self._usage.cache_hits += hits
        self._usage.cache_misses += len(slots) - hits
        if hits < len(slots):
            room = Target(cache.memory, cache.reserve(slots, lengths))
            for row in np.flatnonzero(room.starts)[:, None]:
                with suppress(RowError):  # it raises in its turn, as a miss
                    render(sources, geometry.passes[:fixed], row, mode, room)
                    cache.publish(slots[row], room.starts[row])
        places = cache.find(slots)
        kept = Sources.of(cache.memory, places, lengths, sizes, len(mode), Form.INTERLEAVED)
        render(kept, geometry.passes[fixed:], np.flatnonzero(places), mode, target)
        return np.flatnonzero(places == 0)


@functools.lru_cache(maxsize=64)
def _table(image: Image) -> Memory:
    """Each channel's value for each byte. None is needed for uint8."""
    if image.dtype == np.uint8:
        return fresh(0)
    values = np.tile(np.arange(256, dtype=np.float32), (image.channels, 1))
    if image.is_float and image.mode != "P":
        values /= 255
    if image.ops and isinstance(last := image.ops[-1], Normalize):
        values = (values - np.array(last.mean, np.float32)[:, None]) / np.array(last.std, np.float32)[:, None]
    return values.astype(image.dtype).reshape(-1).view(np.uint8)
