"""Finds each image's size and form in a column, without decoding it."""

import enum
from dataclasses import dataclass, field

import numpy as np

from workers.codecs.images import pillow, refusals
from workers.columns.buffers import Memory
from workers.columns.column import Array, Column, Flags, Numbers, first_true, value_offsets
from workers.common.errors import RowError
from workers.native import kernels
from workers.schema.field import Shape

_MOST_SCANS = 500  # each is a pass over the whole image, and no encoder writes a tenth as many

# For each EXIF orientation, the direction to take the rows and columns in. Those above 4 swap the two first.
_STEPS = {1: (1, 1), 2: (1, -1), 3: (-1, -1), 4: (-1, 1), 5: (1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}


class Form(enum.IntEnum):
    """The first four are the native renderer's."""

    INTERLEAVED = 0
    PLANAR = 1
    PLANAR_BGR = 2
    JPEG = 3
    OTHER_FILE = 4
    DEEP = 5  # one channel of numbers that are kept, and are not plain bytes


@dataclass(frozen=True)
class Sources:
    """`table` has a row for each image: its start and size in `data`, height, width, channels and form.

    `orientations` are EXIF's, for the rows that have to be turned. Their sizes are those after turning.
    """

    data: Memory
    table: Numbers
    orientations: dict[int, int] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        data: Memory,
        starts: Numbers,
        lengths: Numbers,
        sizes: Numbers,
        channels: int | Numbers,
        forms: int | Numbers,
    ) -> "Sources":
        table = np.empty((len(sizes), 6), np.int64)
        table[:, 0], table[:, 1], table[:, 2:4] = starts, lengths, sizes
        table[:, 4], table[:, 5] = channels, forms
        return cls(data, table)

    @property
    def sizes(self) -> Numbers:
        return self.table[:, 2:4]

    def bytes_of(self, row: int) -> bytes:
        start, size = self.table[row, :2]
        return self.data[start : start + size].tobytes()

    def turned(self, pixels: Array, row: int) -> Array:
        orientation = self.orientations.get(row, 1)
        down, across = _STEPS[orientation]
        return np.ascontiguousarray((pixels.swapaxes(0, 1) if orientation > 4 else pixels)[::down, ::across])

    def reversed_axes(self, row: int) -> Flags:
        """Which of a turned image's two run the other way from how they are stored."""
        return np.array(_STEPS[self.orientations.get(row, 1)]) < 0

    def as_stored(self, row: int) -> "Sources":
        """One row, before it is turned."""
        table = self.table[[row]]
        table[:, 2:4] = table[:, 3:1:-1] if self.orientations.get(row, 1) > 4 else table[:, 2:4]
        return Sources(self.data, table)


def of_files(column: Column, mode: str, keeps_depth: bool) -> Sources:
    offsets, outlines = value_offsets(column), np.empty((len(column), 5), np.int64)
    kernels.outline_jpegs(column.values, offsets, outlines)
    components, scans, is_whole = outlines[:, 2:].T
    if (row := first_true(((scans != 0) & (is_whole == 0)) | (scans > _MOST_SCANS))) is not None:
        if is_whole[row]:
            raise refusals.unsupported(
                row, f"a JPEG of {scans[row]:,} scans, past the limit of {_MOST_SCANS}"
            )
        raise refusals.damaged(row, "its JPEG data has no end")
    is_native = np.isin(components, (1,) if mode == "P" else (1, 3)) & kernels.has_jpeg_decoder()
    is_native &= outlines[:, 0] > 0  # a JPEG may give its height later, which is no mistake
    forms = np.where(is_native, Form.JPEG, Form.OTHER_FILE)
    found = Sources.of(column.values, offsets[:-1], np.diff(offsets), outlines[:, :2], components, forms)
    for row in np.flatnonzero(~is_native).tolist():
        *found.table[row, 2:4], is_deep = pillow.outline(found.bytes_of(row), mode, row)
        if is_deep and keeps_depth:
            found.table[row, 5] = Form.DEEP
    return found


def upright(sources: Sources) -> Sources:
    found = {row: pillow.orientation(sources.bytes_of(row), row) for row in range(len(sources.table))}
    orientations, table = (
        {row: each for row, each in found.items() if each in range(2, 9)},
        sources.table.copy(),
    )
    sideways = [row for row, each in orientations.items() if each > 4]
    table[sideways, 2:4] = table[sideways, 3:1:-1]
    return Sources(sources.data, table, orientations)


def of_arrays(column: Column, shape: Shape, form: Form, mode: str) -> Sources:
    shapes = column.shapes
    if shapes is None:
        shapes = np.broadcast_to(np.array(shape), (len(column), len(shape)))
    if len(shape) == 2:
        sizes, channels = shapes, np.ones(len(column), np.int64)
    elif form == Form.INTERLEAVED:
        sizes, channels = shapes[:, :2], shapes[:, 2]
    else:
        sizes, channels = shapes[:, 1:], shapes[:, 0]
    if (row := first_true((channels < 1) | (channels > (1 if mode == "P" else 4)))) is not None:
        problem = f"has {channels[row]:,} channels, which mode {mode!r} can't be made from. Use a Field."
        raise RowError(row, problem)
    form = form if column.values.dtype == np.uint8 else Form.DEEP
    return Sources.of(column.values, column.offsets[:-1], column.counts, sizes, channels, form)
