"""One `Image`'s work on the rows of one request: its draws, its passes, and what follows them."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from workers.codecs.base import DecodeContext
from workers.codecs.images.function import Function
from workers.codecs.images.geometry import Geometry, Pass
from workers.codecs.images.probe import Form, Sources
from workers.codecs.images.recipe import Recipe
from workers.codecs.images.render import Job, Target, in_bytes, render
from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Array, Numbers, first_true, offsets_of
from workers.columns.random import Draws, Rows
from workers.common.errors import RowError


class Drawing:
    """Its geometry has a row for each view of each record. It is planned up to the next function.

    If it `divides`, the first `fixed_passes` are those that are the same in every epoch.
    """

    def __init__(self, recipe: Recipe, sizes: Numbers, rows: Rows, divides: bool = False) -> None:
        self.recipe, self.per_source = recipe, recipe.views or 1
        owners, numbers = np.divmod(np.arange(len(rows) * self.per_source), self.per_source)
        self._rows = rows[owners].repeated(numbers, "view") if recipe.views else rows
        self._draws = Draws(self._rows.keys(recipe.leader))
        self._pixel_draws = Draws(self._rows.keys(f"pixels of {recipe.leader}"))
        self._planned = 0
        with self._by_record():
            self.geometry = Geometry(
                sizes[owners], recipe.limits, recipe.fill if recipe.fills_bytes else None
            )
            self._plan(len(recipe.fixed_ops))
            self.fixed_passes = len(self.geometry.passes)
            if divides:
                self.geometry.divide()
            self._plan(len(recipe.ops))

    @property
    def passes(self) -> list[Pass]:
        first, *others = self.geometry.finish()
        return [replace(first, reduces=self.recipe.image.reduce), *others]

    def job(self, allocate: Allocate) -> Job:
        """The passes so far. They go to the output, or else to memory for the next function."""
        image, sizes = self.recipe.image, self.geometry.sizes
        if self._planned < len(self.recipe.ops):
            target, self._given = in_bytes(sizes, image.mode)
        else:
            offsets = offsets_of(sizes.prod(axis=1) * image.channels * image.dtype.itemsize)
            target = Target(
                allocate(int(offsets[-1])), offsets[:-1], image.layout == "CHW", self.recipe.table
            )
        self.target = target
        return Job(self.passes, target, np.arange(len(sizes)), self.per_source)

    def finish(self, allocate: Allocate, context: DecodeContext) -> None:
        """Once its first job is done. `target` then has the output."""
        recipe, image = self.recipe, self.recipe.image
        with self._by_record():
            for function in recipe.functions:
                sources = self._call(function, context)
                self.geometry.restart(sources.sizes)
                self._planned += 1
                self._plan(len(recipe.ops))
                job = self.job(allocate)
                render(sources, [replace(job, passes=self.geometry.finish(), per_source=1)], image.mode)
            if recipe.functions and None not in recipe.size:
                advice = "Put an op with a fixed size after it, such as CenterCrop, or do this in map."
                _check_sizes(self.geometry.sizes, np.array(recipe.size), recipe.functions[-1], advice)
        for erasing in recipe.erasings:
            erasing.erase(self.target, self.geometry.sizes, image.channels, image.dtype, self._pixel_draws)

    def _plan(self, stop: int) -> None:
        for op in self.recipe.ops[self._planned : stop]:
            if isinstance(op, Function):
                return
            op.plan(self.geometry, self._pixel_draws if op.edits_pixels else self._draws)
            self._planned += 1

    def _call(self, function: Function, context: DecodeContext) -> Sources:
        given, channels = self._given, self.recipe.image.channels

        def pixels(view: int) -> Array:
            start, length = given.table[view, :2]
            return given.data[start : start + length].reshape(*given.sizes[view], channels).copy()

        purpose, check = (
            f"op {self._planned} of {self.recipe.leader}",
            functools.partial(function.checked, channels=channels),
        )
        results = context.call(function.code, self._rows, purpose, pixels, check)
        sizes = np.array([each.shape[:2] for each in results], np.int64).reshape(-1, 2)
        if self.recipe.is_followed:
            _check_sizes(
                sizes, given.sizes, function, "Keep the size, since a mask or boxes follow this image."
            )
        lengths = sizes.prod(axis=1) * channels
        data = np.concatenate([fresh(0), *(each.reshape(-1) for each in results)])
        return Sources.of(data, offsets_of(lengths)[:-1], lengths, sizes, channels, Form.INTERLEAVED)

    @contextmanager
    def _by_record(self) -> Iterator[None]:
        try:
            yield
        except RowError as bad_row:
            bad_row.row, bad_row.field = bad_row.row // self.per_source, self.recipe.name
            raise


def _check_sizes(sizes: Numbers, expected: Numbers, function: Function, advice: str) -> None:
    if (view := first_true((sizes != expected).any(axis=1))) is not None:
        raise RowError(
            view, f"became {tuple(sizes[view].tolist())} in size after {function.code.name}. {advice}"
        )
