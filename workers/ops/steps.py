"""Puts a stream's block through its ops, one after another. A bad record is dropped, and noted."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Column, Numbers, ranges
from workers.columns.random import Rows, hashed, mixed
from workers.common.errors import DataError
from workers.ops.base import Context, Names, Op, Resolver, Transform
from workers.ops.filter import Test
from workers.ops.flat_map import COUNTS, FlatMap
from workers.ops.given import over
from workers.ops.pack import Pack
from workers.protocol.blocks import ORIGINS, Dropped, origins_column, origins_in, rows_taken
from workers.protocol.messages import Result

_ROWS_AFTER_ERROR = 32  # since finding one can cost a decode of all the rows asked for


@dataclass(frozen=True, eq=False, kw_only=True)
class Packable(Transform):
    """The fields that `pack` takes, of the records that it can. The trainer then makes the rows."""

    pack: Pack

    def described(self, resolver: Resolver | None = None) -> Op:
        return replace(self, schema=self.child.schema.only(self.pack.companions))

    def for_workers(self, names: Names) -> Op:
        return replace(self, children=(self.child.for_workers(self.pack.companions),))

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        read, lead = context.read(self.child, rows, allocate), self.pack.specs[0]
        bad_row = self.pack.first_unfit(read.columns, read.columns[lead.name].lengths(lead.shape, 0))
        if bad_row is None:
            return read
        columns = {name: column.head(bad_row.row) for name, column in read.columns.items()}
        return Result(columns, bad_row.row, self.located(bad_row, rows, context))


def good_rows(
    read: Callable[[Rows], Result], rows: Rows
) -> tuple[dict[str, Column], Numbers, dict[int, DataError]]:
    """The columns of the good ones, which those are, and the others' errors. Raises a whole file's."""
    parts, errors, done, window = list[dict[str, Column]](), dict[int, DataError](), 0, len(rows)
    while done < len(rows) or not parts:
        part = read(rows[done : done + window])
        parts.append(part.columns)
        done, window = done + part.rows, 2 * window
        if part.error and part.error.record is None:
            raise part.error
        if part.error:
            errors[done], done, window = part.error, done + 1, _ROWS_AFTER_ERROR
    columns = parts[0]
    if len(parts) > 1:
        sizes = {name: sum(len(each[name]) for each in parts) for name in columns}
        columns = {
            n: rows_taken([{n: each[n]} for each in parts], np.arange(sizes[n]), fresh)[n] for n in columns
        }
    return columns, np.delete(np.arange(len(rows)), list(errors)), errors


def applied(step: Op, number: int, table: Result, context: Context, allocate: Allocate) -> Result:
    """`step` is above a `Given`, and is the stream's op of this number."""
    request, origins = context.request, origins_in(table.columns)
    assert request.block is not None
    op = over(step, table.columns, request.block.paths)
    seed = int(hashed(f"step {request.seed} {number}")[0])
    rows = Rows(origins[:, 0].copy(), np.full(len(origins), request.epoch), seed)
    columns, kept, errors = good_rows(lambda some: context.read(op, some, allocate), rows)
    is_allowed = isinstance(step, Test) and step.skips_bad
    dropped = [
        Dropped(error, int(origins[row, 1]), int(origins[row, 2]), is_allowed)
        for row, error in errors.items()
    ]
    if isinstance(step, Test):
        (verdicts,) = columns.values()
        columns = rows_taken([table.columns], kept[verdicts.values.astype(bool)], allocate)
    elif isinstance(step, FlatMap):
        columns = _flattened(columns, origins[kept], request.block.key is not None, allocate)
    else:
        columns = columns | {ORIGINS: origins_column(*origins[kept].T)}
    return Result(columns, len(columns[ORIGINS]), dropped=[*table.dropped, *dropped])


def _flattened(
    columns: dict[str, Column], origins: Numbers, shuffles: bool, allocate: Allocate
) -> dict[str, Column]:
    counts = columns.pop(COUNTS).values
    keys, files, records = np.repeat(origins, counts, axis=0).T
    keys = keyed(keys, ranges(0 * counts, counts))
    columns[ORIGINS] = origins_column(keys, files, records)
    return rows_taken([columns], np.argsort(keys), allocate) if shuffles else columns


def keyed(keys: Numbers, numbers: Numbers) -> Numbers:
    """Other keys, which depend on a number each as well."""
    both = mixed(mixed(keys.astype(np.uint64)) + numbers.astype(np.uint64) + np.uint64(1))
    return (both >> np.uint64(1)).astype(np.int64)
