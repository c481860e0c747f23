"""Ends a result at the first record that differs from what the plan was made from.

The record isn't to blame, so it is never skipped.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from loader.executors.inline import error_at
from loader.plans.planner import Chunk
from loader.prefetch.skips import is_sound
from workers.columns.column import first_true
from workers.ops.base import Op
from workers.ops.length import group_keys
from workers.protocol.messages import Result


def _when_gathered(length: int) -> str:
    return (
        f"had {length:,} when the lengths were gathered. If a map makes it, give that a new version=, and "
        "see that its lengths aren't random. Otherwise run `loader cache lengths plans results --clear` on "
        "each node."
    )


def up_to_other_length(
    tree: Op,
    chunk: Chunk,
    result: Result,
    measured: Sequence[tuple[str, int]],
    problem: Callable[[int], str] = _when_gathered,
) -> Result:
    """`measured` are the fields, each with its axis, whose sizes should add up to the planned length."""
    if not measured or chunk.lengths is None:
        return result
    sizes = (result.columns[name].lengths(tree.schema[name].shape, axis) for name, axis in measured)
    found = np.sum(list(sizes), axis=0)[: result.rows]
    row = first_true((found != chunk.lengths[: result.rows]) & is_sound(chunk, result)[: result.rows])
    if row is None:
        return result
    names, text = " and ".join(name for name, _ in measured), problem(chunk.lengths[row])
    error = error_at(tree, int(chunk.records[row]), names, f"has {found[row]:,} items, but {text}")
    return replace(result, rows=row, error=error)


def up_to_other_group(tree: Op, chunk: Chunk, result: Result, name: str) -> Result:
    if name not in result.columns:
        return result
    rows = np.flatnonzero(is_sound(chunk, result)[: result.rows])
    keys, steps = group_keys(result.columns[name])[rows], rows // chunk.steps[0].stop
    if (place := first_true((keys[1:] != keys[:-1]) & (steps[1:] == steps[:-1]))) is None:
        return result
    problem = (
        "differs from that of the rest of its step. GroupBy reads it from before any map, so have a map that "
        "changes it give the new value under another name."
    )
    row = int(rows[place + 1])
    return replace(result, rows=row, error=error_at(tree, int(chunk.records[row]), name, problem))
