"""Holds rows to their field's greatest length."""

from dataclasses import replace

import numpy as np

from workers.buffers import Allocate
from workers.columns import Column, offsets_of, ranges
from workers.errors import RowError
from workers.messages import FieldSpec
from workers.native import kernels


def within_limits(column: Column, spec: FieldSpec, allocate: Allocate) -> Column:
    """Cut if the field says so. Otherwise raises a RowError for a row that is too long."""
    for rule in spec.axis_rules:
        assert column.shapes is not None
        sizes, limit = column.shapes[:, rule.axis], rule.limit
        if limit is None or sizes.max(initial=0) <= limit:
            continue
        if not spec.field.truncate:
            row, option = (
                int((sizes > limit).argmax()),
                "max_length" if limit == rule.max_length else "pad_to",
            )
            where = f" along axis {rule.axis}" if len(spec.shape) > 1 else ""
            raise RowError(
                row,
                f"has {sizes[row]:,} items{where}, but {option} allows {limit:,}. Raise {option}, or give "
                "its Field truncate=True.",
            )
        column = _cut(column, rule.axis, limit, spec.field.truncate == "left", allocate)
    return column


def _cut(column: Column, axis: int, limit: int, keeps_end: bool, allocate: Allocate) -> Column:
    """A row is a contiguous stretch for each place on the axes before `axis`."""
    assert column.shapes is not None
    shapes, width = column.shapes.copy(), column.values.itemsize
    stretches, unit = shapes[:, :axis].prod(axis=1), shapes[:, axis + 1 :].prod(axis=1)
    whole = shapes[:, axis] * unit
    shapes[:, axis] = np.minimum(shapes[:, axis], limit)
    kept = shapes[:, axis] * unit
    starts = np.repeat(column.offsets[:-1] + keeps_end * (whole - kept), stretches)
    starts += ranges(np.zeros_like(stretches), stretches) * np.repeat(whole, stretches)
    sizes = np.repeat(kept * width, stretches)
    out = allocate(int(sizes.sum()))
    kernels.gather([column.values.view(np.uint8)], np.zeros_like(starts), starts * width, sizes, out)
    offsets = offsets_of(stretches * kept)
    return replace(column, values=out.view(column.values.dtype), offsets=offsets, shapes=shapes)
