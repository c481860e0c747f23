"""Carries out `Geometry`'s passes with the native renderer, which decodes a file once for all its views."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from workers.codecs.images import pillow, refusals
from workers.codecs.images.checkpoints import checkpoints_of
from workers.codecs.images.geometry import Pass
from workers.codecs.images.probe import Form, Sources
from workers.columns.buffers import Memory, fresh
from workers.columns.column import Array, Numbers, offsets_of
from workers.native import kernels


@dataclass(frozen=True)
class Target:
    """Where each view is written. `table`, unless empty, maps each channel's 256 values to the output."""

    memory: Memory
    starts: Numbers
    is_planar: bool = False
    table: Memory = field(default_factory=lambda: fresh(0))


@dataclass(frozen=True)
class Job:
    """The passes and the target have `per_source` views of each source in turn. Only `views` are rendered."""

    passes: Sequence[Pass]
    target: Target
    views: Numbers
    per_source: int = 1

    @property
    def rows(self) -> Numbers:
        """Each view's source."""
        return self.views // self.per_source


def in_bytes(sizes: Numbers, mode: str, views: Numbers | None = None) -> tuple[Target, Sources]:
    """New memory for the `views` of images of these sizes, or for all: to write to, and then to read from."""
    lengths, rows = np.zeros(len(sizes), np.int64), slice(None) if views is None else views
    lengths[rows] = sizes[rows].prod(axis=1) * len(mode)
    target = Target(fresh(int(lengths.sum())), offsets_of(lengths)[:-1])
    return target, Sources.of(target.memory, target.starts, lengths, sizes, len(mode), Form.INTERLEAVED)


def render(sources: Sources, jobs: Sequence[Job], mode: str, dataset: str | None = None) -> None:
    """Raises a RowError for a damaged source. Given the name of their `dataset`, JPEGs keep checkpoints."""
    firsts, rests = [], []
    for job in (job for job in jobs if len(job.views)):
        if len(job.passes) > 1:
            target, between = in_bytes(job.passes[0].window[:, 2:], mode, job.views)
            rests.append((between, Job(job.passes[1:], job.target, job.views)))
            job = replace(job, target=target)
        firsts.append(job)
    is_native = sources.table[:, 5] <= Form.JPEG
    is_native[list(sources.orientations)] = False
    _render_natively(
        sources, [replace(job, views=job.views[is_native[job.rows]]) for job in firsts], mode, dataset
    )
    for row in sorted({row for job in firsts for row in job.rows[~is_native[job.rows]].tolist()}):
        _render_from_whole(
            sources, row, [replace(job, views=job.views[job.rows == row]) for job in firsts], mode
        )
    for between, job in rests:
        render(between, [job], mode)


def whole(sources: Sources, row: int, mode: str, reduction: int = 1) -> Array:
    """One file's pixels, as they are stored. Only a JPEG of the native renderer's can be reduced."""
    if sources.table[row, 5] == Form.OTHER_FILE:
        if sources.table[row, 4] == 4 and kernels.has_jpeg_decoder():
            _check_cmyk(sources, row)
        return pillow.decode(sources.bytes_of(row), mode, row)
    alone = sources.as_stored(row)
    sizes = -(-alone.sizes // reduction)
    target, _ = in_bytes(sizes, mode)
    step = replace(Pass.of_all(sizes), crop=Pass.of_all(sizes * reduction).crop)
    _call(alone, [_output(Job([step], target, np.arange(1)), 0, reduction, mode)], np.array([row]))
    return target.memory.reshape(*sizes[0], len(mode))


def _render_natively(sources: Sources, jobs: list[Job], mode: str, dataset: str | None) -> None:
    """Each one's first pass."""
    if not (jobs := [job for job in jobs if len(job.views)]):
        return
    rows, outputs = np.unique(np.concatenate([job.rows for job in jobs])), []
    for job in jobs:
        is_jpeg = sources.table[job.rows, 5] == Form.JPEG
        reductions = np.where(is_jpeg, job.passes[0].reductions[job.views], 1)
        outputs.append(_output(job, np.searchsorted(rows, job.rows), reductions, mode))
    _call(Sources(sources.data, sources.table[rows]), outputs, rows, dataset)


def _render_from_whole(sources: Sources, row: int, jobs: list[Job], mode: str) -> None:
    """Each one's first pass, for a file that Pillow decodes or that has to be turned."""
    is_jpeg = sources.table[row, 5] == Form.JPEG
    reductions = [np.where(is_jpeg, job.passes[0].reductions[job.views], 1) for job in jobs]
    for reduction in np.unique(np.concatenate(reductions)).tolist():
        pixels, outputs = sources.turned(whole(sources, row, mode, reduction), row), []
        # Reducing rounds the size up at the far edges, which turning may bring to the near ones.
        shift = -sources.sizes[row] % reduction * sources.reversed_axes(row)
        for job, own in zip(jobs, reductions, strict=True):
            step = replace(job.passes[0], crop=job.passes[0].crop + np.append(shift, (0, 0)))
            outputs.append(
                _output(replace(job, passes=[step], views=job.views[own == reduction]), 0, reduction, mode)
            )
        table = np.array([[0, pixels.size, *pixels.shape, Form.INTERLEAVED]], np.int64)
        _call(Sources(pixels.reshape(-1), table), outputs, np.array([row]))


def _output(job: Job, owners: Numbers | int, reductions: Numbers | int, mode: str) -> Any:
    """The first pass, as the native renderer takes it."""
    step, views, target = job.passes[0], job.views, job.target
    table = np.zeros((len(views), 15), np.int64)
    table[:, 0], table[:, 1], table[:, 14] = owners, target.starts[views], reductions
    table[:, 2:12] = np.hstack([step.crop[views], step.resized[views], step.window[views]])
    table[:, 12:14] = 0 if step.flips is None else step.flips[views]
    edits = np.zeros((len(views), 0, kernels.edit_size())) if step.edits is None else step.edits[views]
    # A mask's values are class numbers, and blending two would give a different class.
    interpolation = "nearest" if mode == "P" else step.interpolation or "nearest"
    style = (
        kernels.Filter[interpolation.upper()],
        bool(step.antialias),
        len(mode),
        np.resize(step.fill or 0, 4).tolist(),
    )
    return table, edits, target.memory, *style, target.is_planar, target.table


def _call(sources: Sources, outputs: list[Any], rows: Numbers, dataset: str | None = None) -> None:
    """`rows` are the sources' numbers in an error."""
    with checkpoints_of(sources.data, sources.table, dataset) as (checkpoints, rooms):
        done, problem = kernels.render(sources.data, sources.table, outputs, checkpoints, rooms)
    if done < len(rows):
        raise refusals.refusal(sources.bytes_of(done), int(rows[done]), problem)


def _check_cmyk(sources: Sources, row: int) -> None:
    """Pillow converts CMYK correctly but hides damage, so the native decoder checks the file first."""
    alone, size = sources.as_stored(row), np.ones((1, 2), np.int64)
    alone.table[:, 5] = Form.JPEG
    corner = Job([Pass.of_all(size)], in_bytes(size, "CMYK")[0], np.arange(1))
    _call(alone, [_output(corner, 0, 1, "CMYK")], np.array([row]))
