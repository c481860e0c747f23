"""Reads past bad records, leaving a blank row in the place of each."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Column, gather
from workers.columns.random import Rows
from workers.common.errors import DataError
from workers.ops.base import Context, Op
from workers.protocol.messages import Result
from workers.schema.schema import FieldSpec, Schema

Read: TypeAlias = Callable[[Rows, Allocate], Result]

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


def read_skipping(read: Read, schema: Schema, records: Rows, allocate: Allocate) -> Result:
    """Only a record's own error is skipped. That of a whole file may pass, and still ends the result."""
    parts: list[Result] = []
    skipped: dict[int, DataError] = {}
    done, window, error = 0, len(records), None
    while done < len(records) and error is None:
        part = read(records[done : done + window], fresh if parts else allocate)
        if not parts and part.error is None:
            return part
        parts.append(part)
        done += part.rows
        if part.error is None:
            window *= 2
        elif part.error.record is None:
            error = part.error
        else:
            skipped[done] = part.error
            done, window = done + 1, _ROWS_AFTER_ERROR

    is_good = np.ones(done, bool)
    is_good[list(skipped)] = False
    rows = np.where(is_good, np.cumsum(is_good) - 1, done - len(skipped))
    columns = {}
    for spec in schema.columns:
        good = [part.columns[spec.name] for part in parts]
        columns[spec.name] = gather([*good, _blank_row(spec, good[0])], rows, allocate)
    return Result(columns, done, error, skipped=skipped)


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
