"""Reads past bad records, leaving a blank row in the place of each."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from workers.buffers import Allocate, fresh
from workers.columns import Column, Numbers, gather
from workers.errors import DataError
from workers.formats.base import Reader
from workers.messages import FieldSpec, Piece, Schema

Read: TypeAlias = Callable[[Schema, Numbers, Allocate], Piece]

# Finding a fault can cost a decode of all the rows asked for, so after one, few are asked for.
_ROWS_AFTER_FAULT = 32


def avoiding(crashers: dict[int, str], reader: Reader) -> Read:
    """The reader's `read`, which takes these records for bad without touching them."""

    def read(schema: Schema, records: Numbers, allocate: Allocate) -> Piece:
        rows = np.flatnonzero(np.isin(records, list(crashers)))
        piece = reader.read(schema, records[: rows[0]] if len(rows) else records, allocate)
        if len(rows) and piece.error is None:
            record = int(records[rows[0]])
            piece.error = reader.blame(record, crashers[record])
        return piece

    return read if crashers else reader.read


def read_skipping(read: Read, schema: Schema, records: Numbers, allocate: Allocate) -> Piece:
    """Only a record's own fault is skipped. That of a whole file may pass, and still ends the piece."""
    parts: list[Piece] = []
    skipped: dict[int, DataError] = {}
    done, window, error = 0, len(records), None
    while done < len(records) and error is None:
        part = read(schema, records[done : done + window], fresh if parts else allocate)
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
            done, window = done + 1, _ROWS_AFTER_FAULT

    is_good = np.ones(done, bool)
    is_good[list(skipped)] = False
    rows = np.where(is_good, np.cumsum(is_good) - 1, done - len(skipped))
    columns = {}
    for spec in schema.fields:
        good = [part.columns[spec.name] for part in parts]
        columns[spec.name] = gather([*good, blank_row(spec, good[0])], rows, allocate)
    return Piece(columns, done, error, skipped=skipped)


def blank_row(spec: FieldSpec, like: Column) -> Column:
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
