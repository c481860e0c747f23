"""Makes decoded values fit their fields, a whole column at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Column, Flags, Numbers, first_true, gather, offsets_of, ranges, substituted
from workers.common.errors import RowError
from workers.native import kernels
from workers.schema.casts import convert, parsed
from workers.schema.field import Field, Shape
from workers.schema.schema import FieldSpec
from workers.schema.units import Unit

# In place of a size: a row with no list to measure at that level, and one whose lists there differ.
UNKNOWN, JAGGED = -1, -2

# After the name of lists within lists, it gives the inner ones' lengths.
STEP_LENGTHS = "/step_lengths"


@dataclass(frozen=True)
class Stored:
    """A value as the records hold it. `dims` are the shapes that they state for it, if they do.

    For a list of steps, `column` has the steps joined, and `steps` has how many items are in each.
    `gaps` has the place in its row of each null item, and -1 for each null list within the row.
    """

    column: Column
    dims: Column | None = None
    is_text: bool = False
    steps: Column | None = None
    gaps: Column | None = None
    has_lists: bool = False  # whose lengths `dims` are, rather than shapes that were stated
    is_object: bool = False  # so `column` is from `objects_column`
    free_axes: frozenset[int] = frozenset()  # which may vary, whatever a sample shows
    unit: Unit | None = None
    is_filled: bool = False  # so it is one number a row, of its fields' type and with their default already


class MissingValueError(RowError):
    pass


class _GapError(RowError):
    pass


def conform_all(
    stored: Mapping[str, Stored], specs: Sequence[FieldSpec], allocate: Allocate
) -> dict[str, Column]:
    """A column for each field, with values of its own even where two have one source."""
    columns, used = {}, set()
    for spec in specs:
        column = conform(stored[spec.source], spec, allocate)
        if spec.source in used and np.may_share_memory(column.values, stored[spec.source].column.values):
            column = gather([column], np.arange(len(column)), allocate)
        columns[spec.name] = column
        used.add(spec.source)
    return columns


def conform_one(
    stored: Mapping[str, Stored], specs: Sequence[FieldSpec], allocate: Allocate
) -> dict[str, Column]:
    """For one record. A value that is missing and has no default is left out, and nulls in lists are kept."""
    columns = {}
    for spec in specs:
        try:
            columns[spec.name] = conform(stored[spec.source], spec, allocate)
        except MissingValueError:
            continue
        except _GapError:
            gaps = stored[spec.source].gaps
            assert gaps is not None
            column = conform(replace(stored[spec.source], gaps=None), spec, allocate)
            columns[spec.name] = replace(column, gaps=tuple(gaps.values[gaps.values >= 0].tolist()))
    return columns


def conform(stored: Stored, spec: FieldSpec, allocate: Allocate) -> Column:
    """A column of the field's type whose every row has its shape. Raises a RowError that names it."""
    if stored.is_filled:
        return stored.column
    try:
        return within_limits(_conform(stored, spec, allocate), spec, allocate)
    except RowError as error:
        error.field = spec.name
        raise


def _conform(stored: Stored, spec: FieldSpec, allocate: Allocate) -> Column:
    if stored.is_object != (spec.dtype is object):
        raise TypeError(f"{spec.name!r} would confuse stored bytes with pickled objects")
    column = parsed(stored.column, spec.field.base) if spec.field.base else stored.column
    column = convert(column, spec.dtype, allocate)
    has_plain_shape = not (spec.varies or spec.uses_stored_shape or spec.step_size)
    is_plain = has_plain_shape and stored.gaps is None and spec.default is None
    if (
        is_plain
        and column.is_even
        and column.valid is None
        and column.step == math.prod(size or 0 for size in spec.shape)
    ):
        return column
    present = np.ones(len(column), bool) if column.valid is None else column.valid
    if spec.default is not None and not spec.varies and 0 not in spec.shape:
        present = present & (column.counts > 0)
    if spec.default is None and not spec.empty_if_absent and not present.all():
        raise _missing(int(present.argmin()), spec)

    if spec.step_size is not None and stored.steps is not None:
        _check_steps(stored.steps, spec)
    if spec.uses_stored_shape and stored.dims is not None:
        shapes = _stated_shapes(stored.dims, present, spec, stored.has_lists)
    else:
        shapes = _counted_shapes(column.counts, present, spec)
    column = replace(column, shapes=shapes, valid=None if spec.default is None else present)
    if stored.gaps is not None and stored.gaps.offsets[-1]:
        column = _with_gaps_filled(column, stored, spec)
    if spec.default is None or present.all():
        return column
    return substituted(column, present, spec.default, allocate)


