"""Turns the columns that hold pictures into their pixels."""

import functools
from contextlib import suppress

import numpy as np

from workers.codecs.cache import PixelCache
from workers.codecs.images import probe as forms
from workers.codecs.images.geometry import Shot
from workers.codecs.images.image import Image
from workers.codecs.images.ops import Normalize
from workers.codecs.images.probe import Form, Sources
from workers.codecs.images.render import Target, draw
from workers.columns.buffers import Allocate, Memory, fresh
from workers.columns.column import Column, Numbers, gather, offsets_of
from workers.columns.random import Draws, Rows
from workers.common.errors import RowError
from workers.ops.base import Stage, Transforming
from workers.ops.recipes import Picture, Pictured
from workers.protocol.messages import Piece
from workers.protocol.status import Effort
from workers.schema.schema import GEOMETRY, Schema


class Picturing(Transforming):
    """`scratch` is for the pictures' files, which go no further."""

    def __init__(
        self,
        inner: Stage,
        recipe: Pictured,
        schema: Schema,
        cache: PixelCache | None,
        scratch: Allocate,
        effort: Effort,
    ) -> None:
        super().__init__(inner)
        self._recipe = recipe
        self._stored = {spec.name: spec for spec in recipe.inner.schema.fields}
        self._delivered = {spec.name: spec for spec in schema.fields}
        self._cache = cache
        self._scratch = scratch
        self._effort = effort

    def read(self, rows: Rows, allocate: Allocate) -> Piece:
        piece = self._inner.read(rows, self._scratch)

        def make(count: int) -> dict[str, Column]:
            made: dict[str, Column] = {}
            for name, column in piece.columns.items():
                if name in self._recipe.pictures:
                    made |= self._drawn(name, column.head(count), rows[:count], allocate)
                else:
                    made[name] = gather([column], np.arange(count), allocate)
            return made

        return self._up_to_fault(make, rows[: piece.rows], piece.error)

    def read_one(self, row: Rows) -> dict[str, Column | None]:
        columns = self._inner.read_one(row)
        try:
            for name in self._recipe.pictures:
                if (column := columns[name]) is not None:
                    columns |= self._drawn(name, column, row, fresh)
        except RowError as fault:
            raise self._placed(fault, row) from None
        return columns

    def _drawn(self, name: str, column: Column, rows: Rows, allocate: Allocate) -> dict[str, Column]:
        try:
            return self._draw(name, column, rows, allocate)
        except RowError as fault:
            fault.field = name
            raise

    def _draw(self, name: str, column: Column, rows: Rows, allocate: Allocate) -> dict[str, Column]:
        picture = self._recipe.pictures[name]
        image, is_encoded = picture.image, picture.form == Form.OTHER_FILE
        sources = (
            forms.of_files(column, image.mode)
            if is_encoded
            else forms.of_arrays(column, self._stored[name].shape, picture.form, image.mode)
        )
        shot, _ = self._shot(picture, sources.sizes, rows)
        offsets, width = offsets_of(shot.sizes.prod(axis=1) * image.channels), image.dtype.itemsize
        memory = allocate(int(offsets[-1]) * width)
        target = Target(memory, offsets[:-1] * width, shot.flips, image.layout == "CHW", _table(image))
        left = np.arange(len(rows))
        if self._cache and is_encoded:
            left = self._draw_cached(self._cache, name, sources, rows, target)
        draw(sources, shot.passes, left, image.mode, target)

        shapes = None
        if self._delivered[name].varies:
            shapes = shot.sizes.copy()
            if image.mode != "P":
                shapes = np.insert(shapes, 0 if image.layout == "CHW" else 2, image.channels, axis=1)
        geometry = shot.geometry()
        return {
            name: Column(memory.view(image.dtype), offsets, shapes=shapes, valid=column.valid),
            name + GEOMETRY: Column(geometry.reshape(-1), np.arange(len(rows) + 1) * geometry.shape[1]),
        }

    def _shot(self, picture: Picture, sizes: Numbers, rows: Rows, divides: bool = False) -> tuple[Shot, int]:
        """If it `divides`, also how many of its passes are the same in every epoch."""
        shot, draws, fixed_passes = Shot(sizes, self._recipe.limits), Draws(rows.keys(picture.draws_of)), 0
        for op in (*picture.ops, None):
            if divides and not fixed_passes and (op is None or op.is_random):
                fixed_passes = len(shot.passes)
                shot.divide()
            if op:
                op.plan(shot, draws)
        return shot, fixed_passes

    def _draw_cached(
        self, cache: PixelCache, name: str, sources: Sources, rows: Rows, target: Target
    ) -> Numbers:
        """Those that the cache has or has room for. Gives the other rows."""
        pictures = self._recipe.pictures
        mode, slots = pictures[name].image.mode, rows.records * len(pictures) + list(pictures).index(name)
        shot, fixed = self._shot(pictures[name], sources.sizes, rows, divides=True)
        sizes = shot.passes[fixed - 1].window[:, 2:]
        lengths = sizes.prod(axis=1) * len(mode)
        hits = int(np.count_nonzero(cache.find(slots)))
        self._effort.cache_hits += hits
        self._effort.cache_misses += len(slots) - hits
        if hits < len(slots):
            room = Target(cache.memory, cache.reserve(slots, lengths))
            for row in np.flatnonzero(room.starts)[:, None]:
                with suppress(RowError):  # it raises in its turn, as a miss
                    draw(sources, shot.passes[:fixed], row, mode, room)
                    cache.publish(slots[row], room.starts[row])
        places = cache.find(slots)
        kept = Sources.of(cache.memory, places, lengths, sizes, len(mode), Form.INTERLEAVED)
        draw(kept, shot.passes[fixed:], np.flatnonzero(places), mode, target)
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
