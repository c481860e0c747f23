"""Carries out a `Geometry`'s passes with the native renderer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from workers.codecs.images import pillow, refusals
from workers.codecs.images.geometry import Pass
from workers.codecs.images.probe import Form, Sources
from workers.columns.buffers import Memory, fresh
from workers.columns.column import Array, Flags, Numbers, offsets_of
from workers.common.errors import RowError
from workers.native import kernels


@dataclass(frozen=True)
class Target:
    """Where each image is written. `table`, unless empty, maps each channel's 256 values to the output."""

    memory: Memory
    starts: Numbers
    flips: Flags | None = None
    is_planar: bool = False
    table: Memory = field(default_factory=lambda: fresh(0))


def render(sources: Sources, passes: Sequence[Pass], rows: Numbers, mode: str, target: Target) -> None:
    """Renders only `rows`, though the other arguments cover all. Raises a RowError for a damaged image."""
    for each in passes[:-1]:
        sizes, lengths = each.window[:, 2:], np.zeros(len(sources.table), np.int64)
        lengths[rows] = sizes[rows].prod(axis=1) * len(mode)
        between = Target(fresh(int(lengths.sum())), offsets_of(lengths)[:-1])
        render(sources, [each], rows, mode, between)
        sources = Sources.of(between.memory, between.starts, lengths, sizes, len(mode), Form.INTERLEAVED)
    is_native = (sources.table[rows, 5] != Form.OTHER_FILE) & ~np.isin(rows, list(sources.orientations))
    _render_pass(sources.data, sources.table[rows[is_native]], passes[-1], rows[is_native], mode, target)
    for row in rows[~is_native].tolist():
        pixels = sources.turned(_whole(sources, row, mode), row)
        table = np.array([[0, pixels.size, *pixels.shape, Form.INTERLEAVED]], np.int64)
        _render_pass(pixels.reshape(-1), table, passes[-1], np.array([row]), mode, target)


def _whole(sources: Sources, row: int, mode: str) -> Array:
    """One file's pixels, as they are stored."""
    if sources.table[row, 5] == Form.OTHER_FILE:
        if sources.table[row, 4] == 4 and kernels.has_jpeg_decoder():
            _check_cmyk(sources, row)
        return pillow.decode(sources.bytes_of(row), mode, row)
    alone = sources.as_stored(row)
    target = Target(fresh(int(alone.sizes.prod()) * len(mode)), np.zeros(1, np.int64))
    try:
        render(alone, [Pass.of_all(alone.sizes)], np.arange(1), mode, target)
    except RowError as bad_row:
        raise RowError(row, bad_row.problem) from None
    return target.memory.reshape(*alone.sizes[0], len(mode))


def _render_pass(data: Memory, table: Numbers, step: Pass, rows: Numbers, mode: str, target: Target) -> None:
    flips = np.zeros((len(rows), 2), bool) if target.flips is None else target.flips[rows]
    # A mask's values are class numbers, and blending two would give a different class.
    interpolation = "nearest" if mode == "P" else step.interpolation or "nearest"
    done, problem = kernels.render(
        data,
        table,
        np.hstack([step.crop[rows], step.resized[rows], step.window[rows], flips]),
        target.memory,
        target.starts[rows],
        kernels.Filter[interpolation.upper()],
        step.antialias,
        len(mode),
        np.resize(step.fill or 0, 4).tolist(),
        target.is_planar,
        target.table,
    )
    if done < len(rows):
        start, size = table[done, :2]
        raise refusals.refusal(data[start : start + size].tobytes(), int(rows[done]), problem)


def _check_cmyk(sources: Sources, row: int) -> None:
    """Pillow converts CMYK correctly but hides damage, so the native decoder checks the file first."""
    table, corner = sources.table[[row]], Pass.of_all(np.ones((1, 2), np.int64))
    table[:, 5] = Form.JPEG
    one_pixel = Target(fresh(4), np.zeros(1, np.int64))
    try:
        _render_pass(sources.data, table, corner, np.arange(1), "CMYK", one_pixel)
    except RowError as bad_row:
        raise RowError(row, bad_row.problem) from None
