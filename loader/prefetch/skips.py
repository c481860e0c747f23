"""The records that a rank has skipped, what stands in their rows, and its budget for them."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from loader.plans.planner import Chunk
from workers.columns.buffers import fresh
from workers.columns.column import Flags, gather
from workers.common.errors import DataError
from workers.protocol.messages import Result
from workers.protocol.steps import Remedy, repeating_good

_MOST_LISTED = 1000


class Skipped(NamedTuple):
    record: int
    error: DataError
    substitute: int | None = None


class Skips:
    """`most` is a number of records, a share of the rank's, or None for any number."""

    def __init__(self, most: int | float | None) -> None:
        self.listed: deque[dict[str, Any]] = deque(maxlen=_MOST_LISTED)
        self._most = most
        self._epoch = -1
        self._in_epoch: set[object] = set()  # a set, so that a batch delivered again counts once

    def admit(self, epoch: int, skipped: Sequence[Skipped], records: float) -> int:
        """Note a batch's bad records, and count the new ones. Raises, noting none, if they are too many.

        `records` are the rank's in an epoch.
        """
        known, most = self._in_epoch if epoch == self._epoch else set(), self._most
        # A row of a stream may come with several.
        keys = ((each.record, each.error.path, each.error.record) for each in skipped)
        new = {key: each for key, each in zip(keys, skipped, strict=True) if key not in known}
        budget = math.floor(round(most * records, 6)) if isinstance(most, float) else most
        if budget is not None and len(known) + len(new) > budget:
            error = list(new.values())[budget - len(known)].error
            share = f" ({budget:,} of this rank's {records:,.0f})" * isinstance(most, float)
            raise DataError(
                f"{error.args[0]} That is more than max_skipped={most}{share} bad records in epoch {epoch}. "
                "Mend them, or raise max_skipped; stats()['skipped'] lists those skipped so far.",
                **_place(error),
            ) from error.__cause__
        known.update(new)
        self._epoch, self._in_epoch = epoch, known
        for index, error, substitute in new.values():
            entry = {"epoch": epoch, "index": index, **_place(error), "problem": error.args[0]}
            self.listed.append(entry if substitute is None else entry | {"substitute": substitute})
        return len(new)


def is_sound(chunk: Chunk, result: Result) -> Flags:
    """For each row, whether it has a record."""
    flags = np.ones(len(chunk.records), bool)
    flags[list(result.skipped.keys() - result.substitutes.keys())] = False
    return flags


def with_substitutes(chunk: Chunk, result: Result, remedy: Remedy) -> tuple[Chunk, Result]:
    """The chunk then names the record that is in each row."""
    if not result.skipped or remedy == "nothing":
        return chunk, result
    rows = np.arange(len(chunk.records))
    if remedy == "repeat":
        is_good = is_sound(chunk, result)
        for start, stop, *_ in (step for step in chunk.steps if step.stop <= result.rows):
            rows[start:stop] = repeating_good(rows[start:stop], is_good)
        substitutes = {row: int(chunk.records[rows[row]]) for row in result.skipped if rows[row] != row}
        columns = {name: gather([each], rows[: result.rows], fresh) for name, each in result.columns.items()}
        result = replace(result, columns=columns, substitutes=substitutes)
    records = chunk.records.copy()
    records[list(result.substitutes)] = list(result.substitutes.values())
    return replace(
        chunk, records=records, lengths=None if chunk.lengths is None else chunk.lengths[rows]
    ), result


def _place(error: DataError) -> dict[str, Any]:
    return {"path": error.path, "record": error.record, "offset": error.offset, "field": error.field}