def _with_gaps_filled(column: Column, stored: Stored, spec: FieldSpec) -> Column:
    gaps, default = stored.gaps, spec.default
    assert gaps is not None
    is_reinterpreted = (column.string_offsets is None) != (stored.column.string_offsets is None)
    if default is None or default.offsets[-1] == 0 or is_reinterpreted:
        fitting = _field(spec, spec.shape, _example_default(spec))
        raise _GapError(gaps.row_of(0), f"has a null within a list. Give it a default, as in {fitting}.")
    items = (np.repeat(column.offsets[:-1], gaps.counts) + gaps.values)[gaps.values >= 0]
    assert column.valid is not None
    column = replace(column, valid=column.valid & (gaps.counts == 0))
    if column.string_offsets is None:
        values = column.values.copy()
        values[items] = default.values[0]
        return replace(column, values=values)
    singles = [Column(c.values, np.arange(c.offsets[-1] + 1), c.string_offsets) for c in (column, default)]
    chosen = np.arange(column.offsets[-1])
    chosen[items] = len(chosen)
    filled = gather(singles, chosen, fresh)
    return replace(column, values=filled.values, string_offsets=filled.string_offsets)


def _check_steps(steps: Column, spec: FieldSpec) -> None:
    if (step := first_true(steps.values != spec.step_size)) is not None:
        raise RowError(
            steps.row_of(step),
            f"has a step of {steps.values[step]:,} values, where shape {spec.shape} takes {spec.step_size}. "
            f"{_field(spec, (None,))} would join the steps, and {spec.source + STEP_LENGTHS!r} gives "
            "their lengths.",
        )


def _counted_shapes(counts: Numbers, present: Flags, spec: FieldSpec) -> Numbers | None:
    unit = math.prod(size for size in spec.shape if size is not None)
    if spec.shape == (None,):
        return counts[:, None]
    misfits = present & (counts % unit != 0 if spec.varies else counts != unit)
    if (row := first_true(misfits)) is not None:
        needed = f"a multiple of {unit:,}" if spec.varies else f"{unit:,}"
        fitting: Shape = (None,)
        if len(spec.shape) > 1 and not spec.varies:
            rest = unit // max(spec.shape[0] or 0, 1)
            fitting = (None, *spec.shape[1:]) if rest and counts[row] % rest == 0 else fitting
        problem = f"has {counts[row]:,} values, but shape {spec.shape} needs {needed}"
        raise RowError(row, f"{problem}. {_field(spec, fitting)} would fit.")
    if not spec.varies:
        return None
    shapes = np.empty((len(counts), len(spec.shape)), np.int64)
    for axis, size in enumerate(spec.shape):
        shapes[:, axis] = counts // unit if size is None else size
    return shapes


def _stated_shapes(dims: Column, present: Flags, spec: FieldSpec, has_lists: bool) -> Numbers | None:
    rank = len(spec.shape)
    shapes = np.full((len(dims), rank), UNKNOWN, np.int64)
    for odd in np.flatnonzero(present & (dims.counts != rank)).tolist():
        # An empty list doesn't show how deep its items would be, so its writer may have guessed.
        if not (has_lists and dims.numbers(odd)[:1].tolist() == [0]):
            raise _other_shape(dims, odd, spec)
        shapes[odd, 0] = 0
    present = present & (dims.counts == rank)
    shapes[present] = dims.values[np.repeat(present, dims.counts)].reshape(shapes[present].shape)
    expected = np.array([UNKNOWN if size is None else size for size in spec.shape], np.int64)
    is_other = (shapes != expected) & (expected != UNKNOWN) & (shapes != UNKNOWN)
    if (row := first_true((is_other | (shapes == JAGGED)).any(axis=1))) is not None:
        raise _other_shape(dims, row, spec)
    return np.where(shapes == UNKNOWN, np.maximum(expected, 0), shapes) if spec.varies else None


