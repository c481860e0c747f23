"""Reads past bad records, leaving a blank row or another record in the place of each."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Column, gather
from workers.columns.random import Rows
from workers.common.errors import DataError
from workers.ops.base import Context, Op, Read
from workers.protocol.messages import Result
from workers.schema.schema import FieldSpec, Schema

# For a bad row and its error: the record to put in its place and that record's result, if there is one.
Substitute: TypeAlias = Callable[[Rows, DataError], tuple[int, Result | None]]

# Finding an error can cost a decode of all the rows asked for, so after one, few are asked for.
_ROWS_AFTER_ERROR = 32


def avoiding(crashers: dict[int, str], tree: Op, context: Context) -> Read:
    """The tree's `read`, which takes these records for bad without touching them."""

    def read(rows: Rows, allocate: Allocate) -> Result:
        found = np.flatnonzero(np.isin(rows.records, list(crashers)))
        result = context.read(tree, rows[: found[0]] if len(found) else rows, allocate)
        if len(found) and result.error is None:
            record = int(rows.records[found[0]])
            result.error = tree.error_at(record, crashers[record], context)
        return result

    return read if crashers else functools.partial(context.read, tree)


def read_skipping(
    read: Read, schema: Schema, substitute: Substitute | None, records: Rows, allocate: Allocate
) -> Result:
    """Only a record's own error is skipped. That of a whole file may pass, and still ends the result."""
    parts: list[Result] = []
    result, window = Result({}, 0), len(records)
    while result.rows < len(records) and result.error is None:
        part = read(records[result.rows : result.rows + window], fresh if parts else allocate)
        if not parts and part.error is None:
            return part
        parts.append(part)
        result.rows += part.rows
        if part.error is None:
            window *= 2
        elif part.error.record is None:
            result.error = part.error
        else:
            row, window = result.rows, _ROWS_AFTER_ERROR
            record, found = substitute(records[row : row + 1], part.error) if substitute else (-1, None)
            if found and found.error:
                result.error = found.error
                break
            result.skipped[row], result.rows = part.error, row + 1
            if found:
                result.substitutes[row] = record
                parts.append(found)
    return _with_blanks(result, parts, schema, allocate)


def _with_blanks(result: Result, parts: list[Result], schema: Schema, allocate: Allocate) -> Result:
    is_filled = np.ones(result.rows, bool)
    is_filled[list(result.skipped.keys() - result.substitutes.keys())] = False
    rows = np.where(is_filled, np.cumsum(is_filled) - 1, np.count_nonzero(is_filled))
    if parts and parts[0].items is not None:
        items = [*(item for part in parts for item in part.items or ()), None]
        return replace(result, items=[items[row] for row in rows])
    for spec in schema.columns:
        good = [part.columns[spec.name] for part in parts]
        result.columns[spec.name] = gather([*good, _blank_row(spec, good[0])], rows, allocate)
    return result


def _blank_row(spec: FieldSpec, like: Column) -> Column:
    """Zeros, or empty strings; and nothing along an axis that varies."""
    shape = [size or 0 for size in spec.shape]
    count = math.prod(shape)
    return Column(
        np.zeros(0 if spec.is_string else count, like.values.dtype),
        np.array([0, count], np.int64),
        np.zeros(count + 1, np.int64) if spec.is_string else None,
        np.array([shape], np.int64) if spec.varies else None,
        None if like.valid is None else np.zeros(1, bool),
    )
