"""Renders images from the node's cache of decoded pixels, which it fills on the way."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from workers.codecs.base import CachedRows
from workers.codecs.images.drawing import Drawing
from workers.codecs.images.probe import Form, Sources
from workers.codecs.images.recipe import Recipe
from workers.codecs.images.render import Job, Target, render
from workers.columns.random import Rows
from workers.common.errors import RowError


def cached_as(recipe: Recipe) -> object:
    """What the cache would hold of its images, or None. Images of one source that agree share that."""
    # How far a random crop is reduced differs from one epoch to the next.
    if recipe.form != Form.OTHER_FILE or (recipe.image.reduce and not recipe.fixed_ops):
        return None
    resizes = tuple(op for op in recipe.fixed_ops if op is not recipe.image.normalize)
    return resizes, resizes and (recipe.fill, recipe.image.reduce)


def render_cached(
    cached: CachedRows, sources: Sources, rows: Rows, recipes: Sequence[Recipe], jobs: Sequence[Job]
) -> list[Job]:
    """Renders the views of the images that the cache has or has room for, and gives jobs for the others."""
    (cache, slots, usage), mode = cached, recipes[0].image.mode
    drawings = [Drawing(recipe, sources.sizes, rows, divides=True) for recipe in recipes]
    fixed, per_source = drawings[0].passes[: drawings[0].fixed_passes], drawings[0].per_source
    sizes, left = fixed[-1].window[::per_source, 2:], np.unique(jobs[0].rows)
    lengths = sizes.prod(axis=1) * len(mode)
    hits = int(np.count_nonzero(cache.find(slots[left])))
    usage.cache_hits += hits
    usage.cache_misses += len(slots) - hits
    if hits < len(left):
        places = np.zeros(len(slots), np.int64)
        places[left] = cache.reserve(slots[left], lengths[left])
        room = Target(cache.memory, np.repeat(places, per_source))
        for row in np.flatnonzero(places)[:, None]:
            with suppress(RowError):  # it raises again when it is rendered as a miss
                render(sources, [Job(fixed, room, row * per_source, per_source)], mode)
                cache.publish(slots[row], places[row])
    places = cache.find(slots)
    kept = [
        replace(job, passes=drawing.passes[drawing.fixed_passes :], views=job.views[places[job.rows] > 0])
        for job, drawing in zip(jobs, drawings, strict=True)
    ]
    render(Sources.of(cache.memory, places, lengths, sizes, len(mode), Form.INTERLEAVED), kept, mode)
    return [replace(job, views=job.views[places[job.rows] == 0]) for job in jobs]