def _other_shape(dims: Column, row: int, spec: FieldSpec) -> RowError:
    found = tuple(dims.numbers(row).tolist())
    if JAGGED in found:
        return RowError(
            row,
            f"has lists of differing lengths, so no one shape. {_field(spec, (None,))} would join them, and "
            f"{spec.source + STEP_LENGTHS!r} gives their lengths.",
        )
    fitting: Shape = (None,)
    if len(found) == len(spec.shape):
        pairs = zip(found, spec.shape, strict=True)
        fitting = tuple(other if size in (other, UNKNOWN) else None for size, other in pairs)
    found = tuple(max(size, 0) for size in found)
    return RowError(row, f"has shape {found}, not {spec.shape}. {_field(spec, fitting)} would fit.")


def _missing(row: int, spec: FieldSpec) -> MissingValueError:
    if spec.varies:
        return MissingValueError(row, f"is missing. {_field(spec, spec.shape)} would read it as empty.")
    fitting = _field(spec, spec.shape, _example_default(spec))
    return MissingValueError(row, f"is missing. Give it a default, as in {fitting}.")


def _example_default(spec: FieldSpec) -> object:
    return b"" if spec.dtype is bytes else "" if spec.is_string else 0


def _field(spec: FieldSpec, shape: Shape, default: object = None) -> Field:
    dtype = None if str(spec.dtype) == str(spec.stored) and spec.dtype is not object else spec.dtype
    return Field(spec.source, dtype=dtype, shape=shape, default=default, unit=spec.field.unit)


def within_limits(column: Column, spec: FieldSpec, allocate: Allocate) -> Column:
    """Cut if the field says so. Otherwise raises a RowError for a row that is too long."""
    for rule in spec.axis_rules:
        assert column.shapes is not None
        sizes, limit = column.shapes[:, rule.axis], rule.limit
        if limit is None or sizes.max(initial=0) <= limit:
            continue
        if not spec.field.truncate:
            row = int((sizes > limit).argmax())
            option = "max_length" if limit == rule.max_length else "pad_to"
            where = f" along axis {rule.axis}" if len(spec.shape) > 1 else ""
            raise RowError(
                row,
                f"has {sizes[row]:,} items{where}, but {option} allows {limit:,}. Raise {option}, or give "
                "its Field truncate=True.",
            )
        column = _cut(column, rule.axis, limit, spec.field.truncate == "left", allocate)
    return column


def _cut(column: Column, axis: int, limit: int, keeps_end: bool, allocate: Allocate) -> Column:
    """A row is a contiguous span for each place on the axes before `axis`."""
    assert column.shapes is not None
    shapes, width = column.shapes.copy(), column.values.itemsize
    spans, unit = shapes[:, :axis].prod(axis=1), shapes[:, axis + 1 :].prod(axis=1)
    whole = shapes[:, axis] * unit
    shapes[:, axis] = np.minimum(shapes[:, axis], limit)
    kept = shapes[:, axis] * unit
    starts = np.repeat(column.offsets[:-1] + keeps_end * (whole - kept), spans)
    starts += ranges(np.zeros_like(spans), spans) * np.repeat(whole, spans)
    sizes = np.repeat(kept * width, spans)
    out = allocate(int(sizes.sum()))
    kernels.gather([column.values.view(np.uint8)], np.zeros_like(starts), starts * width, sizes, out)
    offsets = offsets_of(spans * kept)
    return replace(column, values=out.view(column.values.dtype), offsets=offsets, shapes=shapes)
